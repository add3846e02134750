"""The ledger and the rules, from lists of events. Nothing here needs torch."""

import subprocess
import sys

import pytest

from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model.requests import Measurement
from gradwatch.model.subjects import Leaf, Optimizer, Site
from gradwatch.rules.engine.runner import Runner
from gradwatch.run.catalog import RULES

SITES = {letter: Site("train.py", line) for line, letter in enumerate("bcsr", 1)}


def reraise(error, what):
    raise error


def play(script, count=3, reached=None):
    """`b` is a backward pass, `c` a clear, `s` a step and `r` a read. Only the first `reached` leaves take part."""
    leaves, optimizer, requests = tuple(Leaf(f"w{i}", order=i) for i in range(count)), Optimizer("opt"), []
    used, runner, has_grad = leaves[:reached], Runner(RULES.values(), requests.append, reraise), False
    runner.dispatch(ev.LeavesFound(leaves))
    runner.dispatch(ev.OptimizerChanged(optimizer, leaves))
    for letter in script.replace(" ", ""):
        site, number, holding = SITES[letter], runner.ledger.backwards + 1, used if has_grad else ()
        events = {
            "b": [ev.BackwardBegan(number, site, 1.0), ev.GradAdded(used, number)],
            "c": [ev.GradCleared(holding, site, True, True)],
            "s": [ev.Step(optimizer, site, holding, leaves[len(holding) :])],
            "r": [ev.GradRead(holding, site)],
        }
        for event in events[letter]:
            runner.dispatch(event)
        has_grad = letter == "b" or (has_grad and letter != "c")
    runner.requests = requests
    return runner


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cbs" * 9, []),
        ("bbbsc" * 9, []),
        ("cbs cbs bs cbs", [("stale-grad", 3, 1)]),
        ("cbs cbss cbs", [("reused-grad", 2, 1)]),
        ("bcs" * 5, [("discarded-grad", 1, 5)]),
        ("cbs cb cbs cbs cbs", []),
        ("cbs" + "cbr" * 9 + "cbs", []),
        ("cb" * 5, [("missing-step", 1, 5)]),
    ],
)
def test_verdicts(script, expected):
    results = play(script).review(is_final=True)
    assert [(result.rule.name, result.draft.first_step, result.draft.count) for result in results] == expected


def test_leaves_with_one_history_are_booked_once():
    ledger = play("bbsc" * 5, count=1000).ledger
    [cohort] = ledger.cohorts
    assert (len(cohort.leaves), cohort.counts.backwards, cohort.counts.updates, cohort.counts.clears) == (
        1000,
        10,
        5,
        5,
    )
    assert (ledger.backwards, ledger.updates.count, ledger.cohorts.tensor_count) == (10, 5, 1000)


def test_a_cohort_splits_when_its_members_differ_and_a_probe_is_asked_for():
    runner = play("cbs" * 4, reached=2)
    assert sorted((len(cohort.leaves), cohort.counts.updates) for cohort in runner.ledger.cohorts) == [(1, 0), (2, 4)]
    [request] = runner.requests
    assert (request.owner, request.measurement, [leaf.name for leaf in request.leaves]) == (
        "missing-grad",
        Measurement.FORWARD_TRACE,
        ["w2"],
    )
    assert request.expires_at < 100


def test_events_are_frozen_and_the_view_books_nothing():
    with pytest.raises(AttributeError):
        ev.LeavesFound(()).leaves = ()
    with pytest.raises(AttributeError):
        LedgerView(play("").ledger).backwards = 1


def test_none_of_this_imports_torch():
    program = (
        f"import runpy, sys; runpy.run_path({__file__!r})['play']('cbsbs').review(True); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
