"""This module reads from the bytecode what the program is about to do with a `.grad` that it has just fetched.

`p.grad is None`, `p.grad.zero_()` and `p -= lr * p.grad` all fetch `.grad`, but only the last uses the gradient.
`classify` tells them apart by the instructions that follow. `hooks/attributes.py` calls `classify` on each fetch, and
`accesses.py` acts on the answer.

It also tells whether a line may repair a NaN (for a strict watch), how often a function reads a variable (for
`unused-loss`), and whether a call stands in a loop (for `wrong-schedule`).
"""

from __future__ import annotations

import dis
import enum
import functools
from itertools import takewhile
from types import CodeType, FrameType

from gradwatch.model.bounded import BoundedDict
from gradwatch.observe.naming.sites import Author, author

_ALIASES = frozenset({"data", "detach"})
_METADATA = frozenset(
    {"shape", "size", "dtype", "device", "is_sparse", "grad_fn", "requires_grad", "requires_grad_", "detach_", "layout"}
)
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_REPAIRS = ("nan_to_num", "where", "isfinite", "isnan", "sign", "clamp", "clip")
_NOT_VARIABLES = ("ATTR", "METH", "CONS")
_STORES = ("STORE_FAST", "STORE_NAME")
_NAMES = ("grad", "_grad")
_TYPE_TESTS = ("is_tensor", "isinstance", "type")
_LOOKAHEAD = 40
_LONGEST_ARGUMENT = 12


class Access(enum.Enum):
    """This is what a fetch of `.grad` is for."""

    USE = enum.auto()
    """The values are read. This is also the answer in doubt."""
    BY_TORCH = enum.auto()
    """PyTorch's own code has fetched it."""
    GLANCE = enum.auto()
    """This is a test against `None` or of its type, or a read of its shape."""
    ZERO = enum.auto()
    """It is filled with zeros."""
    WRITE = enum.auto()
    """It is overwritten, as by `copy_`."""
    MODIFY = enum.auto()
    """This is an in-place method that builds on the old values."""
    ZERO_GRAD = enum.auto()
    """This is any access from a `zero_grad` method, or into a variable that is only tested and zeroed."""
    IDLE_CLAMP = enum.auto()
    """This is `p.grad.clamp(…)` as a statement."""


_known = BoundedDict[tuple[int, int], tuple[Access, CodeType]](4096)
"""Each entry holds its code, so that no other code gets the same `id`."""


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")]


def _is_call(op: dis.Instruction) -> bool:
    return op.opname.startswith("CALL")


def _is_load(op: dis.Instruction) -> bool:
    """Tell whether the instruction loads a variable."""
    return "LOAD_" in op.opname and op.opname[5:9] not in _NOT_VARIABLES


def _is_result_dropped(following: list[dis.Instruction]) -> bool:
    """Is the first call among these the last thing that its statement does?"""
    calls = [index for index, op in enumerate(following[:-1]) if _is_call(op)]
    return bool(calls) and following[calls[0] + 1].opname == "POP_TOP"


