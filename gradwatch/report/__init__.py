"""This package shows and stores a report: on the console, as JSON, as an HTML page and as SARIF.

It also merges the reports of several processes, and holds the results of `why`, `terms` and `expect`. The report's
fields are defined in `model/report.py`. Every view works from those alone, so a saved report looks the same as a live
one.
"""
