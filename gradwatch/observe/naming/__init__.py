"""This package finds the user's lines, and the user's names for tensors and optimizers."""
