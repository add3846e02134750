import gc
import io
import sys
import textwrap

import pytest
import torch
from programs import MODEL, SGD

import gradwatch
from gradwatch.observe import settled
from gradwatch.observe.audit import Audit
from gradwatch.observe.gradients import Gradients
from gradwatch.observe.observer import Observer
from gradwatch.observe.passes import Passes
from gradwatch.observe.settled import Loop
from gradwatch.rules import RULES
from gradwatch.rules.engine.rule import PATIENCE

LATE = """
import gradwatch
is_settled = None
for step in range(1, 5101):
    late = step >= 5000
    if step == 4999:
        is_settled = "grad" not in vars(torch.Tensor)
    {before}
    {clear}
    {forward}.square().mean().backward()
    {update}
live = gradwatch.last_report()
"""
USUAL = {"before": "", "clear": "optimizer.zero_grad()", "forward": "(model(x) - y)", "update": "optimizer.step()"}


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        (None, {}),
        (
            None,
            {
                "forward": "(model(x) * (torch.nan if step == 5000 else 1))",
                "update": "if step != 5000: optimizer.step()",
            },
        ),
        (None, {"before": "if step == 5000: model[0].requires_grad_(False)"}),
        ("stale-grad", {"clear": "if not late: optimizer.zero_grad()"}),
        ("stale-grad", {"clear": "if step != 5000: optimizer.zero_grad()"}),
        ("stale-grad", {"clear": "if step != 5000: optimizer.zero_grad(set_to_none=False)"}),
        ("stale-grad", {"clear": "(model[2] if late else model).zero_grad()"}),
        ("discarded-grad", {"update": "if step != 5000: optimizer.step()"}),
        ("reused-grad", {"update": "for _ in range(1 + (step == 5000)): optimizer.step()"}),
        ("orphaned-param", {"before": "if step == 5000: model[0] = nn.Linear(4, 8)"}),
        ("missing-grad", {"forward": "model[2](model[:2](x).detach() if late else model[:2](x))"}),
        ("nonfinite-grad", {"before": "if step == 5000: x[0, 0] = torch.nan"}),
    ],
)
def test_a_late_fault_is_reported_within_100_steps(run, rule, change):
    outcome = run(SGD, LATE.format(**USUAL | change))
    assert outcome.variables["is_settled"]
    assert [finding.rule for finding in outcome.variables["live"].findings] == outcome.rules == [rule] * bool(rule)
    assert all(5000 <= finding.first_step <= 5100 for finding in outcome.report.findings)
    assert outcome.report.backwards == 5100


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_of_zeros_at_an_audit_is_no_clear(run, set_to_none):
    """Of 64 zeros that are 65 steps apart, one meets each audit."""
    program = f"""
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        for step in range(1, 65 * 68):
            optimizer.zero_grad({set_to_none})
            (loss() * (step % 65 > 0)).backward()
            optimizer.step()
    """
    assert not run(MODEL, program).report.findings


@pytest.mark.parametrize(("restart", "rules"), [("optimizer.load_state_dict(state)", []), ("pass", ["lost-update"])])
def test_runs_that_restart_their_optimizer_too_lose_nothing(run, restart, rules):
    program = f"""
        import copy
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        for fold in range(6):
            model.load_state_dict(weights)
            {restart}
            for _ in range(10):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
    """
    assert run(SGD, program).rules == rules


def test_adversarial_training_is_silent_wherever_it_wakes(run, monkeypatch):
    monkeypatch.setattr(settled, "_FIRST_NAP", 100)
    monkeypatch.setattr(settled, "_LONGEST_NAP", 100)
    program = """
        for step in range(500):
            delta = torch.zeros_like(x, requires_grad=True)
            for _ in range(5):
                (model(x + delta) - y).square().mean().backward()
                delta.data += 0.01 * delta.grad.sign()
                delta.grad.zero_()
            optimizer.zero_grad()
            (model(x + delta.detach()) - y).square().mean().backward()
            optimizer.step()
    """
    assert not run(SGD, program).report.findings


