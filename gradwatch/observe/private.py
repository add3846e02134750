"""This module gathers the private PyTorch names that gradwatch relies on, so that a new version of torch is checked in
one place. No other module may use one. The tests in `tests/observe/test_private*.py` pin each.

Classes and functions are looked up at import, through `availability.py`. If a `required` one is missing, the import
raises `UnsupportedTorch`. `optional`, `code_of` and `patch_point` are given the rules that cannot work without the
name, and if it is missing the report says that those went unchecked. The private attributes of tensors, nodes, modules
and loaders are read by the functions below.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwatch.observe.availability import code_of, optional, patch_point, required

Node = Any
"""This is an autograd node. Their classes share no Python base."""

_CLIP_RULES = ("misplaced-clip", "scaled-grad")
_TRACE_RULES = ("constant-term", "unused-loss", "wrong-mode")
_CLIPS = "torch.nn.utils.clip_grad"
_DDP = "torch.nn.parallel.DistributedDataParallel"


# ----------------------------------------------------------------------------------------------------------------------
# Patch points: the (owner, name) pairs that `hooks/` replaces

RUN_BACKWARD = patch_point("torch.autograd._engine_run_backward", "torch.autograd.backward", None)
OPTIMIZER_SET_UP = patch_point(
    "torch.optim.Optimizer._patch_step_function", "torch.optim.Optimizer.__init__", ("orphaned-param", "partial-resume")
)
CLIP_BY_NORM = patch_point(f"{_CLIPS}._clip_grads_with_norm_", f"{_CLIPS}.clip_grad_norm_", _CLIP_RULES)
CLIP_GROUPING = patch_point(f"{_CLIPS}._group_tensors_by_device_and_dtype", f"{_CLIPS}.clip_grad_value_", _CLIP_RULES)
DDP_POST_FORWARD = patch_point(f"{_DDP}._post_forward", f"{_DDP}.forward", ("unsynced-grad",))
READ_CHECKPOINT = patch_point("torch.serialization._load", "torch.serialization.load", ("partial-resume",))
WRITE_CHECKPOINT = [
    patch_point(f"torch.serialization.{name}", "torch.serialization.save", ("unsaved-param",))
    for name in ("_save", "_legacy_save")
]
GRAD_ALIAS = (Tensor, "_grad")
"""This is the second name under which `Tensor.grad` can be read and assigned."""


# ----------------------------------------------------------------------------------------------------------------------
# Tensors

GRAD: Any = required("torch._C.TensorBase.grad")
DATA: Any = required("torch._C.TensorBase.data")
"""This and `GRAD` are PyTorch's own descriptors. An access through them bypasses our patches on `Tensor`."""
get_grad: Callable[[Tensor], Tensor | None] = GRAD.__get__
tensor_hooks: Callable[[Tensor], object] = operator.attrgetter("_backward_hooks")
is_not_none: Callable[[Any], bool] = functools.partial(operator.is_not, None)
"""This predicate lets `filter` and `map` run without a Python call."""
VERSION = "_version"
NO_VERSION = -1
_VERSION_NAMES = repeat(VERSION)
_NO_VERSIONS = repeat(NO_VERSION)


class Ref(weakref.ref[Any]):
    """This is our weak reference to a tensor. `hooks/install.py` hides these from `torch.utils.swap_tensors`, which
    refuses weakly referenced tensors."""

    __slots__ = ()

    def tensor(self) -> Tensor | None:
        tensor: Tensor | None = self()
        if tensor is not None:  # older versions must be told that Python owns the object again
            tensor._fix_weakref()  # type: ignore[attr-defined]
        return tensor


def tensors_of(refs: Sequence[Ref]) -> list[Tensor]:
    """Return those of the referenced tensors that are still alive, as `Ref.tensor` does, but with the loop in C."""
    tensors: list[Any] = list(filter(is_not_none, map(weakref.ref.__call__, refs)))
    deque(map(Tensor._fix_weakref, tensors), maxlen=0)  # type: ignore[attr-defined]
    return tensors


