"""This package turns what the program does into events of plain data, which the ledger and the rules then judge. Its
folder `questions/` takes the measurements for `gradwatch.why`, `terms` and `expect`.

A *watch* is one use of gradwatch on a program, and has one `Observer` (see `observer.py`), which holds all the parts
together. A *leaf* is a tensor to which backward gives a `.grad`. A *pass* is one outermost `backward()`. A *site* is a
line of the user's program, with its callers. A *sampled step* is one of the few at which more values are read than the
loss and the gradient's norm. A *probe* is a measurement that runs on those, at a rule's request, or when a pass gives
cause. The *ledger* counts passes, clears and updates for every leaf.
"""
