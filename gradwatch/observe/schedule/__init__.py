"""Decides when steps are sampled."""
