"""This package holds events, subjects, requests and fixes, as plain data."""
