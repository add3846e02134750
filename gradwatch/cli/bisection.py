"""This module implements `compare --bisect`: it finds the change that makes a run differ from an old commit's.

Each test in the search is a *trial*: a run of the script with other source files, whose own writes are thrown away (see
`trials.py`). It leaves a *record*, a folder with a summary of every update, which is compared with the old commit's.
`compare.py` calls `Bisection.run`, which has four parts:

- Run the old commit again, to make sure that it repeats itself.
- Find the first *version* whose run differs. A version is a commit, or `None` for the working tree.
- Find the fewest hunks of that version that cause the difference. A *mixture* is the version before it with only some
  of the hunks applied.
- Run the working tree without those hunks, to see whether another difference remains.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, get_args

from gradwatch.cli.history import History, Hunk, Patch
from gradwatch.cli.narrowing import Interval, smallest
from gradwatch.cli.revision import Files
from gradwatch.cli.trials import WORKING_TREE, Trials
from gradwatch.model.errors import ReportError, UsageError
from gradwatch.records.compare import compare
from gradwatch.records.comparison import Comparison
from gradwatch.records.result import Change, Difference, Search, Stage
from gradwatch.records.text import where
from gradwatch.report.streams import print_message
from gradwatch.report.wording import plural

_TRIAL = "trial"
_TIME_FACTOR = 5
_EXTRA_TIME_S = 10
"""A trial counts as hung after `_TIME_FACTOR` times the duration of the slower of the first two runs, plus this."""


class Outcome(NamedTuple):
    """A trial gives a record, and its comparison with the old commit's.

    Both are `None` if it could not run, and `result` alone is `None` if the two records cannot be compared.
    """

    record: str | None
    result: Comparison | None

    @property
    def first(self) -> Difference | None:
        """Return the first difference from the old commit's run, or `None` if none was found."""
        return self.result.first if self.result is not None else None

    @property
    def crash(self) -> str:
        """Return the description of the trial's crash, or "" unless it crashed before any tensor differed."""
        if self.ending != "crashed" or not self.first or self.first.names:
            return ""
        return self.first.likeness

    @property
    def ending(self) -> str | None:
        """Return how the trial ended, such as "crashed" or "killed", or `None` if there is no comparison."""
        if self.result is None:
            return None
        _, trial = self.result.runs
        return trial.ending


def _position(difference: Difference) -> tuple[int, int]:
    """Return a key that orders differences by step, and then by their stage within the step."""
    return difference.step, get_args(Stage).index(difference.stage)


def _name(version: str | None) -> str:
    return version[:7] if version else f"the {WORKING_TREE}"


