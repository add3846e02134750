"""The findings as data, and the views of that data."""
