"""The ledger follows what each backward pass adds to `.grad`, and what then becomes of it.

It is fed the events of `model/events.py` by `rules/engine/runner.py`, and never sees a tensor. `Ledger` in `ledger.py`
is the way in, and the rules read it through `LedgerView` in `view.py`. These words are used throughout:

- A *leaf* is a tensor that backward gives a `.grad`, usually a parameter.
- A *pass* is one outermost call of `backward()`. Its *contribution* is what it adds to a leaf's `.grad`.
- A *site* is a line of the user's program together with its callers. Its `file_line` is the line alone.
- A *cohort* is a set of leaves to which the same things have happened, so that one record serves them all.
- An *update* is all the changes of weights that use the same passes, by `optimizer.step()` or *by hand*, as in
  `w -= lr * w.grad`. Its *owner* is the optimizer, or `None` for an update by hand. Its *step* is its number within
  its own model.
- A *sampled step* is one of the few at which the observer reads the values of weights and gradients.
"""
