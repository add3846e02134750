"""The path that accelerators take. Most of it runs on the CPU, with the `deferred` fixture."""

import collections

import pytest
import torch
from programs import MODEL, SGD

import gradwatch
from gradwatch.observe import devices
from gradwatch.rules import RULES

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = MODEL + "model, x, y = model.cuda(), x.cuda(), y.cuda()\n"


@needs_gpu
@pytest.mark.parametrize("name", ["stale-grad", "missing-grad", "nonfinite-grad", "dead-grad", "leaked-grad"])
def test_rules_hold_when_backward_runs_on_autograds_threads(run, name):
    for example, expected in ((RULES[name].wrong, [name]), (RULES[name].right, [])):
        moved = example.replace("torch.randn(16, 1)\n", "torch.randn(16, 1)\n" + ON_GPU.splitlines()[-1] + "\n", 1)
        assert run(moved).rules == expected


@needs_gpu
def test_ordinary_steps_never_synchronise(run):
    loop = """
        from gradwatch.observe.hooks.dispatch import DISPATCHER
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        try:
            for step in range(330):
                optimizer.zero_grad()
                loss().backward()
                is_ordinary = step > 70 and not DISPATCHER.observers[0].schedule.sampled
                torch.cuda.set_sync_debug_mode("error" if is_ordinary else "default")
                optimizer.step()
                torch.cuda.set_sync_debug_mode("default")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    """
    report = run(ON_GPU, loop).report
    assert (report.findings, report.updates) == ([], 330)


@needs_gpu
def test_nothing_runs_during_graph_capture(run):
    loop = """
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss().backward()
            optimizer.step()
        for _ in range(5):
            graph.replay()
    """
    report = run(ON_GPU, loop).report
    assert (report.findings, report.backwards) == ([], 3)


LATE_NAN = """
for step in range(1, 121):
    optimizer.zero_grad()
    (model(x).square() * (step != 100)).sqrt().sum().backward()
    optimizer.step()
"""


def test_a_late_answer_still_gives_the_right_step(run, deferred, monkeypatch):
    asked = collections.Counter()
    monkeypatch.setattr(devices.Reading, "is_ready", lambda self: asked.update([self]) or asked[self] > 4)
    monkeypatch.setattr(devices.Reading, "value", lambda self: self._copy.tolist())
    finding = run(SGD, LATE_NAN).only("nonfinite-grad")
    assert len(asked) > 100 and finding.first_step == 100 and "sqrt" in finding.location.source


def test_a_strict_watch_waits_and_raises_before_the_update(deferred):
    variables = {}
    with pytest.raises(gradwatch.GradientError), gradwatch.watch(strict=True, quiet=True):
        exec(SGD + LATE_NAN, variables)
    assert variables["step"] == 100 and variables["model"][0].weight.isfinite().all()


TWO_NETWORKS = """
critic = nn.Linear(1, 1)
for_critic = torch.optim.SGD(critic.parameters(), lr=0.01)
"""
ITERATIONS = {
    "plain": "optimizer.zero_grad(); loss().backward(); optimizer.step()",
    "clipped": "optimizer.zero_grad(); loss().backward(); nn.utils.clip_grad_norm_(ws, 1.0); optimizer.step()",
    "gan": """
critic.zero_grad(); critic(y).square().mean().backward(); critic(model(x).detach()).mean().backward(); for_critic.step()
model.zero_grad(); critic(model(x)).square().mean().backward(); optimizer.step()""",
    "foreach": "loss().backward(); optimizer.step(); torch._foreach_zero_([w.grad for w in ws])",
    "fill": "loss().backward(); optimizer.step()\nfor w in ws: w.grad.fill_(0)",
    "logged norms": """
optimizer.zero_grad()
for _ in range(3): loss().backward(); norms = [w.grad.norm() for w in ws]
optimizer.step()""",
}


@pytest.mark.parametrize("kind", ITERATIONS)
def test_an_ordinary_step_reads_no_value(run, deferred, monkeypatch, kind):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(devices.Reading, "value", lambda self: tolist(self._copy))
    for name in ("item", "tolist", "__bool__", "cpu"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=original: reads.append(1) or read(self))
    with gradwatch.watch(quiet=True) as watch:
        exec(SGD + TWO_NETWORKS + "ws = list(model.parameters())", variables := {})
        iteration, waits = compile(ITERATIONS[kind], "train.py", "exec"), 0
        for step in range(200):
            reads.clear()
            exec(iteration, variables)
            waits += step >= 100 and bool(reads)
    assert 0 < waits <= 10 and not [one for one in watch.report.findings if one.severity != "note"]
    assert {row.clears for row in watch.report.tensors if row.backwards} <= {199, 200}


@pytest.mark.parametrize(("clear", "rules"), [("for one in aliases: one.zero_()", []), ("pass", ["stale-grad"])])
def test_a_late_clear_that_raises_no_version_is_told_from_a_stale_gradient(run, deferred, clear, rules):
    program = f"""
        for step in range(110):
            loss().backward()
            optimizer.step()
            aliases = aliases if step else [p.grad.data for p in model.parameters()]
            if step < 100:
                optimizer.zero_grad(set_to_none=False)
            else:
                {clear}
    """
    assert run(SGD, program).rules == rules


def test_the_loss_is_copied_since_its_memory_may_be_reused():
    loss = torch.ones(())
    reading = devices.Reading(loss)
    loss.zero_()
    assert reading.value() == 1


def test_updates_through_data_are_counted_without_reading_values(run, deferred):
    loop = """
        for _ in range(150):
            loss().backward()
            for p in model.parameters(): p.data -= 1e-3 * p.grad; p.grad = None
    """
    report = run(MODEL, loop).report
    assert (report.findings, report.updates) == ([], 150)


def test_a_captured_backward_with_an_eager_step_is_unchecked_and_not_reused(run, monkeypatch):
    program = """
        from gradwatch.observe import devices
        scaler = torch.amp.GradScaler("cpu")
        for is_captured in (False, True):
            optimizer.zero_grad()
            devices.is_capturing = lambda: is_captured
            scaler.scale(loss()).backward()
            devices.is_capturing = lambda: False
            for _ in range(4 if is_captured else 1):
                scaler.step(optimizer)
                scaler.update()
    """
    monkeypatch.setattr(devices, "is_capturing", devices.is_capturing)
    monkeypatch.setattr(devices, "CAPTURING", [torch.cuda])
    report = run(SGD, program).report
    assert (report.findings, report.backwards) == ([], 1) and any("device graph" in one for one in report.unchecked)
