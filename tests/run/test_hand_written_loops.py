"""Long loops without an optimizer."""

import threading

import pytest

import gradwatch

LOOP = """
import gradwatch, torch
torch.manual_seed(0)
x, y = torch.randn(8, 3), torch.randn(8)
w, b = torch.zeros(3, requires_grad=True), torch.zeros((), requires_grad=True)
for step in range(1, {steps} + 1):
    once, late = step == 200, step >= 200
    {before}
    loss = ({forward} + b - y).square().mean()
    loss.backward()
    if {updates}:
        for leaf in (leaf for leaf in (w, b) if leaf.grad is not None):
            {update}
    for leaf in {cleared}:
        {clear}
live = gradwatch.last_report()
"""
USUAL = {"steps": 300, "before": "", "forward": "x @ w", "updates": "True", "cleared": "w, b"}
IN_PLACE, BY_DATA = "with torch.no_grad(): leaf -= 1e-4 * leaf.grad", "leaf.data -= 1e-4 * leaf.grad"
STYLES = {
    "none": {"update": IN_PLACE, "clear": "leaf.grad = None"},
    "zero": {"update": IN_PLACE, "clear": "leaf.grad.zero_()"},
    "data zero": {"update": IN_PLACE, "clear": "leaf.grad.data.zero_()"},
    "all data": {"update": BY_DATA, "clear": "leaf.grad.data.zero_()"},
    "data none": {"update": BY_DATA, "clear": "leaf.grad = None"},
}
each_style = pytest.mark.parametrize("style", STYLES)


def loop(style, **change):
    return LOOP.format(**USUAL | STYLES[style] | change)


@each_style
def test_every_step_is_counted(run, style):
    outcome = run(loop(style, steps=500))
    assert (outcome.variables["live"].backwards, outcome.variables["live"].updates) == (500, 500)
    assert (outcome.report.findings, outcome.report.backwards) == ([], 500)
    assert (outcome.report.updates, outcome.report.last_loss) == (500, outcome.variables["loss"].item())


@each_style
def test_one_skipped_clear(run, style):
    finding = run(loop(style, cleared="() if once else (w, b)")).only("stale-grad")
    assert (finding.count, finding.first_step) == (1, 201)


@pytest.mark.parametrize("style", ["none", "zero", "data zero"])
def test_updates_that_stop(run, style):
    finding = run(loop(style, updates="not late")).only("discarded-grad")
    assert (finding.count, finding.first_step) == (101, 200)


@each_style
@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("stale-grad", {"cleared": "[b] if late else (w, b)"}),
        ("nonfinite-grad", {"before": "if once: x[0, 0] = torch.nan"}),
    ],
)
def test_a_late_fault_in_one_leaf_is_reported_while_the_run_goes_on(run, style, rule, change):
    assert [finding.rule for finding in run(loop(style, **change)).variables["live"].findings] == [rule]


@pytest.mark.parametrize("style", ["zero", "data zero", "all data"])
@pytest.mark.parametrize("start", [200, 216, 232, 248])
def test_a_leaf_that_is_cut_off_is_reported_within_100_steps(run, style, start):
    outcome = run(loop(style, steps=start + 100, forward=f"x @ (w.detach() if step >= {start} else w)"))
    finding = outcome.only("missing-grad")
    assert "w.detach()" in finding.location.source and finding.tensors == ("w",)
    assert [finding.rule for finding in outcome.variables["live"].findings] == ["missing-grad"]


@each_style
@pytest.mark.parametrize(
    "change",
    [
        {"forward": "x @ w * (torch.nan if once else 1)", "updates": "not once"},
        {"forward": "x @ w * (1e9 if once else 1)", "updates": "w.grad.norm() + b.grad.norm() < 1e6"},
        {"before": "if once: torch.autograd.grad((x @ w + b).sum(), w)"},
        {"before": "if once: w.requires_grad_(False)"},
        {"forward": "(0 if late else x @ w)"},
        {"forward": "x @ (w.detach() if 100 < step < 150 else w)"},
    ],
    ids=["nan", "spike", "grad", "frozen", "retired", "paused"],
)
def test_correct_departures_are_silent(run, style, change):
    report = run(loop(style, **change)).report
    assert (report.findings, report.backwards) == ([], 300)


def test_a_second_watch_sees_a_loop_from_where_it_begins(run):
    before = "if once: inner = gradwatch.watch(quiet=True).__enter__()"
    outcome = run(loop("zero", before=before), "inner.__exit__(None, None, None)")
    assert (outcome.report.backwards, outcome.variables["inner"].report.backwards) == (300, 101)


def test_reports_from_another_thread_lose_no_step(run):
    is_over = threading.Event()

    def monitor():
        while not is_over.wait(0.002):
            gradwatch.last_report()

    thread = threading.Thread(target=monitor)
    thread.start()
    try:
        report = run(loop("zero", steps=1000)).report
    finally:
        is_over.set()
        thread.join()
    assert (report.findings, report.backwards) == ([], 1000)
