"""This package reads the user's source code, to find the line that a finding should point at.

What happened is decided at run time. The source mostly helps to locate it, and a line that is only guessed is marked as
inferred. A few rules also stay silent where the source may explain what they saw; see `uses.py`.
"""
