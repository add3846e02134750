"""The path that accelerators take. Most of it runs on the CPU, with the `deferred` fixture."""

import collections

import pytest
import torch
from programs import MODEL, SGD

import gradwatch
from gradwatch.observe import devices, values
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
def test_steps_between_looks_never_synchronise(run):
    loop = """
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        try:
            for step in range(330):
                torch.cuda.set_sync_debug_mode("error" if 70 < step < 125 else "default")
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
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
    monkeypatch.setattr(devices.Reading, "value", lambda self: self._copy.item())
    finding = run(SGD, LATE_NAN).only("nonfinite-grad")
    assert len(asked) > 100 and finding.first_step == 100 and "sqrt" in finding.location.source


def test_a_strict_watch_waits_and_raises_before_the_update(deferred):
    variables = {}
    with pytest.raises(gradwatch.GradientError), gradwatch.watch(strict=True, quiet=True):
        exec(SGD + LATE_NAN, variables)
    assert variables["step"] == 100 and variables["model"][0].weight.isfinite().all()


def test_no_value_is_read_between_looks(run, deferred, monkeypatch):
    reads, item = [], torch.Tensor.item
    monkeypatch.setattr(devices.Reading, "value", lambda self: item(self._copy))
    monkeypatch.setattr(torch.Tensor, "item", lambda self: reads.append(1) or item(self))
    monkeypatch.setattr(values, "digest", lambda tensor: reads.append(1))
    with gradwatch.watch(quiet=True):
        exec(SGD, variables := {})
        counts = []
        for _ in range(120):
            variables["optimizer"].zero_grad()
            variables["loss"]().backward()
            variables["optimizer"].step()
            counts.append(len(reads))
    assert 0 < counts[70] == counts[119]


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
    report = run(SGD, program).report
    assert (report.findings, report.backwards) == ([], 1) and any("device graph" in one for one in report.unchecked)
