"""This package records a running program for `gradwatch compare`. `recorder.py` is the way in."""
