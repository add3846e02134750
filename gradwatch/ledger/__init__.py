"""This package turns events into each leaf's history and each contribution's fate."""
