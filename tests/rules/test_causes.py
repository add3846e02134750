"""The table of causes, and the counter of streaks."""

import pytest

from gradwatch.ledger.ledger import Ledger
from gradwatch.ledger.view import LedgerView
from gradwatch.model.subjects import NOWHERE
from gradwatch.rules.engine import causes
from gradwatch.rules.engine.rule import Draft
from gradwatch.rules.engine.streaks import Streak, Streaks
from gradwatch.run.catalog import RULES


def left(*findings):
    """Give the rules that are still reported, of findings on one line with these rules and severities."""
    ledger = LedgerView(Ledger(lambda *args, **options: None))
    drafts = [(RULES[name](ledger, None), Draft(NOWHERE, "", "", 1, [], severity=level)) for name, level in findings]
    return [rule.name for rule, draft in drafts if causes.unexplained(rule, draft, drafts)]


def test_the_table_names_only_rules_that_exist():
    for link in causes.LINKS:
        assert link.cause in (*RULES, causes.ANY_FAULT, causes.NO_GRADIENT, causes.LR_JUMP)
        assert RULES.keys() >= set(link.symptoms)


@pytest.mark.parametrize(
    ("cause", "symptom"),
    [("nonfinite-loss", "diverging-loss"), ("nonfinite-loss", "dead-grad"), ("stale-grad", "diverging-loss")],
)
def test_a_warning_hides_its_symptom_and_a_note_does_not(cause, symptom):
    assert left((cause, "warning"), (symptom, "note")) == [cause]
    assert left((cause, "note"), (symptom, "note")) == [cause, symptom]


def test_no_two_rules_hide_each_other():
    assert all(left((first, "warning"), (second, "warning")) for first in RULES for second in RULES)


def test_a_fine_step_ends_a_streak_and_a_moment_counts_once():
    streak = Streak()
    streak.mark_seen(1)
    streak.mark_ok(2)
    assert [streak.mark_seen(step, moment=step) for step in (3, 3, 4)] == [True, False, True]
    assert (streak.count, streak.first_step, streak.last_ok_step, streak.share) == (2, 3, 2, 0.75)


def test_the_oldest_subject_is_forgotten():
    streaks = Streaks(most=2)
    for subject in "abc":
        streaks[subject].mark_seen(1)
    assert list(streaks) == ["b", "c"]
