"""This module records a run for `gradwatch compare`."""
