"""The private names and quirks on which reading a graph and running experiments rely."""

import sys

import pytest
import torch
from programs import need_saved_tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradwatch.observe import private
from gradwatch.observe.graph import linear_part
from gradwatch.observe.patching import Patches


def leaf(*shape):
    return torch.ones(shape, requires_grad=True)


def test_attributes_come_out_signed_and_are_never_tensors():
    node = leaf(2, 3).softmax(-1).grad_fn
    assert private.plain_attributes(type(node), ("dim", "result", "start")) == ("dim",)
    assert private.attribute(node, "dim") == -1
    assert private.attribute(leaf(2, 3).sum((0, -1)).grad_fn, "dim") == (0, -1)
    assert (private.result_shapes(node), private.result_dtype(node, 0)) == (((2, 3),), torch.float32)


def test_the_last_index_is_that_of_the_classes():
    need_saved_tensors()
    labels = torch.tensor([2, 0])
    assert private.last_index(leaf(2, 3)[torch.arange(2), labels].grad_fn, 2).tolist() == [2, 0]
    assert private.last_index(leaf(2, 3)[labels // 2].grad_fn, 2) is None


def test_a_node_that_is_called_runs_no_hook_and_frees_nothing():
    x, calls = leaf(2), []
    y = x.exp()
    y.register_hook(calls.append)
    y.grad_fn.register_hook(lambda *args: calls.append(args))
    assert torch.equal(y.grad_fn(torch.ones(2)), y) and not calls
    y.sum().backward()
    assert len(calls) == 2


def test_the_engine_can_be_run_without_adding_to_a_gradient():
    x, seen = leaf(), []
    x.register_hook(seen.append)
    private.run_engine(y := x.exp(), [x])
    private.run_engine(y, [x])
    assert seen == [y, y] and x.grad is None


def test_a_checkpoint_shows_as_a_saved_tensor_hook():
    need_saved_tensors()
    [hook] = private.unpack_hooks(checkpoint(torch.exp, leaf(2), use_reentrant=False).grad_fn)
    assert hook.__module__ == "torch.utils.checkpoint" and not list(private.unpack_hooks(leaf(2).exp().grad_fn))


def test_apply_makes_its_node_in_python_and_then_looks_up_forward():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    def make_node(node):
        seen.append((private.function_of(node), torch.is_grad_enabled()))
        patches.set(Double, "forward", staticmethod(lambda ctx, x: 2 * x))

    apply, seen, patches = Double.apply, [], Patches()
    patches.set(private.FUNCTION_NODE, "__init__", make_node)
    try:
        result = apply(leaf())
    finally:
        patches.undo()
    assert seen == [(Double, True)] and result == 2 and private.is_custom_kind(type(result.grad_fn))


def test_a_module_call_shows_its_arguments():
    class Spy(nn.Module):
        def forward(self, *args, **kwargs):
            return private.call_arguments(sys._getframe(1))

    assert Spy()(1, key=2) == ((1,), {"key": 2})


@pytest.mark.usefixtures("on_host")
def test_a_fused_recurrent_layer_on_the_cpu_has_time_first_and_a_node_for_each_direction():
    nodes = [nn.LSTM(2, 3, batch_first=True, bidirectional=True)(torch.ones(4, 5, 2))[0].grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child and "Rnn" not in node.name()]
    if not (fused := [node for node in nodes if "Rnn" in node.name()]):
        pytest.skip("this build has no fused LSTM")
    assert [private.result_shapes(node)[0][private.time_axis(node)] for node in fused] == [5, 5]
    assert list(map(private.runs_in_reverse, fused)) == [False, True] and not any(map(private.runs_both_ways, fused))


def test_a_division_is_linear_in_its_numerator_alone():
    term, constant = torch.ones((), requires_grad=True).exp(), torch.full((), 2.0)
    assert term.grad_fn in set(linear_part([(term / constant).grad_fn]))
    assert term.grad_fn in set(linear_part([(term / 2).grad_fn]))
    assert term.grad_fn not in set(linear_part([(constant / term).grad_fn]))
