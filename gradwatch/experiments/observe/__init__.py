"""This package makes the measurements for the experiments of `gradwatch check`, and leaves all else as it was.

`dependence.py` runs extra backward passes, `backwards.py` tests custom Functions, and `loader_passes.py` follows the
loaders. The other modules serve those three.
"""
