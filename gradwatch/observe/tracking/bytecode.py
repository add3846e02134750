"""Reads from the bytecode what the program does with a `.grad` that it has just fetched, or with a variable."""

from __future__ import annotations

import dis
import enum
import functools
from types import CodeType, FrameType

from gradwatch.observe.naming.sites import Author, author

_ALIASES = frozenset({"data", "detach"})
_METADATA = frozenset(
    {"shape", "size", "dtype", "device", "is_sparse", "grad_fn", "requires_grad", "requires_grad_", "detach_", "layout"}
)
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_REPAIRS = ("nan_to_num", "where", "isfinite", "isnan", "sign", "clamp", "clip")
_NOT_VARIABLES = ("ATTR", "METH", "CONS")
_STORES = ("STORE_FAST", "STORE_NAME")
_LOOKAHEAD = 40


class Access(enum.Enum):
    USE = enum.auto()
    BY_TORCH = enum.auto()
    GLANCE = enum.auto()
    """A test against `None`, or a read of its shape."""
    ZERO = enum.auto()
    WRITE = enum.auto()
    MODIFY = enum.auto()
    """An in-place method that builds on the old values."""
    ZERO_GRAD = enum.auto()
    """Any access from a `zero_grad` method, or into a variable that is only tested and zeroed."""
    IDLE_CLAMP = enum.auto()
    """`p.grad.clamp(…)` as a statement."""


_known: dict[tuple[int, int], tuple[Access, CodeType]] = {}


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")]


def _is_call(op: dis.Instruction) -> bool:
    return op.opname.startswith("CALL")


def _is_load(op: dis.Instruction) -> bool:
    """Of a variable."""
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
    """How many places in the code, and in the functions inside it, fetch the variable."""
    loads = (
        _last(op.argval) if op.opname.startswith("STORE") else op.argval for op in _instructions(code) if _is_load(op)
    )
    inner = (one for one in code.co_consts if isinstance(one, CodeType) and name not in one.co_varnames)
    own = sum(one.count(name) if type(one) is tuple else one == name for one in loads)
    return own + sum(count_loads(one, name) for one in inner)


def is_in_loop(frame: FrameType) -> bool:
    """Does a jump lead back over the frame's current instruction?"""
    jumps = (op for op in _instructions(frame.f_code) if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs)
    return any(op.argval <= frame.f_lasti <= op.offset for op in jumps)


def classify(frame: FrameType) -> Access:
    key = id(frame.f_code), frame.f_lasti  # hashing the code itself would cost more than the rest of an access
    if (known := _known.get(key)) is None:
        if len(_known) > 4096:
            _known.clear()
        known = _known[key] = _classify(frame.f_code, frame.f_lasti), frame.f_code
    return known[0]


def _classify(code: CodeType, offset: int) -> Access:
    if code.co_name == "zero_grad":
        return Access.ZERO_GRAD
    if author(code.co_filename) is Author.TORCH:
        return Access.BY_TORCH
    instructions = _instructions(code)
    here = max(index for index, op in enumerate(instructions) if op.offset <= offset or not index)
    if instructions[here].argval not in ("grad", "_grad"):
        return Access.USE  # fetched through getattr
    if instructions[here - 1].opname in ("COPY", "DUP_TOP"):
        return Access.MODIFY  # `p.grad *= …`
    following = instructions[here + 1 : here + _LOOKAHEAD]
    is_copied = following[0].opname in ("COPY", "DUP_TOP")  # `(g := p.grad)`
    if not (store := following[is_copied]).opname.startswith(_STORES):
        return _use(following)
    name = store.argval if type(store.argval) is str else store.argval[0]
    places = [at for at, op in enumerate(instructions) if _is_load(op)]
    places = [at for at in places if name in (instructions[at].argval, *_last(instructions[at].argval))]
    uses = {_use(instructions[at + 1 : at + _LOOKAHEAD]) for at in places} | (
        {_use(following[2:])} if is_copied else set()
    )
    if not uses or len(places) < count_loads(code, name) or not uses <= {Access.GLANCE, Access.ZERO}:
        return Access.USE
    return Access.ZERO_GRAD if Access.ZERO in uses else Access.GLANCE


def _last(argument: object) -> tuple[object, ...]:
    """From Python 3.13, one instruction can name two variables, of which it leaves the second on top."""
    return argument[-1:] if type(argument) is tuple else ()


def _use(following: list[dis.Instruction]) -> Access:
    """Of the value that is on top of the stack before these instructions."""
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
