"""Follows forward passes: the line that makes each node and, on suspicion, each operation."""