def may_repair(frame: FrameType) -> bool:
    """Does the current line call something that can turn a NaN or infinite gradient into a finite update?"""
    spans = [(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    on_line = (op for op in _instructions(frame.f_code) if any(start <= op.offset < end for start, end in spans))
    return any(isinstance(op.argval, str) and op.argval.startswith(_REPAIRS) for op in on_line)


def count_loads(code: CodeType, name: str) -> int:
    """Count the places in the code, and in the functions inside it, that fetch the variable."""
    loads = (
        _last(op.argval) if op.opname.startswith("STORE") else op.argval for op in _instructions(code) if _is_load(op)
    )
    inner = (nested for nested in code.co_consts if isinstance(nested, CodeType) and name not in nested.co_varnames)
    own = sum(load.count(name) if type(load) is tuple else load == name for load in loads)
    return own + sum(count_loads(nested, name) for nested in inner)


def is_in_loop(frame: FrameType) -> bool:
    """Does a jump lead back over the frame's current instruction?"""
    jumps = (op for op in _instructions(frame.f_code) if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs)
    return any(op.argval <= frame.f_lasti <= op.offset for op in jumps)


def classify(frame: FrameType) -> Access:
    """Tell what the frame's current instruction fetches `.grad` for. The answer is cached for each instruction."""
    key = id(frame.f_code), frame.f_lasti  # hashing the code itself would cost more than the rest of an access
    if (known := _known.get(key)) is None:
        known = _known[key] = _classify(frame.f_code, frame.f_lasti), frame.f_code
    return known[0]


def _classify(code: CodeType, offset: int) -> Access:
    """Classify the fetch at this offset. If the gradient goes into a variable, all uses of that variable decide."""
    if code.co_name == "zero_grad":
        return Access.ZERO_GRAD
    if author(code.co_filename) is Author.TORCH:
        return Access.BY_TORCH
    instructions = _instructions(code)
    here = max(index for index, op in enumerate(instructions) if op.offset <= offset or not index)
    if instructions[here].opname != "LOAD_ATTR" and (call := _fetch_by_name(instructions, offset)):
        here, function = call
        if function == "hasattr":
            return Access.GLANCE
    elif instructions[here].argval not in _NAMES:
        return Access.USE  # fetched by compiled code, such as `attrgetter`
    elif instructions[here - 1].opname in ("COPY", "DUP_TOP"):
        return Access.MODIFY  # `p.grad *= …`
    following = instructions[here + 1 : here + _LOOKAHEAD]
    is_copied = following[0].opname in ("COPY", "DUP_TOP")  # `(g := p.grad)`
    if not (store := following[is_copied]).opname.startswith(_STORES):
        return _use_after(instructions, here)
    name = store.argval if type(store.argval) is str else store.argval[0]
    places = [at for at, op in enumerate(instructions) if _is_load(op)]
    places = [at for at in places if name in (instructions[at].argval, *_last(instructions[at].argval))]
    uses = {_use_after(instructions, at) for at in places} | ({_use(following[2:])} if is_copied else set())
    if not uses or len(places) < count_loads(code, name) or not uses <= {Access.GLANCE, Access.ZERO}:
        return Access.USE
    return Access.ZERO_GRAD if Access.ZERO in uses else Access.GLANCE


def _is_operand(op: dis.Instruction) -> bool:
    """Is it part of a plain expression, such as `self.layers[0].weight`?"""
    return op.opname.startswith("LOAD_") or op.opname == "BINARY_SUBSCR" or op.argrepr == "[]"


def _callee(instructions: list[dis.Instruction], last: int, names: tuple[str, ...]) -> str | None:
    """Give the one of these functions whose plain arguments run up to the instruction `last`, if there is one."""
    before = takewhile(_is_operand, reversed(instructions[max(last - _LONGEST_ARGUMENT, 0) : last + 1]))
    return next((op.argval for op in before if op.argval in names and op.opname != "LOAD_CONST"), None)


def _fetch_by_name(instructions: list[dis.Instruction], offset: int) -> tuple[int, str] | None:
    """Give the place of a running `getattr(p, "grad", …)` or `hasattr(p, "grad")`, and which of the two it is."""
    call = next((at for at, op in enumerate(instructions) if op.offset >= offset), 0)
    is_named = _is_call(instructions[call]) and any(op.argval in _NAMES for op in instructions[call - 2 : call])
    function = _callee(instructions, call - 1, ("getattr", "hasattr")) if is_named else None
    return (call, function) if function else None


def _use_after(instructions: list[dis.Instruction], at: int) -> Access:
    """Tell what becomes of the value that the instruction at this place leaves on the stack."""
    following = instructions[at + 1 : at + _LOOKAHEAD]
    function = _callee(instructions, at, _TYPE_TESTS)
    arguments = len(list(takewhile(_is_operand, following)))
    is_whole_argument = _is_load(following[0]) if function == "isinstance" else not arguments
    if function and is_whole_argument and arguments < len(following) and _is_call(following[arguments]):
        return Access.GLANCE
    return _use(following)


def _last(argument: object) -> tuple[object, ...]:
    """Give the second of two variables that one instruction names, as from Python 3.13. That one is left on top."""
    return argument[-1:] if type(argument) is tuple else ()


def _use(following: list[dis.Instruction]) -> Access:
    """Tell how these instructions use the value that is on top of the stack before them."""
    while following and following[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and following[0].argval in _ALIASES:
        following = following[2:] if _is_call(following[1]) else following[1:]
    first = following[0]
    if first.opname.endswith("_NONE") or (first.argrepr == "None" and following[1].opname in ("IS_OP", "COMPARE_OP")):
        return Access.GLANCE
    if first.opname == "STORE_ATTR":
        return Access.WRITE
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if first.argval == "zero_" and _is_call(following[1]):
            return Access.ZERO
        if first.argval == "fill_" and following[1].argrepr in ("0", "0.0") and _is_call(following[2]):
            return Access.ZERO
        if first.argval in ("fill_", "copy_"):
            return Access.WRITE
        if first.argval in _METADATA or first.argval == "zero_":
            return Access.GLANCE
        if first.argval.endswith("_"):
            return Access.MODIFY
        if first.argval in _CLAMPS and _is_result_dropped(following):
            return Access.IDLE_CLAMP
    return Access.USE
