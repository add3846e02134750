"""This package decides which steps are sampled. It has nothing to do with learning-rate schedulers."""
