"""A routine only saves time: the ledger hears the same events with it and without."""

import random
import textwrap
import threading

import programs
import pytest
import torch
from msgspec.structs import astuple

import gradwatch
from gradwatch.model import events as ev
from gradwatch.model.state_events import ScheduleChecked
from gradwatch.model.subjects import Leaf, Optimizer, Site
from gradwatch.observe.hooks.dispatch import DISPATCHER
from gradwatch.observe.schedule.routines import Routines
from gradwatch.observe.tracking import routine
from gradwatch.rules.engine.runner import Runner

LOOP = """
import copy, threading, torch, gradwatch
from torch import nn
from gradwatch.run.watcher import _running
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, {width}), nn.Dropout(0.1), nn.Tanh(), nn.Linear({width}, 1))
spare = nn.Linear(4, 1).requires_grad_(False)
x, y, first = torch.randn(16, 4), torch.randn(16, 1), model[0].weight
optimizer = torch.optim.{optimizer}
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
counts, in_backward, in_step = [], [], []
class Pausing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: (in_backward and in_backward.pop()(), grad)[1])
optimizer.register_step_pre_hook(lambda *_: (in_step and in_step.pop()(), None)[1])
def count():
    report = _running[-1].report
    counts.append((report.backwards, report.updates, [row.clears for row in report.tensors]))
def on_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start(), thread.join()
def fail():
    raise ValueError
for step in range(200):
    clear, passes, steps, batch, options = True, 1, 1, x, {{}}
    try:
{0}
        if clear: optimizer.zero_grad()
{1}
        for _ in range(passes):
            loss = (Pausing.apply(model(batch)) - y).square().mean()
{2}
            loss.backward(**options)
{3}
        for _ in range(steps): optimizer.step()
    except (RuntimeError, ValueError):
        pass
"""
OPTIMIZERS = [
    "SGD(model.parameters(), lr=0.01)",
    "SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, foreach=True)",
    "Adam(model.parameters(), fused=True)",
    "AdamW([{'params': model[3].parameters(), 'lr': 0.01}, {'params': model[0].parameters()}])",
]
CHANGES = [
    "clear = False",
    "passes = 0",
    "passes = 2",
    "steps = 0",
    "steps = 2",
    "batch = x * torch.nan; steps = 0",
    "options = {'retain_graph': True}",
    "options = {'inputs': [first]}",
    "optimizer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False); clear = False",
    "model.zero_grad()",
    "first.grad = None",
    "first.grad = torch.ones_like(first)",
    "first.grad is not None and first.grad.norm()",
    "first.data.mul_(0.9)",
    "first.detach().mul_(0.9)",
    "first.requires_grad_(not first.requires_grad)",
    "first.register_hook(lambda grad: None)",
    "spare.requires_grad_()",
    "nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
    "nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])",
    "optimizer.param_groups[0]['lr'] = 0.0",
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "optimizer.add_param_group({'params': [nn.Parameter(torch.ones(1))]})",
    "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "scheduler.step()",
    "scheduler.step(); optimizer.param_groups[0]['lr'] = 0.01",
    "in_step.append(lambda: optimizer.param_groups[0].update(lr=0.001))",
    "optimizer.step(lambda: None)",
    "model[3] = copy.deepcopy(model[3])",
    "model[0].training = not model[0].training",
    "model.eval(); model(x); model.train()",
    "model.double().float()",
    "loss.backward()",
    "torch.autograd.grad(model(x).sum(), model[3].weight)",
    "count()",
    "on_a_thread(count)",
    "in_backward.append(count)",
    "in_backward.append(fail)",
    "in_backward.append(lambda: model[3].weight.grad)",
    "in_backward.append(lambda: on_a_thread(count))",
    "in_step.append(count)",
    "in_step.append(fail)",
    "in_step.append(lambda: first.data.mul_(0.9))",
    "in_step.append(lambda: setattr(first, 'grad', None))",
    "gradwatch.watch(quiet=True).__enter__().__exit__(None, None, None)",
]
COMPARED = (ev.BackwardBegan, ev.GradAdded, ev.GradCleared, ev.Step, ev.GradRead, ev.GradWritten, ev.WeightsMoved)
COMPARED += (ev.GradInspected, ev.GradEscaped, ev.GradClipped, ScheduleChecked)


