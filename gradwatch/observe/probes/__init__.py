"""This package holds the probes: the measurements that are too slow to make on every step. `probe.py` says what a probe
is, and `catalog.py` lists them."""