def test_long_uneven_loops_settle_and_stay_silent(run):
    program = """
        critic = nn.Linear(1, 1)
        other = torch.optim.Adam(critic.parameters(), lr=1e-4)
        settled = 0
        for epoch in range(60):
            for batch in range(1, 24):
                for _ in range(1 + (batch % 3 == 0)):
                    other.zero_grad()
                    critic(model(x).detach()).square().mean().backward()
                    other.step()
                (critic(model(x)) - y).square().mean().backward()
                if batch % 4 == 0 or batch == 23:
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                settled += "grad" not in vars(torch.Tensor)
            if epoch % 7 == 6:
                probe = x.clone().requires_grad_()
                model(probe).sum().backward()
                saliency = probe.grad.abs()
                optimizer.zero_grad()
    """
    outcome = run(SGD, program)
    assert not outcome.report.findings and outcome.variables["settled"] > 0.7 * 60 * 23
    assert (outcome.report.backwards, outcome.report.updates) == (60 * (23 + 30) + 8, 60 * (6 + 30))


def test_a_never_finding_is_provisional_and_can_be_withdrawn(run):
    program = f"""
        import gradwatch
        seen = []
        for step in range({PATIENCE + 40}):
            optimizer.zero_grad()
            hidden = model[:2](x)
            model[2](hidden if step > {PATIENCE + 30} else hidden.detach()).square().mean().backward()
            optimizer.step()
            if step in ({PATIENCE - 10}, {PATIENCE + 10}):
                seen.append([(f.rule, f.provisional) for f in gradwatch.last_report().findings])
    """
    outcome = run(SGD, program)
    assert outcome.variables["seen"] == [[], [("missing-grad", True)]] and not outcome.report.findings


STEPS = {
    "settled": "optimizer.zero_grad(); loss().backward(); optimizer.step()",
    "same finding": "loss().backward(); optimizer.step()",
    "new optimizer": "o = torch.optim.SGD(model.parameters(), lr=1e-3); o.zero_grad(); loss().backward(); o.step()",
    "new leaf": "global y; y = y.detach().requires_grad_(); y.square().sum().backward(); y = y - 1e-4 * y.grad",
}


@pytest.mark.parametrize("kind", STEPS)
def test_memory_is_flat(kind, tmp_path):
    """Counted in Python's own blocks, where one object kept for each step would show as 1,000."""
    variables = {}
    path = tmp_path / "train.py"
    path.write_text(f"{SGD.replace('0.01', '1e-9')}def steps(count):\n  for _ in range(count):\n    {STEPS[kind]}")
    exec(compile(path.read_text(), str(path), "exec"), variables)
    blocks = []
    with gradwatch.watch(quiet=True) as watch:
        for count in (700, 1000):
            variables["steps"](count)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500
    watch.report.save(tmp_path / "report.json")
    assert (tmp_path / "report.json").stat().st_size < 100_000