def program(changes, optimizer=OPTIMIZERS[0], width=8):
    """`changes` are (step, place in the loop, statement)."""
    places = (
        "\n".join(f"if step == {step}: {text}" for step, at, text in changes if at == place) for place in range(4)
    )
    indented = (textwrap.indent(text, " " * (12 if place == 2 else 8)) for place, text in enumerate(places))
    return LOOP.format(*indented, optimizer=optimizer, width=width)


def plain(value):
    if isinstance(value, Site):
        return value.line, [caller.line for caller in value.callers]
    if isinstance(value, Leaf | Optimizer):
        return getattr(value, "shape", "optimizer")
    return [plain(one) for one in value] if isinstance(value, tuple) else repr(value)


@pytest.fixture
def compare(tmp_path, monkeypatch, on_host):
    """Gives how many calls the routines have followed."""
    heard, followed, record, replay = [], [], Runner.record, routine.Routine._replay

    def noting(runner, event):
        if all(runner is one.context.news for one in DISPATCHER.observers[:1]):
            fields = astuple(event) if hasattr(event, "__struct_fields__") else event
            heard[-1].append((type(event).__name__, isinstance(event, COMPARED) and plain(fields)))
        record(runner, event)

    monkeypatch.setattr(Runner, "record", noting)
    monkeypatch.setattr(routine.Routine, "_replay", lambda self: (replay(self), followed.append(self.replayed)))

    def outcome_of(text):
        heard.append([])
        (path := tmp_path / "program.py").write_text(text, encoding="utf-8")
        outcome = programs.run(path)
        report, weights = outcome.report, outcome.variables["first"].nan_to_num().tolist()
        findings = [(one.rule, one.severity, one.location, one.first_step, one.count) for one in report.findings]
        return heard[-1], findings, report.history, report.unchecked, outcome.variables["counts"], weights

    def both(text):
        outcomes = []
        for start in (Routines.start, lambda *_: None):
            monkeypatch.setattr(Routines, "start", start)
            outcomes.append(outcome_of(text))
        for quick, usual in zip(*outcomes):
            assert quick == usual
        return sum(followed)

    return both


@pytest.mark.parametrize("width", [8, 2000])
def test_a_plain_loop_is_mostly_followed_by_routines(compare, width):
    assert compare(program([], OPTIMIZERS[2], width)) > 120 * routine.CALLS_PER_STEP


@pytest.mark.parametrize("change", CHANGES)
def test_one_change_at_each_place_in_the_loop(compare, change):
    assert compare(program([(93 + 26 * place, place, change) for place in range(4)])) > 100


@pytest.mark.parametrize("seed", range(16))
def test_seeded_changes(compare, seed):
    rng = random.Random(seed)
    changes = [(rng.randrange(90, 200), rng.randrange(4), rng.choice(CHANGES)) for _ in range(5)]
    followed = compare(program(changes, optimizer := OPTIMIZERS[seed % len(OPTIMIZERS)]))
    assert followed > 100 or "nesterov" in optimizer  # which changes the gradients as it steps


@pytest.mark.parametrize("name", ["site_of", "get_grad", "rate_of", "version_of_tensor"])
def test_a_failure_in_a_routine_only_ends_it(compare, monkeypatch, name):
    monkeypatch.setattr(routine, name, lambda *_: 1 / 0)
    assert compare(program([])) < 100


def test_a_report_from_another_thread_at_any_moment_loses_no_step(on_host):
    weight, is_over = torch.nn.Parameter(torch.ones(4)), threading.Event()
    optimizer = torch.optim.SGD([weight], lr=1e-3)

    def ask():
        while not is_over.wait(0.003):
            assert watch.report.updates <= 3000

    with gradwatch.watch(quiet=True) as watch:
        (thread := threading.Thread(target=ask)).start()
        for _ in range(3000):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
        is_over.set(), thread.join()
    [row] = watch.report.tensors
    assert (row.backwards, row.clears, row.updates, watch.report.findings) == (3000, 2999, 3000, [])
