"""Events, subjects, requests and fixes, as plain data."""
