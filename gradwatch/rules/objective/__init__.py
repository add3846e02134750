"""This package holds the rules about a gradient that is right, for a loss that was not meant.

They read the autograd graph of sampled backward passes as plain data: a `PassGraph` of `Op`s, from `model/graph.py`.
"""
