"""What axnt asks of Python: globals, call sites, wrappers and branch names."""
