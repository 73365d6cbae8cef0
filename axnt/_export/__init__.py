"""What no target owns: a step's way to a checked package. `target.py` leads through it."""
