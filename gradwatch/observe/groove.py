"""The cheapest path, for a settled loop that is one backward pass and a hand-written update.

Such a step is so short that each bytecode of ours shows, so the one expected turn is checked directly, from closure
variables, which are quicker to read than attributes. A groove can only agree: any other call goes to the settled loop.
"""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor

from gradwatch.observe import private, values
from gradwatch.observe.audit import AUDIT_EVERY, Audit
from gradwatch.observe.patching import unseen
from gradwatch.observe.private import dispatch_modes, graph_task_id
from gradwatch.observe.sentinel import Sentinel

_SHORT_AUDITS = 15
"""So many audits in a row may ask only for a steady pace and a finite loss. Then the groove ends, for a census."""

Outputs = Sequence[Tensor]
Follows = Callable[[Outputs], bool]
"""For the engine's wrapper to call with a pass's outputs. Tells whether it is the usual turn, and counts it if so."""
Caller = tuple[int, int]
"""How many frames above `Follows` it is, and its `f_lasti`."""


class Groove(NamedTuple):
    follows: Follows
    close: Callable[[], tuple[int, Tensor | None]]
    """Ends it and brings the sentinel up to date. Gives the number of turns, and the latest one's loss."""


@unseen
def never(outputs: Outputs) -> bool:
    return False


def cut(sentinel: Sentinel, state: object, callers: Sequence[Caller], audit: Audit) -> Groove | None:
    """For more turns like the one just audited, in which the sentinel showed `state`; `None` if it is not simple."""
    ref: Any = sentinel.ref
    tensor, thread, get_frame = ref(), get_ident(), sys._getframe
    if not (0 < len(callers) < 3 and type(state) is tuple and values.is_ordinary(tensor) and tensor.is_cpu):
        return None
    (near, near_at), (far, far_at), (clear, moves) = callers[0], callers[-1], state
    stride, address, zeros = clear if type(clear) is int else 0, 0, None
    if clear == "zero" and (grad := private.get_grad(tensor)) is not None and (zeros := values.memory(grad)):
        stride, address = 1, grad.data_ptr()  # a clear through `.data` shows only in the values
    if not stride and clear is not None:
        return None
    memory = (ctypes.c_char * len(zeros or b"")).from_address(address)
    version, grad_version = sentinel.version, sentinel.grad_version or 0
    turns, due, end, loss = 0, AUDIT_EVERY - 1, _SHORT_AUDITS * AUDIT_EVERY, None

    def follows(outputs: Outputs) -> bool:
        nonlocal turns, due, version, grad_version, loss
        try:
            if get_ident() != thread or get_frame(near).f_lasti != near_at or get_frame(far).f_lasti != far_at:
                return False
            leaf = ref()
            grad, now = leaf.grad, leaf._version
            if stride:
                if grad._version != grad_version + stride or (
                    zeros and (grad.data_ptr() != address or memory.raw != zeros)
                ):
                    return False
            elif grad is not None or graph_task_id() != -1:
                return False
            if dispatch_modes():  # they would see `.data`
                return False
            latest = outputs[0].data
            if turns == due and audit.keeps_pace() and math.isfinite(latest.item()) and turns < end:
                due += AUDIT_EVERY
        except Exception:  # the stack is shorter, or the leaf or its gradient is gone; the settled loop will tell
            return False
        if (now != version) is not moves or turns >= due:  # no call follows, so no other thread closes it halfway
            return False
        turns += 1
        grad_version += stride
        version, loss = now, latest
        return True

    def close() -> tuple[int, Tensor | None]:
        nonlocal due, end
        due = end = 0
        sentinel.version, sentinel.grad_version = version, grad_version if stride else None
        return turns, loss

    private.hide_from_dynamo(follows.__code__, callees_too=True)
    return Groove(follows, close)
