"""This package turns what the program does into events of plain data, which the ledger and the rules then judge.

These words recur. A *leaf* is a tensor to which backward gives a `.grad`. A *pass* is one outermost `backward()`. A
*site* is a line of the user's program, with its callers. A *sampled step* is one of the few at which tensors' values
are read, and a *probe* is a measurement that runs only on those, or at a rule's request. The *ledger* counts passes,
clears and updates for every leaf. `observer.py` holds all the parts together.
"""