EVERYTHING = """
scaler = torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model[2] = model[2]
optimizer.step(lambda: loss().backward())
for step in range(130):
    optimizer.zero_grad()
    scaler.scale(loss()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()
torch.autograd.grad(loss(), model[0].weight)
try:
    x.detach().sum().backward()
except RuntimeError:
    result = [p.tolist() for p in model.parameters()]
"""
HOOKS = [
    *((Observer, name) for name in ("before_backward", "nested_backward", "after_backward", "backward_failed")),
    *((Observer, name) for name in ("before_step", "after_step", "before_closure", "after_closure", "fetched")),
    *((Observer, name) for name in ("optimizer_made", "registering", "catch_up")),
    *((Gradients, name) for name in ("assigned", "clipping", "unscaled", "scaled")),
    (Passes, "differentiated"),
    (Loop, "follows"),
    (Audit, "census"),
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
    assert ["injected" in sentence for sentence in outcome.report.unchecked] == [True] and not outcome.rules
    assert capsys.readouterr().err.count("training goes on") == 1
    assert "grad" not in vars(torch.Tensor)


def test_our_own_failure_raises_under_test(run, monkeypatch):
    monkeypatch.setattr(Observer, "before_step", fail)
    assert run(RULES["stale-grad"].right, raises=ZeroDivisionError).error


def test_a_broken_rule_costs_only_itself(run, monkeypatch):
    monkeypatch.setattr(RULES["orphaned-param"], "verdicts", fail)
    monkeypatch.delenv("GRADWATCH_TESTING")
    outcome = run(RULES["stale-grad"].wrong)
    assert outcome.rules == ["stale-grad"] and "`orphaned-param`" in outcome.report.unchecked[0]


def test_a_deleted_source_and_a_closed_stderr(run, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    program = "import os\nfor step in range(4):\n  loss().backward()\n  optimizer.step()\n  step or os.remove(__file__)"
    assert run(SGD, program, quiet=False).only("stale-grad").location.source == "loss().backward()"


@pytest.mark.parametrize(
    "turn",
    [
        # Gradients that are assigned, beside others that are cleared.
        "other.grad = None; other.sum().backward(); other.grad.sum()\n"
        "for p, g in zip(model.parameters(), torch.autograd.grad(loss(), model.parameters())): p.grad = g",
        # A leaf for each step, which outlives it.
        "kept.append(torch.ones((), requires_grad=True)); optimizer.zero_grad(); (loss() * kept[-1]).backward()",
    ],
)
def test_waking_up_invents_no_fault(run, turn):
    loop = textwrap.indent(turn + "\nif step % 151: optimizer.step()\nelse: optimizer.step()", "  ")
    report = run(
        SGD, "other, kept = torch.ones(2, requires_grad=True), []", "for step in range(1, 500):\n" + loop
    ).report
    assert (report.findings, report.updates) == ([], 499)


@pytest.mark.parametrize("optimizer", ["SGD(model.parameters(), lr=1e-3)", "LBFGS(model.parameters(), 1e-4, 3)"])
@pytest.mark.parametrize("late", ["pass", "loss().backward()"])
def test_a_loop_with_a_closure_settles_and_counts_its_updates(run, optimizer, late):
    """The extra pass wakes it in the middle of a step."""
    loop = f"""
        optimizer = torch.optim.{optimizer}
        def closure():
            optimizer.zero_grad()
            if step == 250: {late}
            (value := loss()).backward()
            return value
        settled = 0
        for step in range(300):
            optimizer.step(closure)
            settled += "grad" not in vars(torch.Tensor)
    """
    outcome = run(MODEL, loop)
    assert (outcome.report.findings, outcome.report.updates) == ([], 300) and outcome.variables["settled"] > 120


@pytest.mark.parametrize("mode", ["TorchDispatchMode", "TorchFunctionMode"])
@pytest.mark.parametrize("update", ["optimizer.step()", "with torch.no_grad(): w.sub_(1e-4 * w.grad)"])
def test_a_mode_sees_nothing_of_a_settled_watch(run, mode, update):
    program = f"""
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
class Log({mode}):
    def __{"torch_dispatch" if "Dispatch" in mode else "torch_function"}__(self, function, types, args=(), kwargs=None):
        seen.append(function.__name__)
        return function(*args, **(kwargs or dict()))
w, seen, log = torch.ones(3, requires_grad=True), [], Log()
optimizer = torch.optim.SGD([w], lr=1e-4) if "optimizer" in {update!r} else None
for step in range(400):
    if step == 300: log.__enter__()
    (w - 3).square().sum().backward()
    {update}
    w.grad.zero_()
log.__exit__(None, None, None)
"""
    expected = {}
    exec(program, expected)
    outcome = run(program)
    assert outcome.variables["seen"] == expected["seen"] and not outcome.rules
