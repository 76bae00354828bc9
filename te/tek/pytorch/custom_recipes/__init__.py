"""What runs a `CustomRecipe`, and factories for one."""
