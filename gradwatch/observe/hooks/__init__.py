"""This package holds the patches and hooks in PyTorch, which pass each call on to the running observers."""
