"""What runs when a compiled graph reaches one of our modules. `traced` puts it there."""
