"""The gradient is right, for a loss that was not meant."""
