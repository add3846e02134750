import gc
import io
import sys
import textwrap

import pytest
import torch
from programs import MODEL, SGD

import gradwatch
from gradwatch.observe import reading
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER

pytestmark = pytest.mark.slow

LATE = """
import gradwatch
for step in range(1, 1101):
    late = step >= 1000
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
                "forward": "(model(x) * (torch.nan if step == 1000 else 1))",
                "update": "if step != 1000: optimizer.step()",
            },
        ),
        (None, {"before": "if step == 1000: model[0].requires_grad_(False)"}),
        ("stale-grad", {"clear": "if not late: optimizer.zero_grad()"}),
        ("stale-grad", {"clear": "if step != 1000: optimizer.zero_grad()"}),
        ("stale-grad", {"clear": "if step != 1000: optimizer.zero_grad(set_to_none=False)"}),
        ("stale-grad", {"clear": "(model[2] if late else model).zero_grad()"}),
        ("discarded-grad", {"update": "if not late: optimizer.step()"}),
        (None, {"update": "if step != 1000: optimizer.step()"}),
        ("reused-grad", {"update": "for _ in range(1 + (step == 1000)): optimizer.step()"}),
        ("orphaned-param", {"before": "if step == 1000: model[0] = nn.Linear(4, 8)"}),
        ("missing-grad", {"forward": "model[2](model[:2](x).detach() if late else model[:2](x))"}),
        ("nonfinite-grad", {"before": "if step == 1000: x[0, 0] = torch.nan"}),
    ],
)
def test_a_late_fault_is_dated_exactly(run, rule, change):
    outcome = run(SGD, LATE.format(**USUAL | change))
    assert [finding.rule for finding in outcome.variables["live"].findings] == outcome.rules == [rule] * bool(rule)
    assert all(finding.first_step == 1000 for finding in outcome.report.findings)
    assert outcome.report.backwards == 1100


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_of_zeros_on_a_sampled_step_is_no_clear(run, set_to_none):
    program = f"""
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        for step in range(1, 1500):
            optimizer.zero_grad({set_to_none})
            (loss() * (step % 7 > 0 or step < 60)).backward()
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


def test_adversarial_training_is_silent(run):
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


def test_long_uneven_loops_stay_silent(run):
    program = """
        critic = nn.Linear(1, 1)
        other = torch.optim.Adam(critic.parameters(), lr=1e-4)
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
            if epoch % 7 == 6:
                probe = x.clone().requires_grad_()
                model(probe).sum().backward()
                saliency = probe.grad.abs()
                optimizer.zero_grad()
    """
    outcome = run(SGD, program)
    assert not outcome.report.findings
    assert (outcome.report.backwards, outcome.report.updates) == (60 * (23 + 30) + 8, 60 * (6 + 30))


def test_a_never_finding_is_provisional_and_can_be_withdrawn(run):
    program = f"""
        import gradwatch
        seen = []
        for step in range({PROVISIONAL_AFTER + 40}):
            optimizer.zero_grad()
            hidden = model[:2](x)
            model[2](hidden if step > {PROVISIONAL_AFTER + 30} else hidden.detach()).square().mean().backward()
            optimizer.step()
            if step in ({PROVISIONAL_AFTER - 10}, {PROVISIONAL_AFTER + 10}):
                seen.append([(f.rule, f.provisional) for f in gradwatch.last_report().findings])
    """
    outcome = run(SGD, program)
    assert outcome.variables["seen"] == [[], [("missing-grad", True)]] and not outcome.report.findings


STEPS = {
    "correct": "optimizer.zero_grad(); loss().backward(); optimizer.step()",
    "same finding": "loss().backward(); optimizer.step()",
    "new optimizer": "o = torch.optim.SGD(model.parameters(), lr=1e-3); o.zero_grad(); loss().backward(); o.step()",
    "new leaf": "global y; y = y.detach().requires_grad_(); y.square().sum().backward(); y = y - 1e-4 * y.grad",
}


