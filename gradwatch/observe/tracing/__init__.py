"""This package follows forward passes: it notes the line that makes each autograd node and, on request, each
operation."""
