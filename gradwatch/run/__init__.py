"""This package wires the observer, the ledger, the rules and the report together for one watched run.

`watcher.py` starts and stops a watch, and `coordinator.py` does what falls due in between. Most other modules each do
one part for them: settings, building the report, publishing findings, logging, and the optional experiments and
records. `expecting.py` and `reasons.py` implement `gradwatch.expect`, `why` and `terms`, and `seeding.py` implements
`--seed`.
"""
