"""Every private PyTorch name that gradwatch relies on. `tests/test_torch_facts.py` pins each.

For speed, `groove.py` also reads `_version` directly.
"""

from __future__ import annotations

import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame as _eval_frame
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad

Node = Any
"""An autograd node. Their classes share no Python base."""

# Attributes that are patched, as (owner, name).
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
OPTIMIZER_SET_UP = (torch.optim.Optimizer, "_patch_step_function")
CLIP_BY_NORM = (clip_grad, "_clip_grads_with_norm_")
CLIP_GROUPING = (clip_grad, "_group_tensors_by_device_and_dtype")
DDP_POST_FORWARD = (DistributedDataParallel, "_post_forward")
GRAD_ATTRIBUTES = ("grad", "_grad")

GRAD: Any = torch._C.TensorBase.grad
get_grad: Callable[[Tensor], Tensor | None] = GRAD.__get__
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
without_torch_function = torch._C.DisableTorchFunction
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
graph_task_id = torch._C._current_graph_task_id
dispatch_modes = torch._C._len_torch_dispatch_stack
set_anomaly_mode = torch._C.set_anomaly_enabled
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
set_compiler = _eval_frame.set_eval_frame
CAN_HIDE_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")  # not in torch 2.6
STAMP_KEY = "traceback_"


class Ref(weakref.ref[Any]):
    """Our weak reference to a tensor, which `swap_tensors` is told to overlook."""

    __slots__ = ()

    def tensor(self) -> Tensor | None:
        tensor: Tensor | None = self()
        if tensor is not None:  # older versions must be told that Python owns the object again
            tensor._fix_weakref()  # type: ignore[attr-defined]
        return tensor


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def local_values(tensor: Tensor) -> Tensor:
    """A DTensor's own shard, or a sparse tensor's stored values."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_plain(tensor: Tensor) -> bool:
    """Can its elements be read without running anybody's code?"""
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_intercepted() -> bool:
    """Would a dispatch mode, such as a FLOP counter, or a tracer see our own operations?"""
    return bool(dispatch_modes() or torch._C._is_tracing() or is_in_transform())


def is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    return graph_task_id() != -1


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks)


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's parameters, submodules and buffers, without running its `__getattr__`."""
    state = vars(module)
    if isinstance(module, torch.jit.ScriptModule) and "_c" in state:
        return dict(state["_parameters"].items()), dict(state["_modules"].items()), {}
    tables = [state.get(name) for name in ("_parameters", "_modules", "_buffers")]
    return tuple(table if isinstance(table, dict) else {} for table in tables)  # type: ignore[return-value]


def saved_slots(node: Node) -> Iterator[tuple[str, Any]]:
    """The node's saved tensors by name, as records that `unpack` reads; those behind a user's hook are left out."""
    for attribute in dir(node):
        if attribute.startswith("_raw_saved_"):
            try:
                slots = getattr(node, attribute)
            except RuntimeError:  # a list of saved tensors raises once it is freed
                yield attribute[11:], None
                continue
            for slot in slots if isinstance(slots, tuple) else (slots,):
                if getattr(slot, "unpack_hook", None) is None:
                    yield attribute[11:], slot


def unpack(node: Node, name: str) -> list[Tensor]:
    """Raises what backward would, where the tensor was freed or changed."""
    saved = (
        node.saved_tensors
        if name == "tensors" and hasattr(type(node), "saved_tensors")
        else getattr(node, f"_saved_{name}")
    )
    return [tensor for tensor in (saved if isinstance(saved, tuple) else (saved,)) if tensor is not None]


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    return scaler._scale


def replicated_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """Those that the wrapper found when it was built; none where it leaves the reducing to other code."""
    is_bypassed = getattr(ddp, "_use_python_reducer", False) or ddp._delay_all_reduce_params
    return [] if is_bypassed else ddp._module_parameters


def function_modes() -> list[object]:
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[object]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def has_default_device() -> bool:
    return getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None) is not None


def uses_compile() -> bool:
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backend is not None for backend in list(backends.values()))


def hide_from_dynamo(code: types.CodeType, callees_too: bool) -> None:
    """Stop dynamo from compiling the code as a frame of its own, which would add graph breaks."""
    api: Any = _eval_frame
    if CAN_HIDE_CALLEES:
        action = api._FrameAction
        api.set_code_exec_strategy(
            code, api._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
        )
    else:
        api.skip_code(code)


def is_in_compiled_region() -> bool:
    """Always false below a function that dynamo skips with its callees."""
    # Not `get_eval_frame_callback`, after which torch 2.6 loses the callback.
    compiler = set_compiler(None)
    set_compiler(compiler)
    return compiler is not None


hide_from_dynamo(is_in_compiled_region.__code__, callees_too=False)
