"""Queries, measurements and wording that several rules share."""
