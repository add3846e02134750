"""This module reads from the bytecode what the program is about to do with a `.grad` that it has just fetched.

`p.grad is None`, `p.grad.zero_()` and `p -= lr * p.grad` all fetch `.grad`, but only the last uses the gradient.
`classify` tells them apart by the instructions that follow. `hooks/attributes.py` calls it on each fetch, and
`accesses.py` acts on the answer.

Three other questions about bytecode are answered here: whether a line may repair a NaN (so that `strict=True` lets it
run), how often a function reads a variable (for the rule `unused-loss`), and whether a call stands in a loop (for
`wrong-schedule`).
"""

from __future__ import annotations

import dis
import enum
import functools
from itertools import takewhile
from types import CodeType, FrameType

from gradwatch.model.bounded import BoundedDict
from gradwatch.observe.naming.sites import Author, author

_ALIAS_ATTRIBUTES = frozenset({"data", "detach"})
"""What follows one of these applies to the gradient itself, as in `p.grad.data.zero_()`."""
_METADATA_ATTRIBUTES = frozenset(
    {"shape", "size", "dtype", "device", "is_sparse", "grad_fn", "requires_grad", "requires_grad_", "detach_", "layout"}
)
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_REPAIRS = ("nan_to_num", "where", "isfinite", "isnan", "sign", "clamp", "clip")
_NOT_VARIABLES = ("ATTR", "METH", "CONS")
"""These are the letters after `LOAD_` in the instructions that load an attribute, a method or a constant."""
_STORES = ("STORE_FAST", "STORE_NAME")
_GRAD_NAMES = ("grad", "_grad")
_TYPE_TESTS = ("is_tensor", "isinstance", "type")
_LOOKAHEAD = 40
"""About this many instructions after a fetch are looked at."""
_LONGEST_ARGUMENT = 12
"""The name of a called function is looked for among this many instructions before its argument."""


class Access(enum.Enum):
    """This is what a fetch of `.grad` is for."""

    USE = enum.auto()
    """The values are read. This is also the answer in doubt."""
    BY_TORCH = enum.auto()
    """PyTorch's own code, other than a `zero_grad`, has fetched it."""
    METADATA = enum.auto()
    """Its values are not used. This is a test against `None` or of its type, a read of its shape, or the like."""
    ZERO = enum.auto()
    """It is filled with zeros."""
    WRITE = enum.auto()
    """It is overwritten, as by `copy_` or an assignment to its `.data`."""
    MODIFY = enum.auto()
    """It is changed in place in a way that builds on the old values, as by `mul_` or `+=`."""
    ZERO_GRAD = enum.auto()
    """This is any access from a `zero_grad` method, or into a variable that is only tested and zeroed."""
    DISCARDED_CLAMP = enum.auto()
    """This is `p.grad.clamp(…)` as a statement, which does nothing, since it lacks the underscore."""


_cache = BoundedDict[tuple[int, int], tuple[Access, CodeType]](4096)
"""The keys are the `id` of a code object and an offset. Each entry holds its code, so that the `id` is not reused."""


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without those that only prepare for another."""
    return [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")]


def _is_call(op: dis.Instruction) -> bool:
    return op.opname.startswith("CALL")


def _is_load(op: dis.Instruction) -> bool:
    """Return whether the instruction loads a variable."""
    return "LOAD_" in op.opname and op.opname[5:9] not in _NOT_VARIABLES


def _is_result_dropped(following: list[dis.Instruction]) -> bool:
    """Return whether the result of the first call among these instructions is thrown away."""
    calls = [index for index, op in enumerate(following[:-1]) if _is_call(op)]
    return bool(calls) and following[calls[0] + 1].opname == "POP_TOP"


def may_repair(frame: FrameType) -> bool:
    """Return whether the current line names a function that can turn a NaN or infinite gradient into a finite
    update."""
    spans = [(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    on_line = (op for op in _instructions(frame.f_code) if any(start <= op.offset < end for start, end in spans))
    return any(isinstance(op.argval, str) and op.argval.startswith(_REPAIRS) for op in on_line)


def count_loads(code: CodeType, name: str) -> int:
    """Count the reads of the variable `name` in the code, and in the functions inside it that share the variable."""
    loaded: list[object] = []
    for op in filter(_is_load, _instructions(code)):
        if op.opname.startswith("STORE"):  # `STORE_FAST_LOAD_FAST` stores one variable and loads another
            loaded += _second_variable(op.argval)
        else:
            loaded += op.argval if type(op.argval) is tuple else [op.argval]
    inner = (nested for nested in code.co_consts if isinstance(nested, CodeType) and name not in nested.co_varnames)
    return loaded.count(name) + sum(count_loads(nested, name) for nested in inner)


def is_in_loop(frame: FrameType) -> bool:
    """Return whether a jump leads back over the frame's current instruction."""
    jumps = (op for op in _instructions(frame.f_code) if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs)
    return any(op.argval <= frame.f_lasti <= op.offset for op in jumps)


