"""This package follows some forward passes, in two ways. The *line tracer* notes which line of Python makes each
autograd node, so that findings can point at it. A *forward trace*, made only when a rule asks, lists every
operation."""
