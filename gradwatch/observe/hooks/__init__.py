"""Patches and hooks in PyTorch, which pass each call on to the running observers."""
