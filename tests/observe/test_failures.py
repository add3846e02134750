"""What happens when gradwatch itself fails."""

import sys

import pytest
import torch
from programs import MODEL, SGD

from gradwatch.observe.hooks import attributes
from gradwatch.observe.observer import Observer
from gradwatch.observe.probes import underflow
from gradwatch.observe.probes.catalog import PROBES
from gradwatch.observe.probes.probe import Trigger
from gradwatch.observe.tracing import forward, lines, recorder
from gradwatch.observe.tracking import nonfinite
from gradwatch.observe.tracking.accesses import Accesses
from gradwatch.observe.tracking.passes import Passes
from gradwatch.observe.tracking.steps import Steps
from gradwatch.run.catalog import RULES

EVERYTHING = """
scaler = torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model[2] = model[2]
optimizer.step(lambda: loss().backward())
for step in range(5):
    optimizer.zero_grad()
    scaler.scale(loss()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
torch.autograd.grad(loss(), model[0].weight)
model[0].weight.grad = model[0].weight.grad * 2
try:
    x.detach().sum().backward()
except RuntimeError:
    result = [p.tolist() for p in model.parameters()]
"""
HOOKS = [
    *((Observer, name) for name in ("before_backward", "nested_backward", "backward_failed")),
    *((Observer, name) for name in ("before_step", "after_closure", "optimizer_set_up")),
    *((Observer, name) for name in ("registering", "catch_up")),
    *((Accesses, name) for name in ("fetched", "after_set", "cleared", "clipping", "unscaling", "scaled")),
    (Passes, "differentiated"),
    (Passes, "end"),
    (Steps, "pause"),
    (Steps, "leave"),
]


def fail(*args, **kwargs):
    raise ZeroDivisionError("injected")


@pytest.mark.parametrize(("owner", "name"), HOOKS, ids=[name for _, name in HOOKS])
def test_our_own_failure_is_reported_once_and_training_goes_on(run, monkeypatch, capsys, owner, name):
    expected = {}
    exec(MODEL + "import torch.utils.checkpoint" + EVERYTHING, expected)
    monkeypatch.setattr(owner, name, fail)
    monkeypatch.delenv("GRADWATCH_TESTING")
    outcome = run(MODEL, EVERYTHING, quiet=False)
    assert outcome.variables["result"] == expected["result"]
    assert ["ZeroDivisionError" in sentence for sentence in outcome.report.unchecked] == [True] and not outcome.rules
    said = capsys.readouterr().err
    assert said.count("training goes on") == said.count("injected") == 1
    assert "injected" not in "".join(outcome.report.unchecked)
    assert "grad" not in vars(torch.Tensor)


CALLED_BACK = """
half = nn.Linear(1, 1).half()
model.spare = nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([*model.parameters(), *half.parameters()], lr=0.01)
for step in range(8):
    model.eval(), model.train()
    optimizer.zero_grad()
    half(model(x).abs().sqrt().half()).float().mean().backward()
    norm = model[0].weight.grad.norm()
    optimizer.step()
result = [p.tolist() for p in model.parameters()]
"""
WAYS_IN = [
    (attributes, "classify"),
    (lines, "classify"),
    (lines.Tracer, "flush"),
    (lines.Tracer, "_special_call"),
    (forward, "_name_of"),
    (forward.RecordingMode, "record_call"),
    (recorder.Recorder, "add_operation"),
    (underflow._Check, "_measure"),
    (nonfinite.BackwardCheck, "_collect"),
    *(
        (kind, name)
        for kind in PROBES
        for name in ("before_backward", "after_step")
        if name in vars(kind) and Trigger.SAMPLED_STEP in kind.active_on
    ),
]


@pytest.mark.parametrize(("owner", "name"), WAYS_IN, ids=[f"{one.__name__}.{name}" for one, name in WAYS_IN])
def test_a_failure_in_code_that_python_or_pytorch_calls_back_does_not_reach_the_program(run, monkeypatch, owner, name):
    expected = {}
    exec(MODEL + CALLED_BACK, expected)
    monkeypatch.delenv("GRADWATCH_TESTING")
    monkeypatch.setattr(lines, "KNOWN", {})
    monkeypatch.setattr(owner, name, fail)
    outcome = run(MODEL, CALLED_BACK)
    assert outcome.variables["result"] == expected["result"]
    assert sum("ZeroDivisionError" in sentence for sentence in outcome.report.unchecked) == 1
    assert "injected" not in "".join(outcome.report.unchecked)
    assert sys.gettrace() is None and not torch._C._len_torch_function_stack()


def test_our_own_failure_raises_under_test(run, monkeypatch):
    monkeypatch.setattr(Observer, "before_step", fail)
    assert run(RULES["stale-grad"].right, raises=ZeroDivisionError).error


def test_a_broken_rule_costs_only_itself(run, monkeypatch):
    monkeypatch.setattr(RULES["orphaned-param"], "verdicts", fail)
    monkeypatch.delenv("GRADWATCH_TESTING")
    outcome = run(RULES["stale-grad"].wrong)
    assert outcome.rules == ["stale-grad"] and "`orphaned-param`" in outcome.report.unchecked[0]


def test_giving_up_inside_a_step_leaves_the_programs_own_step_hook_running(run, monkeypatch):
    monkeypatch.setattr(Observer, "before_step", fail)
    monkeypatch.delenv("GRADWATCH_TESTING")
    program = """
        from torch.optim.optimizer import register_optimizer_step_pre_hook
        calls = []
        with register_optimizer_step_pre_hook(lambda *_: calls.append(1)):
            for _ in range(3):
                loss().backward()
                optimizer.step()
    """
    outcome = run(SGD, program)
    assert outcome.variables["calls"] == [1] * 3 and outcome.report.failed
