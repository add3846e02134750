"""What an ordinary step may do. Times are in the benchmarks; these are counts."""

import contextlib
import random
import statistics
import sys

import pytest
import torch
from programs import SGD
from torch import nn

import gradwatch
from gradwatch.observe import private


def calls_per_step(layers, is_clipped, context):
    events, counts = [], []
    with context:
        model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, foreach=True)
        for step in range(110):
            sys.setprofile((lambda frame, event, _: events.append(event)) if step >= 70 else None)
            optimizer.zero_grad()
            (model(torch.randn(3, 4)) - 1).square().mean().backward()
            if is_clipped:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            sys.setprofile(None)
            counts.append(events.count("call"))
            events.clear()
    return statistics.median(counts[70:])


@pytest.mark.parametrize("is_clipped", [False, True])
def test_a_step_adds_at_most_130_python_calls_and_none_for_each_tensor(is_clipped, on_host):
    if not private.CAN_HIDE_CALLEES:
        pytest.skip("this torch needs a wrapper round each hook, to keep dynamo out")
    few, many = (
        calls_per_step(layers, is_clipped, gradwatch.watch(quiet=True))
        - calls_per_step(layers, is_clipped, contextlib.nullcontext())
        for layers in (2, 30)
    )
    assert 10 < few <= 130 and many == few


def test_no_probe_runs_on_an_ordinary_step(run):
    program = """
        from gradwatch.observe.hooks.dispatch import DISPATCHER
        running = []
        for _ in range(300):
            optimizer.zero_grad()
            loss().backward()
            running.append(len(DISPATCHER.observers[0].probes.active))
            optimizer.step()
    """
    running = run(SGD, program).variables["running"]
    assert running[0] > 5 and 2 <= sum(map(bool, running[100:])) <= 8


def test_sampling_falls_on_odd_and_even_steps_and_leaves_the_programs_generator_alone(run):
    steps, before = [], random.getstate()
    loop = "for _ in range(600): optimizer.zero_grad(); loss().backward(); optimizer.step()"
    run(SGD, loop, log=lambda metrics, step: steps.append(step))
    assert {step % 2 for step in steps if step > 100} == {0, 1} and random.getstate() == before


LATE = """
other = nn.Linear(4, 1).requires_grad_(False)
scale = torch.ones(1)
def late_loss():
    return (model(x) * scale + nn.functional.linear(x, other.weight, other.bias)).square().mean()
other.weight.requires_grad_()
optimizer.add_param_group({{"params": [other.weight]}})
for step in range(200):
    if step == 150:
        {change}
    optimizer.zero_grad()
    late_loss().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("scale.requires_grad_()", "scale"),
        ("other.bias.requires_grad_()", "other.bias"),
        ("model[2] = nn.Linear(8, 1)", "model.2.bias"),
        ("scale = nn.Parameter(scale); model.scale = scale", "model.scale"),
    ],
)
def test_a_leaf_that_joins_without_adding_a_node_is_counted_from_its_first_pass(run, change, name):
    report = run(SGD, LATE.format(change=change)).report
    assert 50 in [row.backwards for row in report.tensors if name in row.names]


def test_subclasses_see_the_usual_function_while_fetches_are_quiet(run):
    program = """
        seen = set()
        class Noting(nn.Parameter):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                if getattr(func, "__name__", "") in ("__get__", "__set__"):
                    seen.add(type(func.__self__).__name__)
                return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        w = Noting(torch.ones(2))
        optimizer = torch.optim.SGD([w], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            w.sum().backward()
            nn.utils.clip_grad_norm_([w], 1.0)
            optimizer.step()
    """
    outcome = run(SGD, program)
    assert outcome.variables["seen"] == {"getset_descriptor"} and outcome.report.updates == 3


def test_reads_are_seen_again_after_a_clip_raises(run):
    program = """
        for step in range(6):
            optimizer.zero_grad()
            (loss() * (torch.inf if step == 2 else 1)).backward()
            try:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            except RuntimeError:
                kind = type(vars(torch.Tensor)["grad"]).__name__
                continue
            optimizer.step()
    """
    outcome = run(SGD, program)
    assert (outcome.variables["kind"], outcome.rules, outcome.report.updates) == ("GradAttribute", [], 5)
