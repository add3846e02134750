"""This package decides at which steps tensors' values are read. It has nothing to do with learning-rate schedulers."""
