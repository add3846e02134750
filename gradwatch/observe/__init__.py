"""Hooks, graph walks, probes and names. The only package that imports torch; it emits plain events."""
