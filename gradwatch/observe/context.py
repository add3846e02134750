"""What the parts of one observer share, and how closely they are looking."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from torch import Tensor

from gradwatch.model import events as ev
from gradwatch.observe import private
from gradwatch.observe.registry import Registry
from gradwatch.observe.settled import Loop

_LOOK_BUDGET = 2000
"""A new backward site is watched closely for this many steps, divided by the cost of one."""
_SHORTEST_LOOK = 4
_LONGEST_LOOK = 100
_BRIEF_LOOK = 3
_PASSES_BETWEEN_LOOKS = 48


class Listener(Protocol):
    feedback: ev.Feedback
    wants_updates: bool

    def record(self, event: ev.Event) -> None: ...

    def checkpoint(self, is_between_steps: bool) -> BaseException | None:
        """Publish what is new. Gives the exception, if any, that the program is to get now."""

    def has_suspicions(self) -> bool:
        """Does any rule need to see more before the loop may settle?"""

    def updated(self, count: int) -> BaseException | None: ...

    def unchecked(self, what: str) -> None: ...

    def failed(self, error: Exception, what: str) -> None: ...


class Escape(BaseException):
    """Carries an exception that is meant for the program past our own safety net."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Context:
    def __init__(self, listener: Listener, given: Mapping[str, object]) -> None:
        self.listener = listener
        self.feedback = listener.feedback
        self.registry = Registry(self.emit, given)
        self.loop = Loop(self.registry, self.feedback)
        self.passes = 0
        """Those observed in full."""
        self.closely = True
        """Whether values are being looked at."""
        self._look_until = (_BRIEF_LOOK, _SHORTEST_LOOK)
        self._last_look = 0

    def emit(self, event: ev.Event) -> None:
        if type(event) is ev.Moved and event.by_compiled_code and event.leaf.optimizers:
            self.listener.unchecked("steps inside `torch.compile` were checked for stale gradients only")
        self.loop.keep(event)
        self.listener.record(event)

    def claim(self, tensors: Iterable[Tensor]) -> None:
        if not private.is_in_backward() and self.registry.claim(tensors):
            self.listener.unchecked("tensors that several threads train at once were not checked")

    def checkpoint(self, is_between_steps: bool = False) -> None:
        if error := self.listener.checkpoint(is_between_steps):
            raise Escape(error)

    def look_at_new_site(self, cost: int) -> None:
        self.look(max(_SHORTEST_LOOK, min(_LONGEST_LOOK, _LOOK_BUDGET // max(cost, 1))))

    def look(self, steps: int = _BRIEF_LOOK) -> None:
        """Look at values for this many steps, or for a bounded number of passes where steps are rare."""
        updates, passes = self._look_until if self.closely else (0, 0)
        self._look_until = max(updates, self.feedback.updates + steps), max(passes, self.passes + steps + 32)
        self.closely = True

    def count_pass(self) -> None:
        self.passes += 1
        feedback = self.feedback
        if (
            feedback.zeros
            or feedback.samples
            or feedback.changes
            or feedback.updates < feedback.look_until
            or self.passes > self._last_look + _PASSES_BETWEEN_LOOKS
        ):
            self.look(2)
        self.closely = self.closely and feedback.updates < self._look_until[0] and self.passes < self._look_until[1]
        if self.closely:
            self._last_look = self.passes
