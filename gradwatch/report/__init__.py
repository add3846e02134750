"""This package shows and stores a report: on the console, as JSON, as an HTML page and as SARIF.

The report's fields are defined in `model/report.py`. Every view works from those alone, so a saved report looks the
same as a live one.
"""
