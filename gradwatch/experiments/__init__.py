"""This package holds the *experiments* of `gradwatch check`: extra tests of a model on its first backward passes.

`watch(experiments=True)` and pytest's `--gradwatch-experiments` run them too. The experiments find leaked labels, mixed
or unused samples, wrong custom backwards and faults in the data. `observe/` measures, and is the only part that imports
torch. `rules/` judges the measurements.
"""
