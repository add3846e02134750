"""Records of runs: their format, and the comparison of two. Nothing here imports torch."""
