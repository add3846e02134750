"""This package holds the plain data that gradwatch's parts pass to each other. Nothing in it imports torch.

The observer (`gradwatch.observe`) hooks into PyTorch and sends *events*. The ledger and the rules receive them, and the
rules' findings become the records of `report.py`. A few helpers that all those parts need are here too.
"""
