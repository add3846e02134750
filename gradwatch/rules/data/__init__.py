"""Rules about the samples and the saved weights."""
