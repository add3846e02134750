"""Each private name in `observe/private.py`, and each quirk that the observer relies on, against the real PyTorch."""

import sys
import weakref

import pytest
import torch
import torch.fx.traceback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradwatch.observe import crashes, private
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


def test_writes_through_data_raise_no_version():
    w = leaf()
    w.sum().backward()
    first = private.version(w.grad)
    w.data -= 1
    w.grad.data.mul_(2)
    assert (private.version(w), private.version(w.grad)) == (0, first)
    w.sum().backward()
    assert private.version_of(private.get_grad(w)) == first + 1 and w._grad is w.grad
    with torch.inference_mode():
        assert private.version(torch.ones(1)) == -1


def test_anomaly_mode_asks_format_stack_for_each_node(monkeypatch):
    monkeypatch.setattr(torch.fx.traceback, "format_stack", lambda: ["here"])
    number = private.next_sequence_number()
    private.set_anomaly_mode(True, False)
    try:
        node = leaf().exp().grad_fn
    finally:
        private.set_anomaly_mode(False, True)
    assert node.metadata[private.STAMP_KEY] == ["here"] and private.sequence_number(node) == number
    assert type(node.next_functions[0][0]) is private.AccumulateGrad


def test_swap_tensors_asks_its_own_weakref_module():
    w = leaf()
    ref = private.Ref(w)
    assert ref.tensor() is w and torch.utils.weakref is weakref
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(w, leaf())


def test_saved_tensors_raise_what_backward_would():
    result = leaf().exp()
    node = result.grad_fn
    assert [name for name, _ in private.saved_slots(node)] == ["result"]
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
    seen += [private.has_default_device(), len(private.function_modes()) == 1]
    torch.set_default_device(None)
    assert seen == [True] * 5 and private.has_hooks(w) and not private.has_hooks(leaf())
    assert not (
        private.is_in_backward()
        or private.is_intercepted()
        or private.function_modes()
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
