"""This package holds the queries, measurements and wording that several rules share."""
