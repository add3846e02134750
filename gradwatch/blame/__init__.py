"""This package reads the user's source code, to find the line that a finding should point at.

What happened is decided at run time. The source only helps to locate it, and such a line is marked as inferred.
"""
