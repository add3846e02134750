"""This package decides when steps are sampled."""
