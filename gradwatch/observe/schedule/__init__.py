"""Decides when the costly looks run."""
