"""Random loops, whose truth is worked out from the gradients' real values.

Pass number n adds the n-th unit vector to each leaf that it reaches. So `.grad` spells out which passes it holds, and
how far a leaf has moved spells out how often each pass was applied to it.
"""

import random

import pytest
import torch

import gradwatch

LENGTH = 24


class World:
    def __init__(self, rng):
        self.rng = rng
        self.leaves = {name: torch.zeros(LENGTH, requires_grad=True) for name in "abcd"}
        self.passes = 0
        self.applied = {name: set() for name in self.leaves}
        self.stale, self.reused = set(), set()

    def held(self, name):
        """Read past the watch, for which a look at `.grad` would be a use."""
        grad = torch._C.TensorBase.grad.__get__(self.leaves[name])
        return set() if grad is None else set(grad.nonzero().flatten().tolist())

    def backward(self, names):
        if names := [name for name in names if self.leaves[name].requires_grad]:
            torch.stack([self.leaves[name][self.passes] for name in names]).sum().backward()
            self.passes += 1

    def clear(self, names):
        for leaf in (self.leaves[name] for name in names):
            way = self.rng.randrange(3)
            if way == 0 or leaf.grad is None:
                leaf.grad = None
            elif way == 1:
                leaf.grad.zero_()
            else:
                leaf.grad.data.zero_()

    def update(self, names, optimizer=None):
        for name in names:
            held, applied = self.held(name), self.applied[name]
            if held & applied:
                (self.stale if held - applied else self.reused).add(name)
        before = {name: self.leaves[name].detach().clone() for name in names}
        if optimizer:
            optimizer.step()
        for name in () if optimizer else names:
            leaf = self.leaves[name]
            if leaf.grad is None:
                continue
            if self.rng.random() < 0.5:
                leaf.data -= leaf.grad
            else:
                with torch.no_grad():
                    leaf -= leaf.grad
        for name in names:
            self.applied[name] |= set((self.leaves[name] != before[name]).nonzero().flatten().tolist())


def blamed(report, *rules):
    return {name for finding in report.findings if finding.rule in rules for name in finding.tensors}


@pytest.mark.parametrize("seed", range(120))
def test_stale_gradients_with_shared_frozen_and_manual_leaves(seed):
    rng = random.Random(seed)
    world = World(rng)
    groups = [(names, torch.optim.SGD([world.leaves[n] for n in names], lr=1.0)) for names in ("ab", "bc")] + [
        ("d", None)
    ]
    sloppiness = rng.choice([0.0, 0.1, 0.4])
    with gradwatch.watch(names=world.leaves, quiet=True) as watch:
        for _ in range(LENGTH // 2):
            names, optimizer = rng.choice(groups)
            if rng.random() < 0.15:
                world.leaves["a"].requires_grad_(not world.leaves["a"].requires_grad)
            world.clear([name for name in names if rng.random() >= sloppiness])
            for _ in range(rng.choice([1, 1, 2])):
                world.backward(names)
            world.update(names, optimizer)
    assert blamed(watch.report, "stale-grad") == world.stale
    assert watch.report.backwards == world.passes
    if not sloppiness:
        assert not watch.report.findings


@pytest.mark.parametrize("seed", range(120))
def test_any_order_of_backward_clear_and_step(seed):
    rng = random.Random(seed)
    world = World(rng)
    optimizer = torch.optim.SGD(world.leaves.values(), lr=1.0)
    with gradwatch.watch(names=world.leaves, quiet=True) as watch:
        for action in ["backward", "step", "clear", *rng.choices(["backward", "step", "clear"], k=rng.randrange(2, 9))]:
            if action == "backward":
                world.backward("abcd")
            elif action == "step":
                world.update("abcd", optimizer)
            else:
                world.clear("abcd")
    lost = set(range(world.passes)) - world.applied["a"] - world.held("a")
    assert blamed(watch.report, "stale-grad") == world.stale
    assert blamed(watch.report, "reused-grad") == world.reused - world.stale
    marks = [mark for mark in watch.report.tensors[0].marks if mark.kind == "backward"]
    assert {number for number, mark in enumerate(marks) if mark.fault == "lost"} == lost
    assert sum(finding.count for finding in watch.report.findings if finding.rule == "discarded-grad") <= len(lost)
    assert {finding.rule for finding in watch.report.findings} <= {"stale-grad", "reused-grad", "discarded-grad"}