def classify(frame: FrameType) -> Access:
    """Return what the frame's current instruction fetches `.grad` for. The answer is cached for each instruction."""
    key = id(frame.f_code), frame.f_lasti  # hashing the code itself would cost more than the rest of an access
    if (entry := _cache.get(key)) is None:
        entry = _cache[key] = _classify(frame.f_code, frame.f_lasti), frame.f_code
    access, _ = entry
    return access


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
            return Access.METADATA
    elif instructions[here].argval not in _GRAD_NAMES:
        return Access.USE  # fetched by compiled code, such as `attrgetter`
    elif instructions[here - 1].opname in ("COPY", "DUP_TOP"):
        return Access.MODIFY  # `p.grad *= …`
    following = instructions[here + 1 : here + _LOOKAHEAD]
    is_walrus = following[0].opname in ("COPY", "DUP_TOP")  # `(g := p.grad)`
    store = following[1] if is_walrus else following[0]
    if not store.opname.startswith(_STORES):
        return _use_after(instructions, here)

    name = store.argval if type(store.argval) is str else store.argval[0]
    loads = [
        index
        for index, op in enumerate(instructions)
        if _is_load(op) and name in (op.argval, *_second_variable(op.argval))
    ]
    uses = {_use_after(instructions, index) for index in loads}
    if is_walrus:
        uses.add(_use_by(following[2:]))
    has_other_loads = len(loads) < count_loads(code, name)  # as in an inner function
    if not uses or has_other_loads or not uses <= {Access.METADATA, Access.ZERO}:
        return Access.USE
    return Access.ZERO_GRAD if Access.ZERO in uses else Access.METADATA


def _is_operand(op: dis.Instruction) -> bool:
    """Return whether the instruction can be part of an expression without calls, such as `self.layers[0].weight`."""
    return op.opname.startswith("LOAD_") or op.opname == "BINARY_SUBSCR" or op.argrepr == "[]"


def _callee(instructions: list[dis.Instruction], last: int, names: tuple[str, ...]) -> str | None:
    """Return which of the functions `names` is loaded before the instruction `last` with only operands in between, as
    `isinstance` is in `isinstance(p.grad, …)`, or `None` if none is."""
    before = takewhile(_is_operand, reversed(instructions[max(last - _LONGEST_ARGUMENT, 0) : last + 1]))
    return next((op.argval for op in before if op.argval in names and op.opname != "LOAD_CONST"), None)


def _fetch_by_name(instructions: list[dis.Instruction], offset: int) -> tuple[int, str] | None:
    """If the instruction at this offset calls `getattr(p, "grad", …)` or `hasattr(p, "grad")`, return its index and the
    function's name."""
    call = next((index for index, op in enumerate(instructions) if op.offset >= offset), 0)
    is_named = _is_call(instructions[call]) and any(op.argval in _GRAD_NAMES for op in instructions[call - 2 : call])
    function = _callee(instructions, call - 1, ("getattr", "hasattr")) if is_named else None
    return (call, function) if function else None


def _use_after(instructions: list[dis.Instruction], index: int) -> Access:
    """Return what becomes of the value that the instruction at this index leaves on the stack."""
    following = instructions[index + 1 : index + _LOOKAHEAD]
    function = _callee(instructions, index, _TYPE_TESTS)
    operand_count = len(list(takewhile(_is_operand, following)))
    is_whole_argument = _is_load(following[0]) if function == "isinstance" else not operand_count
    if function and is_whole_argument and operand_count < len(following) and _is_call(following[operand_count]):
        return Access.METADATA
    return _use_by(following)


def _second_variable(argument: object) -> tuple[object, ...]:
    """From Python 3.13, one instruction can name two variables. Return the second, which is left on top of the stack,
    as a tuple of one. For any other instruction's argument, return an empty tuple."""
    return argument[-1:] if type(argument) is tuple else ()


def _use_by(following: list[dis.Instruction]) -> Access:
    """Return how these instructions use the value that is on top of the stack before them."""
    while (
        following and following[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and following[0].argval in _ALIAS_ATTRIBUTES
    ):
        following = following[2:] if _is_call(following[1]) else following[1:]
    first = following[0]
    if first.opname.endswith("_NONE") or (first.argrepr == "None" and following[1].opname in ("IS_OP", "COMPARE_OP")):
        return Access.METADATA
    if first.opname == "STORE_ATTR":
        return Access.WRITE
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if first.argval == "zero_" and _is_call(following[1]):
            return Access.ZERO
        if first.argval == "fill_" and following[1].argrepr in ("0", "0.0") and _is_call(following[2]):
            return Access.ZERO
        if first.argval in ("fill_", "copy_"):
            return Access.WRITE
        if first.argval in _METADATA_ATTRIBUTES or first.argval == "zero_":  # the method, not called here
            return Access.METADATA
        if first.argval.endswith("_"):
            return Access.MODIFY
        if first.argval in _CLAMPS and _is_result_dropped(following):
            return Access.DISCARDED_CLAMP
    return Access.USE
