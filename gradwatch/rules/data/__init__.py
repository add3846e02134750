"""In these rules, the samples or the saved weights are not the ones that were meant."""