class Bisection:
    """The search starts from the records `old` and `new` of the old commit and the working tree.

    `initial` is their comparison, which has found a difference.
    """

    def __init__(self, trials: Trials, history: History, initial: Comparison, old: str, new: str) -> None:
        self._trials = trials
        self._history = history
        self._initial = initial
        self._old_record = old
        self._label = initial.runs[0].name
        """This is the old commit as the user named it."""
        self._newest = Outcome(new, self._compare(old, new))
        self._first_bad = self._newest
        """This is the outcome of the earliest version that is known to differ."""
        self._steps = trials.steps
        """Trials stop after this many updates. It is lowered to the step at which the difference shows."""
        self._time_limit_s = _TIME_FACTOR * trials.longest_s + _EXTRA_TIME_S
        self._interval = Interval(len(history.versions))
        self._is_repeatable = False
        self._patch: Patch | None = None
        self._mixtures: dict[frozenset[Hunk], Outcome] = {}
        self._changes: tuple[Change, ...] = ()
        self._notes: list[str] = []
        self._remains: bool | None = None
        """This tells whether the working tree still differs without the blamed hunks. `None` means unknown."""
        self._conclusion = ""

    def run(self) -> None:
        """Make the search. If a signal ends it with an exception, `result` still returns what is known by then."""
        if not self._check_repeats():
            return
        self._interval.narrow(self._is_version_bad)
        old, new = (self._history.versions[index] for index in (self._interval.good, self._interval.bad))
        patch = self._patch = Patch(self._history, old, new)
        if not patch.hunks:
            self._conclusion = (
                "no tracked file that a dry run can substitute differs between the runs, so no change is blamed"
            )
            return
        hunks = self._find_hunks(patch)
        if not self._differs_at_same_position(frozenset(hunks)):
            self._conclusion = f"{_name(new)} does not part from `{self._label}` alike twice, so no change is blamed"
            return
        self._changes = tuple(map(patch.describe, hunks))
        self._note_limits(old, new)
        self._run_without(patch, hunks, new)

    def result(self) -> Comparison:
        """Return the initial comparison, with the blamed changes and the search's conclusion added."""
        commits = sum(version is not None for version in self._history.versions[1:])
        hunks = len(self._patch.hunks) if self._patch else 0
        search = Search(commits, hunks, self._trials.count, self._remains, self._conclusion or self._known_so_far())
        return replace(self._initial, changes=self._changes, search=search, notes=(*self._initial.notes, *self._notes))

    # Runs.

    def _compare(self, old: str, new: str | None) -> Comparison | None:
        try:
            return compare(old, new, (self._label, _TRIAL)) if new else None
        except (UsageError, ReportError):  # no step in common
            return None

    def _try(self, what: str, files: Files, steps: int | None) -> Outcome:
        """Make one trial and print how it went. `what` describes it for the line of progress."""
        print_message(f"run {self._trials.count + 1}: {what}")
        record = self._trials.record(files, steps, is_quiet=True, time_limit_s=self._time_limit_s)
        outcome = Outcome(record, self._compare(self._old_record, record))
        if self._trials.dry_run.has_timed_out:
            print_message(f"  it was stopped after {self._time_limit_s:.0f} s, and counts as one that cannot run")
        elif (differs := self._differs(outcome)) is None:
            print_message("  it cannot run, or cannot be judged")
        elif differs and outcome.result is not None:
            print_message(f"  the runs part {where(outcome.result)}")
        else:
            print_message("  the same")
        return outcome

    def _differs(self, outcome: Outcome) -> bool | None:
        """Does a trial differ from the old commit's run? Return `None` if it cannot tell.

        A crash is no answer, unless it is the very difference that is being sought.
        """
        if outcome.result is None or (outcome.crash and outcome.crash != self._newest.crash):
            return None
        if outcome.first is None and outcome.ending == "killed":
            return None
        return outcome.first is not None

    def _steps_to_see(self, outcome: Outcome) -> int | None:
        """Return the fewest updates in which the outcome's difference shows."""
        if outcome.result is None or not outcome.first or outcome.result.unit != "update":
            return self._trials.steps
        steps = outcome.first.step
        if outcome.first.stage in ("evaluation", "saved"):  # these come after their step
            steps += 1
        return min(steps, self._trials.steps or steps)

    def _check_repeats(self) -> bool:
        """Run the old commit again, and return whether it repeats itself.

        The first try has the lowered step limit. That may cut short an update by several optimizers, so if it fails,
        the user's own limit is tried and kept.
        """
        files = self._history.files(self._history.versions[0])
        needed = self._steps_to_see(self._newest)
        for steps in dict.fromkeys((needed, self._trials.steps)):
            again = self._try(f"{self._label} again", files, steps)
            result = again.result
            if result is None or self._differs(again) is not False:
                continue
            if steps == self._trials.steps or result.common >= min(steps or 0, result.runs[0].steps):
                self._steps = steps
                self._is_repeatable = True
                return True
        if again.result is None or not again.first:
            self._conclusion = f"two runs of `{self._label}` cannot be compared, so no change is blamed"
        else:
            self._conclusion = (
                f"`{self._label}` does not repeat itself: two runs of it part {where(again.result)}, "
                "so no change is blamed"
            )
            if self._trials.seed is None:
                self._conclusion += "; if it does not seed itself, add `--seed 0`"
        return False

    # The commit, and its hunks.

    def _is_version_bad(self, index: int) -> bool | None:
        version = self._history.versions[index]
        left = self._interval.bad - self._interval.good
        outcome = self._try(f"{_name(version)}, one of {left} versions left", self._history.files(version), self._steps)
        if differs := self._differs(outcome):
            self._first_bad = outcome
        return differs

    def _mixture(self, hunks: frozenset[Hunk]) -> Outcome:
        """Return the outcome of applying only these hunks. Each mixture is run at most once."""
        if hunks not in self._mixtures:
            assert self._patch is not None
            what = f"{len(hunks)} of {plural(len(self._patch.hunks), 'hunk')}"
            self._mixtures[hunks] = self._try(what, self._patch.applied(hunks), self._steps)
        return self._mixtures[hunks]

    def _differs_at_same_position(self, hunks: frozenset[Hunk]) -> bool:
        """Do these hunks make the runs differ at the same step and stage as the whole version does?"""
        outcome = self._mixture(hunks)
        wanted = self._first_bad.first
        if not (self._differs(outcome) and outcome.first and wanted):
            return False
        return _position(outcome.first) == _position(wanted) and outcome.crash == self._first_bad.crash

    def _gives_same_values(self, hunks: frozenset[Hunk]) -> bool:
        """Do these hunks also give the same numbers at that step and stage as the whole version does?"""
        if not (self._differs_at_same_position(hunks) and self._first_bad.record and self._first_bad.first):
            return False
        result = self._compare(self._first_bad.record, self._mixture(hunks).record)
        return result is None or not result.first or _position(result.first) > _position(self._first_bad.first)

    def _find_hunks(self, patch: Patch) -> list[Hunk]:
        """Return a small set of the patch's hunks that causes the difference."""
        hunks = smallest(patch.hunks, self._differs_at_same_position)
        if not self._differs_at_same_position(frozenset(hunks)) and self._steps != self._trials.steps:
            # A hand-written update may show only once the next pass begins, so go back to the user's step limit.
            self._steps = self._trials.steps
            self._mixtures = {}
            hunks = smallest(patch.hunks, self._differs_at_same_position)
        if self._differs_at_same_position(frozenset(hunks)) and not self._gives_same_values(frozenset(hunks)):
            # These hunks are one of several causes, or half of an edit whose other half makes up for it. So look for a
            # cause among the hunks that reproduce the whole version's numbers.
            hunks = smallest(smallest(patch.hunks, self._gives_same_values), self._differs_at_same_position)
        return hunks

    # The end.

    def _note_limits(self, old: str | None, new: str | None) -> None:
        """Add a note for each reason why the blamed commit may not be the whole story."""
        if not self._history.is_ancestor and new is not None:
            self._notes.append(
                f"`{self._label}` is no ancestor of HEAD, so all that differs was searched as one commit"
            )
        if (skipped := self._interval.bad - self._interval.good - 1) > 0:
            count = plural(skipped, "commit")
            self._notes.append(f"{count} after {_name(old)} could not run, so the change may be from there")
        first = self._first_bad.first
        in_working_tree = self._newest.first
        if (
            self._first_bad.result is not None
            and first
            and in_working_tree
            and _position(first) != _position(in_working_tree)
        ):
            self._notes.append(f"with that change alone, the runs part {where(self._first_bad.result)}")

    def _run_without(self, patch: Patch, hunks: list[Hunk], version: str | None) -> None:
        """Run the working tree without the blamed hunks, and conclude whether another difference remains.

        If they cannot be taken out of the working tree, `version`, which brought them in, is run without them instead.
        """
        without = "without it" if len(hunks) == 1 else "without them"
        subject = "the runs"
        files = patch.reverted(hunks)
        is_working_tree = files is not None
        if files is None:
            files = patch.applied(set(patch.hunks).difference(hunks))
            without = f"later edits touch the same lines, so the {WORKING_TREE} was not tried; {without}"
            subject = f"`{self._label}` and {_name(version)}"
        outcome = self._try("without the change", files, self._trials.steps)
        if outcome.result is None or self._differs(outcome) is None:
            self._conclusion = f"{without} the program does not run, so another difference may remain"
        elif outcome.first:
            self._remains = True
            self._conclusion = f"{without} another difference remains: {subject} part {where(outcome.result)}"
        elif not outcome.result.same or self._initial.unjudged:  # some changed file reached no trial
            self._conclusion = f"{without} no difference was found, but not all could be judged"
        else:
            self._remains = False if is_working_tree else None
            self._conclusion = f"{without} {subject} are the same"

    def _known_so_far(self) -> str:
        """Return the conclusion for a search that a signal has stopped."""
        if self._changes:
            return "the search was stopped before the run without the change"
        if not self._is_repeatable:
            return f"the search was stopped before `{self._label}` was seen to repeat itself"
        old, new = (self._history.versions[index] for index in (self._interval.good, self._interval.bad))
        known = f"the search was stopped: the runs are the same at {_name(old)}, and part at {_name(new)}"
        if self._patch and (differing := [hunks for hunks in self._mixtures if self._differs_at_same_position(hunks)]):
            fewest = min(differing, key=len)
            files = sorted({self._patch.describe(hunk).file for hunk in fewest})
            known += f", by {len(fewest)} of its {plural(len(self._patch.hunks), 'hunk')}, in {', '.join(files)}"
        return known
