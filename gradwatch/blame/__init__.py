"""This package finds a line in the program's source. It locates, and marks its answer as inferred."""
