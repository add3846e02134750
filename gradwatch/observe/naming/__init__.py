"""The user's lines, and the user's names for tensors and optimizers."""
