"""This package holds the code that is loaded into the child processes of a run, most of it for dry runs.

A *dry run* is a run of the user's program that leaves the user's files as they were. `check`, `fix` and `compare --rev`
make them, through `cli/dry_run.py`. The program gets a *view* of the files: Python's file functions are replaced, so
that its writes go to a scratch folder and it reads them back from there. `view.py` has the rules. It is no sandbox: a
shell command, an existing SQLite database, and native code that `natives.py` does not know all write to the real disk.

Two modules have other jobs. `following.py` gets the program's Python children watched too, and `importing.py` runs a
callback after an import.

Every Python child loads this package at its start, even one of another environment that has neither gradwatch nor its
dependencies. So the package imports only itself and the standard library.
"""
