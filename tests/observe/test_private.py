"""Each private name in `observe/private.py`, and each quirk that the observer relies on, against the real PyTorch."""

import inspect
import io
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradwatch.observe import crashes, private
from gradwatch.observe.graph import node_of
from gradwatch.observe.patching import Patches


def leaf():
    return torch.ones(3, requires_grad=True)


def spy_on(target, action):
    calls, patches = [], Patches()

    def make(original):
        def spy(*args, **kwargs):
            calls.append((sys._getframe(1).f_code.co_name, args, kwargs))
            return original(*args, **kwargs)

        return spy

    patches.wrap(*target, make)
    try:
        action()
    finally:
        patches.undo()
    return calls


def test_backward_and_grad_share_one_entry_to_the_engine():
    w = leaf()
    first, second = spy_on(
        private.RUN_BACKWARD, lambda: (w.sum().backward(retain_graph=True), torch.autograd.grad(w.sum(), w))
    )
    assert (first[1][2:5], first[2]["accumulate_grad"]) == ((True, False, ()), True)
    assert second[1][4][0] is w and not second[2]["accumulate_grad"]


@pytest.mark.parametrize("accumulates", [False, True])
def test_the_engine_takes_its_flags_by_position(accumulates):
    w, unused = leaf(), leaf()
    given = getattr(*private.RUN_BACKWARD)((w.sum(),), (torch.ones(()),), False, False, (w, unused), True, accumulates)
    assert (w.grad if accumulates else given[0]).tolist() == [1, 1, 1]
    assert (w.grad is not None) == accumulates
    with pytest.raises(RuntimeError, match="allow_unused"):
        getattr(*private.RUN_BACKWARD)((w.sum(),), (torch.ones(()),), False, False, (unused,), False, False)


def test_optimizers_and_clips_pass_through_the_patched_names():
    w = leaf()
    w.sum().backward()
    assert spy_on(private.OPTIMIZER_SET_UP, lambda: torch.optim.SGD([w]))[0][0] == "__init__"
    assert spy_on(private.CLIP_BY_NORM, lambda: nn.utils.clip_grad_norm_(iter([w]), 2.0))[0][1][:2] == ([w], 2.0)
    assert spy_on(private.CLIP_GROUPING, lambda: nn.utils.clip_grad_value_([w], 2.0))[0][0] == "clip_grad_value_"
    assert callable(getattr(*private.DDP_POST_FORWARD))
    for name, limit in private.CLIP_LIMITS.items():
        assert {"parameters", limit} <= set(inspect.signature(getattr(nn.utils.clip_grad, name)).parameters)


def test_writes_through_data_raise_no_version():
    w = leaf()
    w.sum().backward()
    first = private.version(w.grad)
    w.data -= 1
    w.grad.data.mul_(2)
    assert (private.version(w), private.version(w.grad)) == (0, first)
    w.sum().backward()
    assert private.versions([private.get_grad(w), None]) == [first + 1, private.NO_VERSION] and w._grad is w.grad
    with torch.inference_mode():
        assert private.version(torch.ones(1)) == -1


def test_nodes_are_numbered_as_they_are_made():
    w, number = leaf(), private.next_sequence_number()
    node = (w.exp() ** 2).grad_fn
    assert (private.sequence_number(node), private.next_sequence_number()) == (number + 1, number + 2)
    assert (private.constant_exponent(node), private.input_shapes(node)) == (2, ((3,),))
    assert type(w.exp().grad_fn.next_functions[0][0]) is private.AccumulateGrad


def test_swap_tensors_asks_its_own_weakref_module():
    w = leaf()
    ref = private.Ref(w)
    assert ref.tensor() is w and torch.utils.weakref is weakref
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(w, leaf())