def version(tensor: Tensor) -> int:
    """Return the counter that each in-place change of the tensor raises, or `NO_VERSION` for an inference tensor."""
    return NO_VERSION if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor | None]) -> list[int]:
    """Return the `version` of each tensor, with the loop in C. `None` gives `NO_VERSION`."""
    try:
        return list(map(getattr, tensors, _VERSION_NAMES, _NO_VERSIONS))
    except RuntimeError:  # a tensor made in inference mode has none
        return [NO_VERSION if tensor is None else version(tensor) for tensor in tensors]


def base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def local_values(tensor: Tensor) -> Tensor:
    """Return a `DTensor`'s own shard, a sparse tensor's stored values, or else the tensor itself."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is torch.strided or tensor.is_nested or tensor.is_mkldnn:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.detach().values()


def sparse_indices(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors that say where a sparse tensor's stored values belong, and none for any other tensor."""
    if tensor.is_sparse:
        return (tensor._indices(),)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices()
    return ()


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether the tensor is a `DTensor`, sharded or replicated."""
    return hasattr(tensor, "_local_tensor")


def shard_offsets(tensor: Any) -> Sequence[int]:
    """Return the index at which a `DTensor`'s own shard begins, on each axis."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return offsets


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor's elements can be read without running a subclass's `__torch_dispatch__`."""
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_storage(tensor: Tensor) -> bool:
    """Return whether the tensor has a storage. Autograd's zero tensors, and one that escaped from `vmap`, have none."""
    return bool(torch._C._has_storage(tensor)) and not tensor._is_zerotensor()


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _norms(tensors: Sequence[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


flatten: Callable[..., Tensor] = optional("torch._C._nn.flatten_dense_tensors", _flatten)
norms: Callable[..., Sequence[Tensor]] = optional("torch._foreach_norm", _norms)


# ----------------------------------------------------------------------------------------------------------------------
# Modules

NORM = optional("torch.nn.modules.batchnorm._NormBase", (), ("nonfinite-buffer",))
"""This and the next two are base classes for `isinstance`. One that is missing is `()`, which matches nothing."""
BATCH_NORM = optional("torch.nn.modules.batchnorm._BatchNorm", (), ("wrong-mode",))
DROPOUT = optional("torch.nn.modules.dropout._DropoutNd", (), ("wrong-mode",))
MODULE_CALL = code_of("torch.nn.Module._call_impl", ("mixed-samples", "wrong-mode"))
"""This is the code that runs a module's hooks and its `forward`."""
MODULE_CONVERSION = code_of("torch.nn.Module._apply", ("lost-update", "ghost-update"))
"""This code assigns to `.data` in `to()`, `cpu()` and the like, which is not an update of the weights."""
COMPILED_CHILD = "_orig_mod"
"""This is the submodule in which `torch.compile` keeps the module that it was given."""
TRACED_INNER = "_actual_script_module"
"""A module from `torch.jit.trace`, and each of its submodules, keeps its members in a `ScriptModule` of this name."""


class Members(NamedTuple):
    """These are what is registered on one module itself, by name. A value may be `None`."""

    parameters: dict[str, Any]
    children: dict[str, Any]
    buffers: dict[str, Any]


def members(module: torch.nn.Module) -> Members:
    """Return a module's own parameters, submodules and buffers, without running its `__getattr__`.

    The dicts are the module's own. For a `ScriptModule` they are copies, and `buffers` is empty; see
    `scripted_buffers`.
    """
    state = vars(module)
    if TRACED_INNER in state:
        state = vars(state[TRACED_INNER])
    if "_c" in state and isinstance(module, torch.jit.ScriptModule):
        return Members(dict(state["_parameters"].items()), dict(state["_modules"].items()), {})
    tables = parameters, children, buffers = state.get("_parameters"), state.get("_modules"), state.get("_buffers")
    if type(parameters) is type(children) is type(buffers) is dict:
        return tuple.__new__(Members, tables)  # `Members(...)` would add a Python call for each module
    return Members._make(table if isinstance(table, dict) else {} for table in tables)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return members(module).parameters


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    return members(module).children


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return members(module).buffers


def scripted_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """Return a copy of a `ScriptModule`'s own table of buffers, which `own_buffers` omits. Other modules give `{}`."""
    state = vars(module)
    if TRACED_INNER in state:
        state = vars(state[TRACED_INNER])
    if "_c" in state and isinstance(module, torch.jit.ScriptModule):
        return dict(state["_buffers"].items())
    return {}


def unsaved_buffers(module: torch.nn.Module) -> Collection[str]:
    """Return the names of the buffers that `state_dict` leaves out."""
    return vars(module).get("_non_persistent_buffers_set") or ()


def submodules(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Do what `modules()` does, without running the program's code."""
    modules = [module]
    seen = {id(module), id(None)}  # a submodule may be `None`
    for parent in modules:
        children = {id(child): child for child in members(parent).children.values() if id(child) not in seen}
        seen.update(children)
        modules += children.values()
    return modules


def batch_counter(module: torch.nn.Module) -> Tensor | None:
    """Return `num_batches_tracked` of a BatchNorm layer that keeps running statistics, and otherwise `None`."""
    is_norm = isinstance(module, BATCH_NORM) and vars(module).get("track_running_stats")
    return members(module).buffers.get("num_batches_tracked") if is_norm else None


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_backward_hooks"))


def remove_global_forward_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    """Remove a global forward hook completely. `handle.remove()` leaves the entry for `with_kwargs` behind, which
    `torch.compile` would take for a hook."""
    handle.remove()
    torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def call_arguments(frame: types.FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of a frame that is about to run `MODULE_CALL`."""
    return frame.f_locals["args"], frame.f_locals["kwargs"]


def replicated_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """Return the parameters that DDP found when it was built, or `[]` if other code reduces their gradients."""
    is_bypassed = getattr(ddp, "_use_python_reducer", False) or ddp._delay_all_reduce_params
    return [] if is_bypassed else ddp._module_parameters


# ----------------------------------------------------------------------------------------------------------------------
# The autograd engine

next_sequence_number: Callable[[], int] = required("torch._C._autograd._get_sequence_nr")
"""Each thread numbers its autograd nodes in the order in which it makes them. This returns the next such number."""
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
graph_task_id: Callable[[], int] = required("torch._C._current_graph_task_id")
"""This returns -1 outside a backward pass. Code that runs on every step calls it in place of `is_in_backward`."""


def is_in_backward() -> bool:
    return graph_task_id() != -1


def run_engine(output: Tensor, inputs: Sequence[Any]) -> None:
    """Do what `autograd.grad` does with `retain_graph` and `allow_unused`, but bypass our patch, so that no observer
    sees it. The gradients are dropped."""
    engine: Any = torch.autograd.Variable._execution_engine
    keep_graph, create_graph = True, False
    grads = (torch.ones_like(output),)
    engine.run_backward(
        (output,), grads, keep_graph, create_graph, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )


def is_reentrant_checkpoint(frame: types.FrameType) -> bool:
    """Return whether the frame is the forward of `checkpoint(…, use_reentrant=True)`, which builds no graph."""
    return frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == "torch.utils.checkpoint"


# ----------------------------------------------------------------------------------------------------------------------
# Autograd nodes: their results and options

AccumulateGrad: Any = required("torch._C._functions.AccumulateGrad")
# These are the class names of some nodes.
MODULE_HOOK_NODE = "BackwardHookFunctionBackward"
REENTRANT_NODE = "CheckpointFunctionBackward"
COMPILED_NODE = "CompiledFunctionBackward"
DDP_NODE = "_DDPSinkBackward"
CAST_NODE = "ToCopyBackward0"
_MEAN_REDUCTION = 1


def result_shapes(node: Node) -> tuple[tuple[int, ...], ...]:
    """Return the shape of each of the operation's forward results. A nested tensor gives `()`."""
    return tuple([() if result.is_nested_tensor else tuple(result.shape) for result in node._input_metadata])


def result_dtype(node: Node, index: int) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[index].dtype
    return dtype


def result_types(nodes: Iterable[Node]) -> set[torch.dtype]:
    """Return the dtypes of these nodes' forward results."""
    return {result.dtype for node in nodes for result in node._input_metadata}


def input_shapes(node: Node) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the operation's inputs that require a gradient."""
    metadata = (child._input_metadata[index] for child, index in node.next_functions if child is not None)
    return tuple(tuple(result.shape) for result in metadata if not result.is_nested_tensor)


def is_scalar(node: Node) -> bool:
    """Return whether the operation has a single result, with one element."""
    results = node._input_metadata
    return len(results) == 1 and not results[0].is_nested_tensor and all(size == 1 for size in results[0].shape)


def takes_half(node: Node) -> bool:
    """Return whether the node receives a float16 gradient."""
    return any(result.dtype is torch.float16 for result in node._input_metadata)


def narrows_to_half(cast: Node) -> bool:
    """Does the backward of this cast turn a wider gradient into float16?"""
    child, index = cast.next_functions[0]
    return child is not None and child._input_metadata[index].dtype is torch.float16 and not takes_half(cast)


def plain_attributes(kind: type, names: Iterable[str]) -> tuple[str, ...]:
    """Return those of the attributes that nodes of this class save, and not as tensors."""
    return tuple(name for name in names if hasattr(kind, f"_saved_{name}") and not hasattr(kind, f"_raw_saved_{name}"))


def attribute(node: Node, name: str) -> Any:
    """Return a value other than a tensor that the node has saved. A negative axis or index is stored unsigned there."""
    value = getattr(node, f"_saved_{name}")
    if type(value) is tuple:
        return tuple(number - (number >> 63 << 64) if number > 0 else number for number in value)
    return value - (1 << 64) if type(value) is int and value >= 1 << 63 else value


def constant_exponent(node: Node) -> Any:
    """Return the exponent of `x ** number`, or `None` for any other power."""
    return node._saved_exponent if type(node).__name__ == "PowBackward0" else None


def takes_mean(node: Node) -> bool:
    """Return whether the node is that of a loss function with `reduction="mean"`."""
    return getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION


def time_axis(recurrent: Node) -> int:
    """Return the axis of time in a fused recurrent layer's result. The CPU's node gets its input with time first,
    whatever `batch_first` says."""
    return int(getattr(recurrent, "_saved_batch_first", False) and not hasattr(recurrent, "_saved_reverse"))


def runs_in_reverse(recurrent: Node) -> bool:
    return bool(getattr(recurrent, "_saved_reverse", False))


def runs_both_ways(recurrent: Node) -> bool:
    """Return whether this one node is a bidirectional recurrent layer. The CPU has a node for each direction."""
    return bool(getattr(recurrent, "_saved_bidirectional", False)) and not hasattr(recurrent, "_saved_reverse")


# ----------------------------------------------------------------------------------------------------------------------
# Autograd nodes: their saved tensors

CAN_SEE_SAVED_HOOKS = optional("torch._C._autograd.SavedTensor.unpack_hook", None) is not None
"""Reading a saved tensor runs its `saved_tensors_hooks`. Torch 2.6 does not show whether it has any."""


def saved_names(node: Node) -> Iterator[str]:
    """Yield the names of the saved tensors that `unpack` can read without running a hook of the program's, or using
    them up.

    Without `CAN_SEE_SAVED_HOOKS` a hook cannot be detected, and the tensors that have one are given too.
    """
    if getattr(getattr(node, "_forward_cls", None), "clear_saved_tensors_on_access", False):
        return
    for attribute in _saved_slots(node.__class__):
        try:
            slots = getattr(node, attribute)
        except RuntimeError:  # a list of saved tensors raises once it is freed
            slots = ()
        if not any(getattr(slot, "unpack_hook", None) for slot in (slots if type(slots) is tuple else (slots,))):
            yield attribute.removeprefix("_raw_saved_")


def unpack(node: Node, name: str) -> list[Tensor]:
    """Return the tensors that the node has saved under this name. Raise what backward would, where they were freed or
    changed."""
    saved = node.saved_tensors if name == "tensors" and is_custom(node) else getattr(node, f"_saved_{name}")
    return [tensor for tensor in (saved if isinstance(saved, tuple) else (saved,)) if tensor is not None]


def plain_saved(node: Node, name: str) -> Tensor | None:
    """Return one saved tensor, or `None` if the node has no such tensor or reading it may run a hook of the program's.
    Raises where it has been freed.

    Without `CAN_SEE_SAVED_HOOKS` the result is always `None`.
    """
    slot = getattr(node, f"_raw_saved_{name}", None)
    return getattr(node, f"_saved_{name}") if getattr(slot, "unpack_hook", True) is None else None


def last_index(node: Node, axes: int) -> Tensor | None:
    """Return the last index tensor of `x[i, j]`. The result is `None` unless the node has exactly `axes` indices, which
    can still be read without running a hook."""
    try:
        indices = node._saved_indices if "indices" in saved_names(node) else ()
    except RuntimeError:
        return None
    return list(indices).pop() if len(indices) == axes else None


def unpack_hooks(node: Node) -> Iterator[Any]:
    """Yield the saved-tensor hooks that the node's backward would run."""
    for name in _saved_slots(node.__class__):
        try:
            slots = getattr(node, name)
        except RuntimeError:  # freed
            continue
        yield from filter(None, (slot.unpack_hook for slot in (slots if type(slots) is tuple else (slots,))))


@functools.lru_cache(maxsize=1024)
def _saved_slots(kind: Any) -> list[str]:
    """Return the `_raw_saved_*` attributes of a node class. Each holds a `SavedTensor`, or a tuple of them."""
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# ----------------------------------------------------------------------------------------------------------------------
# Custom `autograd.Function`s

FUNCTION_NODE: Any = optional("torch.autograd.function.BackwardCFunction", type("Gone", (), {}), ("wrong-backward",))
"""This is the base class of a custom Function's nodes. `apply` makes the node, and then looks up and calls
`forward`."""


def is_custom(node: Node) -> bool:
    """Return whether this is the node of a custom `autograd.Function`."""
    return hasattr(type(node), "_forward_cls")


def is_custom_kind(kind: type) -> bool:
    """Return whether this is the node class of a custom `autograd.Function`."""
    return hasattr(kind, "_forward_cls")


def function_of(node: Node) -> Any:
    """Return the `autograd.Function` whose node this is."""
    return node._forward_cls


def backward_code(node: Node) -> types.CodeType | None:
    """Return the code of a custom `autograd.Function`'s backward."""
    function = getattr(getattr(node, "_forward_cls", None), "backward", None)
    return getattr(function and inspect.unwrap(function), "__code__", None)


def library_operator(function: Any) -> tuple[str, Any] | None:
    """Return the name and the registered backward of the `torch.library` operator that this Function was made for, or
    `None` for an ordinary Function."""
    if getattr(function.backward, "__module__", None) != "torch._library.autograd":
        return None
    variables = inspect.getclosurevars(function.backward).nonlocals
    backward = getattr(variables.get("info"), "_backward_fn", None)
    return (str(variables["op"].name()), backward) if backward and "op" in variables else None


def operator_options(argument: Any) -> Iterable[Any]:
    """Return the keyword arguments that `torch.library` has wrapped in this argument of a Function, or else a list of
    just the argument."""
    is_wrapper = type(argument).__module__ == "torch._library.autograd" and hasattr(argument, "keyword_only_args")
    return list(argument.keyword_only_args.values()) if is_wrapper else [argument]


# ----------------------------------------------------------------------------------------------------------------------
# Torch function modes, dispatch modes and transforms

without_torch_function: Callable[[], Any] = required("torch._C.DisableTorchFunction")
is_in_transform: Callable[[], bool] = required("torch._C._are_functorch_transforms_active")
function_mode_count: Any = optional("torch._C._len_torch_function_stack", None, _TRACE_RULES)
function_mode_at: Any = optional("torch._C._get_function_stack_at", None, _TRACE_RULES)
push_function_mode: Any = optional("torch._C._push_on_torch_function_stack", None, _TRACE_RULES)
pop_function_mode: Any = optional("torch._C._pop_torch_function_stack", None, _TRACE_RULES)
HAS_FUNCTION_MODES = all((function_mode_count, function_mode_at, push_function_mode, pop_function_mode))
_dispatch_modes = required("torch._C._len_torch_dispatch_stack")
_is_jit_tracing = required("torch._C._is_tracing")
_MODE_STACK = frozenset({"_push_on_torch_function_stack", "_pop_torch_function_stack"})
_FUNCTION_CHECKS = frozenset(f"{p}has_torch_function{s}" for p in ("", "_") for s in ("", "_unary", "_variadic"))


def is_intercepted() -> bool:
    """Return whether our own tensor operations would be seen by a dispatch mode (such as a FLOP counter),
    `torch.jit.trace` or a `torch.func` transform. No tensor is read then."""
    return bool(_dispatch_modes() or _is_jit_tracing() or is_in_transform())


def is_default_device_mode(mode: object) -> bool:
    """Return whether this is the torch function mode behind `torch.set_default_device`."""
    return type(mode).__module__ == "torch.utils._device"


def asks_for_torch_function(code: types.CodeType) -> bool:
    """Return whether the code calls `has_torch_function` or a variant, and so behaves differently under a torch
    function mode."""
    return not _FUNCTION_CHECKS.isdisjoint(code.co_names)


def changes_function_modes(code: types.CodeType) -> bool:
    """Return whether the code pushes or pops torch function modes, or rebuilds their stack as `set_default_device`
    does."""
    is_rebuilding = "_len_torch_function_stack" in code.co_names and {"_push_mode", "_pop_mode"} & set(code.co_names)
    return bool(is_rebuilding) or not _MODE_STACK.isdisjoint(code.co_names)


# ----------------------------------------------------------------------------------------------------------------------
# `torch.compile`, whose tracer is called dynamo

_eval_frame = required("torch._C._dynamo.eval_frame")
set_compiler = required("torch._C._dynamo.eval_frame.set_eval_frame")
"""This sets the callback through which dynamo compiles frames, and returns the old one. `None` turns it off."""
CAN_HIDE_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")  # not in torch 2.6
EXPORTER = "torch.export._trace"
"""This is the module whose `_export` every call of `torch.export.export` goes through."""


def has_compiled() -> bool:
    """Has `torch.compile` been called? `torch.compiler.disable` leaves `None` in the same table."""
    return any(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {}).values())


def is_autograd_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def runs_compiled_code(code: types.CodeType) -> bool:
    """Return whether this is the wrapper through which `torch.compile` and `torch.export` call a function."""
    return "error_on_nested_fx_trace" in code.co_names and code.co_filename.endswith("eval_frame.py")


def run_while_compiling(function: Callable[[], None]) -> Callable[[], None]:
    """Do what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hide_from_dynamo(codes: Iterable[types.CodeType], callees_too: bool) -> None:
    """Stop dynamo from compiling each code object as a frame of its own, which would add graph breaks.

    `callees_too` extends that to all that the code calls, but only with `CAN_HIDE_CALLEES`.
    """
    api: Any = _eval_frame
    for code in codes:
        if CAN_HIDE_CALLEES:
            action = api._FrameAction
            callees = action.SKIP if callees_too else action.DEFAULT
            api.set_code_exec_strategy(code, api._FrameExecStrategy(action.SKIP, callees))
        else:
            api.skip_code(code)


def is_in_compiled_region() -> bool:
    """Return whether compiled code is running, which is never so below a function that dynamo skips with its
    callees."""
    # Not `get_eval_frame_callback`, after which torch 2.6 loses the callback.
    compiler = set_compiler(None)
    set_compiler(compiler)
    return compiler is not None


hide_from_dynamo([is_in_compiled_region.__code__], callees_too=False)


# ----------------------------------------------------------------------------------------------------------------------
# Clipping, optimizers, schedulers, `GradScaler` and devices

CLIP_LIMITS = {"_clip_grads_with_norm_": "max_norm", "clip_grad_value_": "clip_value"}
"""This maps each clipping function that calls `CLIP_GROUPING` to the name of the argument with its limit."""
CLIP_NORM = code_of(f"{_CLIPS}.clip_grad_norm_", _CLIP_RULES)
PRIMING = "_init_optim_state"
"""This is the function in which `torch.distributed.checkpoint` steps on zeros, to make an optimizer's state."""


def is_stepped_only_by_constructor(scheduler: object) -> bool:
    """Has only the scheduler's own constructor called its `step`?"""
    return vars(scheduler).get("_step_count") == 1


def last_lrs(scheduler: object) -> Sequence[object]:
    """Return what `get_last_lr()` would, without running the program's code."""
    lrs = vars(scheduler).get("_last_lr")
    return lrs if type(lrs) is list else ()


def last_phase(scheduler: object) -> tuple[object, int] | None:
    """Return the last scheduler of a `SequentialLR`, and the number of `scheduler.step()` calls at which it takes over.
    Any other scheduler gives `None`."""
    state = vars(scheduler)
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR) and len(state["_milestones"]):
        return state["_schedulers"][-1], int(state["_milestones"][-1])
    return None


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Return the scale as a tensor, without waiting for the device as `get_scale()` does. It is `None` before first
    use."""
    return scaler._scale


def can_use_mps() -> bool:
    """Is there an MPS device whose generator may be asked for? In a forked child, Metal would crash."""
    return not torch.mps._is_in_bad_fork() and torch.backends.mps.is_available()


# ----------------------------------------------------------------------------------------------------------------------
# A `DataLoader`'s iterator

NEXT_INDEX = "_next_index"
_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
LOADER_ITERATOR: Any = optional(f"{_ITERATOR}.{NEXT_INDEX}", None) and optional(_ITERATOR, None)
"""This is the base class of the iterators, or `None` if it or its method `NEXT_INDEX` is missing."""


def loader_parts(iterator: Any) -> tuple[Any, Any]:
    """Return the data set and the `collate_fn` of a loader's iterator."""
    return vars(iterator).get("_dataset"), vars(iterator).get("_collate_fn")


def sampling_of(iterator: Any) -> tuple[Any, int]:
    """Return the sampler that a loader's iterator takes its indices from, and the number of its workers."""
    return vars(iterator).get("_index_sampler"), vars(iterator).get("_num_workers", 0)


def batches_yielded(iterator: Any) -> int:
    """Count the batches that a loader's iterator has given since it was made or reset."""
    count: int = vars(iterator).get("_num_yielded", 0)
    return count


def is_iterable_loader(iterator: Any) -> bool:
    dataset, _ = loader_parts(iterator)
    return isinstance(dataset, torch.utils.data.IterableDataset)


def next_task(iterator: Any) -> int:
    """Return the number under which a worker will get the next indices. Without workers it is always 0."""
    number: int = vars(iterator).get("_send_idx", 0)
    return number


def finished_tasks(iterator: Any, tasks: list[int]) -> list[int]:
    """Return those of the task numbers (see `next_task`) whose batch the iterator has handed out. Without workers, that
    is all of them."""
    state = vars(iterator)
    if "_task_info" not in state:
        return tasks
    return [task for task in tasks if task < next_task(iterator) and task not in state["_task_info"]]
