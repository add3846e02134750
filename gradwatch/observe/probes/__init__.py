"""This package measurements that an ordinary step does without. `probe.py` has their protocol, and `catalog.py` lists
them."""
