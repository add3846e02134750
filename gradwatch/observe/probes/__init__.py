"""Costly looks for the cause of a fault, which run on a schedule or on request."""