def test_saved_tensors_raise_what_backward_would():
    result = leaf().exp()
    node = result.grad_fn
    assert list(private.saved_names(node)) == ["result"]
    assert torch.equal(private.unpack(node, "result")[0], result)
    result += 1
    with pytest.raises(RuntimeError, match=crashes.CHANGED):
        private.unpack(node, "result")
    result = leaf().exp()
    result.sum().backward()
    with pytest.raises(RuntimeError, match=crashes.FREED):
        private.unpack(result.grad_fn, "result")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: torch.ones(1).backward(), crashes.NO_GRAPH),
        (lambda: leaf().add_(1), crashes.LEAF_CHANGED),
        (lambda: leaf()[0].add_(1), crashes.LEAF_CHANGED),
        (lambda: torch.optim.SGD([leaf() * 2]), crashes.NON_LEAF),
    ],
)
def test_the_messages_that_are_explained(action, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        action()


def test_knowing_where_we_are():
    seen, w = [], leaf()
    w.register_hook(lambda grad: seen.append(private.is_in_backward()))
    w.sum().backward()
    torch.func.vmap(lambda row: seen.append(private.is_in_transform()) or row)(torch.ones(1, 1))
    with TorchDispatchMode():
        seen.append(private.is_intercepted())
    torch.set_default_device("cpu")
    seen += [private.is_default_device_mode(private.function_mode_at(0)), private.function_mode_count() == 1]
    torch.set_default_device(None)
    assert seen == [True] * 5 and private.tensor_hooks(w) and not private.tensor_hooks(leaf())
    assert not (
        private.is_in_backward()
        or private.is_intercepted()
        or private.function_mode_count()
        or private.is_in_compiled_region()
    )


def test_looking_into_tensors_modules_and_scalers():
    w, model, scaler = leaf(), nn.Sequential(nn.BatchNorm1d(1)), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(w)
    assert private.scale_of(scaler) == 8 and private.base(w[0]) is w and private.is_plain(w)
    assert private.local_values(torch.tensor([0.0, 5.0]).to_sparse()).tolist() == [5.0]
    assert [len(table) for table in (*private.members(model), *private.members(model[0]))] == [0, 1, 0, 2, 0, 3]
    assert not private.has_backward_hooks(model)
    model.register_full_backward_hook(lambda *_: None)
    assert private.has_backward_hooks(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_the_members_of_a_traced_module():
    model = torch.jit.trace(nn.Sequential(nn.BatchNorm1d(1)), torch.ones(2, 1))
    norm = private.own_children(model)["0"]
    assert list(private.own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in private.scripted_buffers(norm)


def test_the_attributes_that_are_stood_in_for():
    w = leaf()
    w.sum().backward()
    assert private.GRAD.__get__(w) is w.grad and getattr(w, private.GRAD_ALIAS[1]) is w.grad
    assert private.DATA.__get__(w).data_ptr() == w.data_ptr() and not private.is_dtensor(w)
    assert private.flatten([w.grad, w.grad]).tolist() == [1] * 6 and private.norms([w.grad * 0])[0] == 0
    assert "data" in private.MODULE_CONVERSION.co_names


def test_flattening_takes_mixed_types_and_layouts():
    mixed = [torch.ones(2, 2, dtype=torch.bfloat16).t(), torch.tensor(0.1, dtype=torch.float64)]
    assert private.flatten(mixed).tolist() == [1, 1, 1, 1, 0.1]


def test_a_reentrant_checkpoint_is_one_node():
    from torch.utils.checkpoint import checkpoint

    assert type(checkpoint(torch.sin, leaf(), use_reentrant=True).grad_fn).__name__ == private.REENTRANT_NODE


def test_a_view_made_without_tracking_may_refuse_to_give_its_node():
    w = leaf()
    with torch.no_grad():
        view = w[:2]
        view.add_(1)
    with pytest.raises(RuntimeError, match="view was created in no_grad"):
        assert view.grad_fn
    assert node_of(view) is None


def test_custom_functions_hooks_and_checkpoints_are_recognised():
    class Once(torch.autograd.Function):
        clear_saved_tensors_on_access = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    node, layer, frames = Once.apply(leaf()).grad_fn, nn.Identity(), []
    assert private.is_custom(node) and private.backward_code(node) is Once.backward.__code__
    assert not list(private.saved_names(node))
    layer.register_full_backward_hook(lambda *_: None)
    assert type(layer(leaf()).grad_fn).__name__ == private.MODULE_HOOK_NODE
    layer = nn.Identity()
    layer.forward = lambda x: frames.extend(info.frame for info in inspect.stack(0)) or x * 2
    torch.utils.checkpoint.checkpoint(layer, leaf(), use_reentrant=True)
    assert sum(map(private.is_reentrant_checkpoint, frames)) == 1
    assert private.MODULE_CALL in [frame.f_code for frame in frames]


def test_function_modes_are_seen_from_the_code():
    class Count(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, mode = [], Count()
    private.push_function_mode(mode)
    with private.without_torch_function():
        torch.ones(1)
    torch.zeros(1)
    assert private.pop_function_mode() is mode and seen == [torch.zeros]
    assert private.asks_for_torch_function(nn.functional.l1_loss.__code__)
    assert private.changes_function_modes(torch.overrides._push_mode.__code__)


def test_compiled_code_is_recognised_by_what_runs():
    seen = []

    def backend(graph, inputs):
        seen.extend(info.frame.f_code for info in inspect.stack(0))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(nn.Linear(3, 1), backend=backend)
    assert type(compiled(leaf()).grad_fn).__name__ == private.COMPILED_NODE
    assert any(map(private.runs_compiled_code, seen)) and private.COMPILED_CHILD in private.own_children(compiled)
    assert not private.runs_compiled_code(torch.utils.checkpoint._checkpoint_without_reentrant_generator.__code__)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        assert private.is_autograd_compiled()
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(private.run_while_compiling(lambda: None)) == vars(marked) and not private.is_autograd_compiled()


def test_a_replica_lists_its_parameters(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.Linear(1, 1, bias=False, device="cpu")
        assert private.replicated_parameters(nn.parallel.DistributedDataParallel(model))[0] is model.weight
    finally:
        torch.distributed.destroy_process_group()


def test_no_other_module_uses_a_private_name():
    """Our own private names follow `self.`, `cls.` or a named tuple, and no other object's are used."""
    own = re.compile(r"\b(self|cls|twin|os|sys)\._|\._(replace|asdict|fields)\b|\.__")
    folder = Path(private.__file__).parent
    for path in set(folder.rglob("*.py")) - {folder / "private.py"}:
        assert not re.findall(r"[\w)\]]\._\w+", own.sub("", path.read_text("utf-8"))), path


def test_torch_load_returns_what_its_inner_reader_does():
    file = io.BytesIO()
    torch.save({"epoch": 3}, file)
    file.seek(0)
    assert len(spy_on(private.READ_CHECKPOINT, lambda: torch.load(file))) == 1


def test_an_operator_of_torch_library_shows_its_backward():
    @torch.library.custom_op("pinned::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def backward(ctx, grad):
        return 2 * grad

    double.register_autograd(backward)
    assert private.library_operator(private.function_of(double(leaf()).grad_fn)) == ("pinned::double", backward)


def test_mps_is_used_where_there_is_one():
    assert private.can_use_mps() == torch.backends.mps.is_available()


def test_a_node_tells_its_results_and_its_constants():
    w = leaf()
    assert private.is_scalar(w.sum().grad_fn) and not private.is_scalar((w * 2).grad_fn)
    assert private.attribute(torch.sub(w, w, alpha=3).grad_fn, "alpha") == 3
    losses = [nn.functional.mse_loss(w, w, reduction=kind) for kind in ("mean", "sum")]
    assert [private.takes_mean(loss.grad_fn) for loss in losses] == [True, False]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, pytest.fail):
        hooked = w * w
    assert private.plain_saved(hooked.grad_fn, "other") is None
    if private.CAN_SEE_SAVED_HOOKS:
        assert private.plain_saved((w.sum() / 4).grad_fn, "other") == 4
        loss = nn.functional.cross_entropy(w.expand(3, 3), torch.tensor([0, -100, 1]))
        assert private.plain_saved(loss.grad_fn, "total_weight") == 2


def test_a_cast_out_of_float16_narrows_the_gradient():
    half = leaf().half()
    wide = half.float()
    assert type(wide.grad_fn).__name__ == private.CAST_NODE
    assert private.narrows_to_half(wide.grad_fn) and not private.narrows_to_half(half.grad_fn)
    assert private.takes_half(half.grad_fn) and not private.takes_half(wide.grad_fn)


def test_layers_with_modes():
    model = nn.Sequential(
        nn.BatchNorm1d(2), nn.Sequential(nn.Dropout2d(), nn.BatchNorm1d(2, track_running_stats=False))
    )
    assert private.submodules(model) == [model, model[0], model[1], *model[1]]
    assert isinstance(model[1][0], private.DROPOUT) and private.batch_counter(model[1][1]) is None
    counter = private.batch_counter(model[0])
    before = private.version(counter)
    with torch.no_grad():
        model[0](torch.randn(4, 2))
    assert private.version(counter) == before + 1


def test_what_a_scheduler_keeps():
    schedules, optimizer = torch.optim.lr_scheduler, torch.optim.SGD([leaf()], lr=1.0)
    first, last = schedules.ExponentialLR(optimizer, 0.5), schedules.ExponentialLR(optimizer, 0.1)
    assert private.is_stepped_only_by_constructor(first)
    optimizer.step()
    first.step()
    assert not private.is_stepped_only_by_constructor(first) and private.last_lrs(first) == [0.5]
    assert private.last_phase(schedules.SequentialLR(optimizer, [first, last], [7])) == (last, 7)
