"""This package holds the view of the files that a dry run gets: it reads back what it writes, and the originals stay as
they are.

Every Python process of a dry run loads this package at its start, so it imports only the standard library.
"""
