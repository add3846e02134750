"""This package turns what the program does into events, through hooks, graph walks and probes. The only package that
imports torch; it emits plain events."""
