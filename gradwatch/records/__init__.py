"""This package records training runs, and compares two records for `gradwatch compare`.

A *record* is a folder of files with a few numbers for each tensor at each update (see `format.py`). `observe/` makes
it, and is the only part that imports torch. `compare.py` is the way in for comparing. Throughout, the two runs are
called A and B, or `ours` and `theirs`, and `side` is 0 for A and 1 for B.
"""