@pytest.mark.parametrize("kind", STEPS)
def test_memory_is_flat(kind, tmp_path, monkeypatch):
    """Counted in Python's own blocks, where one object kept for each step would show as 1,000."""
    monkeypatch.setattr("gradwatch.ledger.series.MOST_BUCKETS", 16)  # so that the history is full from the start
    variables = {}
    path = tmp_path / "train.py"
    path.write_text(f"{SGD.replace('0.01', '1e-9')}def steps(count):\n  for _ in range(count):\n    {STEPS[kind]}")
    exec(compile(path.read_text(), str(path), "exec"), variables)
    blocks = []
    with gradwatch.watch(quiet=True) as watch:
        for count in (700, 1000):
            variables["steps"](count)
            assert watch.report.backwards  # which folds the latest steps into it
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500
    watch.report.save(tmp_path / "report.json")
    assert (tmp_path / "report.json").stat().st_size < 100_000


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
def test_untidy_gradients_and_leaves_are_no_fault(run, turn):
    loop = textwrap.indent(turn + "\nif step % 151: optimizer.step()\nelse: optimizer.step()", "  ")
    report = run(
        SGD, "other, kept = torch.ones(2, requires_grad=True), []", "for step in range(1, 500):\n" + loop
    ).report
    assert (report.findings, report.updates) == ([], 499)


@pytest.mark.parametrize("optimizer", ["SGD(model.parameters(), lr=1e-3)", "LBFGS(model.parameters(), 1e-4, 3)"])
@pytest.mark.parametrize("late", ["pass", "loss().backward()"])
def test_a_loop_with_a_closure_counts_its_updates(run, optimizer, late):
    loop = f"""
        optimizer = torch.optim.{optimizer}
        def closure():
            optimizer.zero_grad()
            if step == 250: {late}
            (value := loss()).backward()
            return value
        for step in range(300):
            optimizer.step(closure)
    """
    outcome = run(MODEL, loop)
    assert (outcome.report.findings, outcome.report.updates) == ([], 300)


@pytest.mark.parametrize("mode", ["TorchDispatchMode", "TorchFunctionMode"])
@pytest.mark.parametrize("update", ["optimizer.step()", "with torch.no_grad(): w.sub_(1e-4 * w.grad)"])
def test_a_mode_sees_nothing_of_the_watch(run, mode, update):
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


def test_a_master_weights_loop_makes_one_update_a_step(run):
    program = """
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.01)
        for _ in range(40):
            model.zero_grad()
            loss().backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.clone()
            optimizer.step()
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master)
    """
    report = run(MODEL, program).report
    assert (report.findings, report.updates) == ([], 40)


def test_steps_count_the_updates_of_the_tensors_concerned(run):
    program = """
        critic = nn.Linear(1, 1)
        other = torch.optim.SGD(critic.parameters(), lr=1e-3)
        for step in range(1, 81):
            for _ in range(4):
                other.zero_grad()
                critic(y).square().mean().backward()
                other.step()
            if step != 60: optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    """
    assert run(SGD, program).only("stale-grad").first_step == 60


@pytest.mark.parametrize("fault", ["pass", "model.spare = nn.Parameter(torch.ones(1))", "model[0].weight.data.zero_()"])
@pytest.mark.parametrize("rest", ["pass", "optimizer.step()"])
def test_the_costly_looks_are_rare_whatever_stands_reported(run, monkeypatch, fault, rest):
    sampled, samples = [], reading.samples
    monkeypatch.setattr(reading, "samples", lambda tensors: sampled.extend(map(id, tensors)) or samples(tensors))
    program = f"""
        from gradwatch.observe.tracing.lines import tracer
        optimizer, traced = torch.optim.SGD(model.parameters(), lr=1e-3), 0
        for step in range(1000):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            {rest}
            traced += tracer().is_on
    """
    outcome = run(MODEL, fault, program)
    assert 0 < len(sampled) < 0.15 * 1000 * 4 * 5 and 0 < outcome.variables["traced"] < 20


def test_updates_with_no_pass_in_sight_are_unchecked(run):
    loop = "for _ in range(4):\n  optimizer.zero_grad()\n  loss().backward()\n  optimizer.step()"
    report = run(SGD, "torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward", loop).report
    assert (report.findings, report.updates) == ([], 4) and "no backward pass in sight" in report.unchecked[0]


@pytest.mark.parametrize("start", [3, 700])
def test_a_late_clear_through_an_alias_from_before_the_watch_is_a_clear(start):
    w = torch.ones(3, requires_grad=True)
    w.sum().backward()
    alias, optimizer = w.grad.data, torch.optim.SGD([w], lr=1e-5)
    with gradwatch.watch(quiet=True) as watch:
        for step in range(start + 100):
            optimizer.zero_grad(set_to_none=False) if step < start else alias.zero_()
            w.square().sum().backward()
            optimizer.step()
    assert (watch.report.findings, watch.report.updates) == ([], start + 100)
