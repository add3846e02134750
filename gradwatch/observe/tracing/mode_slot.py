"""This module keeps gradwatch's `TorchFunctionMode` on PyTorch's stack of modes, and out of sight of Python code.

A *forward trace* lists every tensor operation for the rules, through such a mode (see `forward.py`). But PyTorch's
Python functions ask whether a mode is on, and if so may lose arguments, or leave a fast path that rounds differently.
That would change the program's results. So the line tracer in `lines.py`, which sees every Python call, has the mode
taken off the stack as such a function is called, and put back as it returns. The whole call is then recorded as one
operation.

Our mode never shares the stack with one of the program's, except that of `torch.set_default_device`.
"""

from __future__ import annotations

from types import FrameType
from typing import Any, Protocol

from gradwatch.observe import private


class Mode(Protocol):
    """This is the type of `forward.RecordingMode`, as far as it is needed here."""

    def record_call(self, frame: FrameType, arguments: dict[str, Any], result: object) -> None:
        """Record the call of a Python function that has run while the mode was off the stack."""

    def abandon(self) -> None:
        """Record nothing more."""


class ModeSlot:
    """This class holds one thread's mode, if it has one."""

    def __init__(self) -> None:
        self.mode: Mode | None = None
        self.hidden_from: FrameType | None = None
        """While the mode is off the stack, this is the frame of the function that must not see it."""
        self.interruptions = 0
        """This counts the modes that `interrupt` has ended."""
        self._arguments: dict[str, Any] = {}
        """These are the arguments of the frame `hidden_from`."""

    def push(self, mode: Mode) -> bool:
        """Put the mode on the stack. Return `False` instead if there is one already, ours or the program's, or if this
        version of PyTorch does not allow it."""
        if not private.HAS_FUNCTION_MODES or self.mode or _has_other_modes():
            return False
        self.mode = mode
        private.push_function_mode(mode)
        return True

    def drop(self) -> None:
        """End the mode's recording, and pop it.

        It cannot be popped inside a backward pass, from under another mode, or while its own `__torch_function__` runs.
        It then stays in the slot, recording nothing, until a later call.
        """
        if (mode := self.mode) is not None:
            mode.abandon()
            if self.hidden_from or self._pop():
                self.mode = self.hidden_from = None
                self._arguments = {}

    def interrupt(self) -> None:
        """Drop the mode because the program is changing the stack of modes itself, or starting another tracer."""
        if self.mode is not None:
            self.interruptions += 1
            self.drop()

    def hide_from(self, frame: FrameType) -> bool:
        """Take the mode off the stack for a function that is being called, and return whether that was done."""
        if not (self.mode and self._pop()):
            return False
        self._arguments = dict(frame.f_locals)
        self.hidden_from = frame
        return True

    def restore(self, result: object) -> None:
        """Put the mode back as that function returns `result`, and record the call.

        If the function has left a mode of its own on the stack, ours is given up.
        """
        mode = self.mode
        frame, self.hidden_from = self.hidden_from, None
        arguments, self._arguments = self._arguments, {}
        if mode is None or frame is None:
            return
        if _has_other_modes():
            mode.abandon()
            self.mode = None
        else:
            private.push_function_mode(mode)
            mode.record_call(frame, arguments, result)

    def _pop(self) -> bool:
        """Pop the mode if it is on top of the stack and no backward pass is running. Return whether that was done."""
        count = private.function_mode_count()
        if count and private.function_mode_at(count - 1) is self.mode and not private.is_in_backward():
            private.pop_function_mode()
            return True
        return False


def _has_other_modes() -> bool:
    """Return whether the stack holds any mode other than that of a default device."""
    count = private.function_mode_count()
    return count > 0 and not all(map(private.is_default_device_mode, map(private.function_mode_at, range(count))))
