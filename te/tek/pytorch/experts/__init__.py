"""Linear layers for G experts at once, over consecutive groups of one input's rows. See docs/experts.md."""
