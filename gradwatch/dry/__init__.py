"""This package holds the code that is loaded into the child processes of a run, most of it for dry runs.

A *dry run* is a run of the user's program that leaves the user's files as they were. `check`, `fix` and `compare --rev`
make them, through `cli/dry_run.py`. The program gets a *view* of the files: Python's file functions are replaced, so
that its writes go to a scratch folder and it reads them back from there. `view.py` has the rules. It is no sandbox: a
shell command, an existing SQLite database, and native code that `natives.py` does not know all write to the real disk.
`following.py` has another job, which is to pass a watch on to child processes.

Every Python child loads this package at its start, so it imports only the standard library.
"""
