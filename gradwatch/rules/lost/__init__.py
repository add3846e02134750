"""Gradient never reached the tensor that the program goes on using."""
