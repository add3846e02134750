"""This package holds events, subjects, requests, fixes and the report's fields, as plain data that needs no torch."""
