"""This package holds the findings as data, and the views of that data."""
