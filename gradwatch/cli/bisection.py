"""For `compare --bisect`, this module finds the first commit at which the runs part, and then the hunks of it that make
them part."""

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
from gradwatch.report.streams import tell
from gradwatch.report.wording import plural

_TRIAL = "trial"


class Outcome(NamedTuple):
    """This is one version's record, and how it compares with the old version's. Both are `None` if it could not run."""

    record: str | None
    result: Comparison | None

    @property
    def first(self) -> Difference | None:
        return self.result.first if self.result is not None else None

    @property
    def crash(self) -> str:
        """Say how the run crashed, where that is all that sets it apart."""
        if self.result is None or not self.first or self.first.names or self.result.runs[1].ending != "crashed":
            return ""
        return self.first.likeness


def _position(difference: Difference) -> tuple[int, int]:
    return difference.step, get_args(Stage).index(difference.stage)


def _name(version: str | None) -> str:
    return version[:7] if version else f"the {WORKING_TREE}"


class Bisection:
    """`ends` is the comparison of the two ends, which part, and `old` and `new` are their records."""

    def __init__(self, trials: Trials, history: History, ends: Comparison, old: str, new: str) -> None:
        self._trials, self._history, self._ends, self._old = trials, history, ends, old
        self._label = ends.runs[0].name
        self._whole = self._bad = Outcome(new, self._compare(old, new))
        """This holds the working tree's outcome, and that of the earliest version which is known to part."""
        self._steps = trials.steps
        self._interval = Interval(len(history.versions))
        self._is_repeatable = False
        self._patch: Patch | None = None
        self._mixtures: dict[frozenset[Hunk], Outcome] = {}
        self._changes: tuple[Change, ...] = ()
        self._notes: list[str] = []
        self._remains: bool | None = None
        self._conclusion = ""

    def run(self) -> None:
        """Search. After `Stopped`, `result` still gives what is known by then."""
        if not self._check_repeats():
            return
        self._interval.narrow(self._is_version_bad)
        old, new = (self._history.versions[index] for index in (self._interval.good, self._interval.bad))
        patch = self._patch = Patch(self._history, old, new)
        if not patch.hunks:
            self._conclusion = "no tracked file that can be served differs between the runs, so no change is blamed"
            return
        hunks = self._find_hunks(patch)
        if not self._parts(frozenset(hunks)):
            self._conclusion = f"{_name(new)} does not part from `{self._label}` alike twice, so no change is blamed"
            return
        self._changes = tuple(map(patch.describe, hunks))
        self._note_limits(old, new)
        self._run_without(patch, hunks, new)

    def result(self) -> Comparison:
        commits = sum(version is not None for version in self._history.versions[1:])
        hunks = len(self._patch.hunks) if self._patch else 0
        search = Search(commits, hunks, self._trials.count, self._remains, self._conclusion or self._known_so_far())
        return replace(self._ends, changes=self._changes, search=search, notes=(*self._ends.notes, *self._notes))

    # Runs.

    def _compare(self, old: str, new: str | None) -> Comparison | None:
        try:
            return compare(old, new, (self._label, _TRIAL)) if new else None
        except (UsageError, ReportError):  # no step in common
            return None

    def _try(self, what: str, files: Files, steps: int | None) -> Outcome:
        tell(f"run {self._trials.count + 1}: {what}")
        record = self._trials.record(files, steps, is_quiet=True)
        outcome = Outcome(record, self._compare(self._old, record))
        if (verdict := self._verdict(outcome)) is None:
            tell("  it cannot run, or cannot be judged")
        else:
            tell(f"  the runs part {where(outcome.result)}" if verdict and outcome.result is not None else "  the same")
        return outcome

    def _verdict(self, outcome: Outcome) -> bool | None:
        """Do the runs differ? A crash is no answer, unless it is the very difference that is being sought."""
        if outcome.result is None or (outcome.crash and outcome.crash != self._whole.crash):
            return None
        if outcome.first is None and outcome.result.runs[1].ending == "killed":
            return None
        return outcome.first is not None

    def _steps_to_see(self, outcome: Outcome) -> int | None:
        """Give the fewest updates in which the outcome's difference shows."""
        if outcome.result is None or not outcome.first or outcome.result.unit != "update":
            return self._trials.steps
        steps = outcome.first.step + (outcome.first.stage in ("evaluation", "saved"))  # these come after their step
        return min(steps, self._trials.steps or steps)

    def _check_repeats(self) -> bool:
        """Run the old version again. This also tests the step limit, which may cut an update of several parts short."""
        files, needed = self._history.files(self._history.versions[0]), self._steps_to_see(self._whole)
        for steps in dict.fromkeys((needed, self._trials.steps)):
            again = self._try(f"{self._label} again", files, steps)
            if (result := again.result) is None or self._verdict(again) is not False:
                continue
            if steps == self._trials.steps or result.common >= min(steps or 0, result.runs[0].steps):
                self._steps, self._is_repeatable = steps, True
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
        version, left = self._history.versions[index], self._interval.bad - self._interval.good
        outcome = self._try(f"{_name(version)}, one of {left} versions left", self._history.files(version), self._steps)
        if verdict := self._verdict(outcome):
            self._bad = outcome
        return verdict

    def _mixture(self, hunks: frozenset[Hunk]) -> Outcome:
        if hunks not in self._mixtures:
            assert self._patch is not None
            what = f"{len(hunks)} of {plural(len(self._patch.hunks), 'hunk')}"
            self._mixtures[hunks] = self._try(what, self._patch.applied(hunks), self._steps)
        return self._mixtures[hunks]

    def _parts(self, hunks: frozenset[Hunk]) -> bool:
        """Do these hunks make the runs differ where all of them do?"""
        outcome, wanted = self._mixture(hunks), self._bad.first
        if not (self._verdict(outcome) and outcome.first and wanted):
            return False
        return _position(outcome.first) == _position(wanted) and outcome.crash == self._bad.crash

    def _reproduces(self, hunks: frozenset[Hunk]) -> bool:
        """Do these hunks also give the same numbers there as all of them do?"""
        if not (self._parts(hunks) and self._bad.record and self._bad.first):
            return False
        result = self._compare(self._bad.record, self._mixture(hunks).record)
        return result is None or not result.first or _position(result.first) > _position(self._bad.first)

    def _find_hunks(self, patch: Patch) -> list[Hunk]:
        hunks = smallest(patch.hunks, self._parts)
        if not self._parts(frozenset(hunks)) and self._steps != self._trials.steps:
            # An update by hand may show only once the next pass begins.
            self._steps, self._mixtures = self._trials.steps, {}
            hunks = smallest(patch.hunks, self._parts)
        if self._parts(frozenset(hunks)) and not self._reproduces(frozenset(hunks)):
            # It is one of several causes, or else half of an edit whose other half makes up for it.
            hunks = smallest(smallest(patch.hunks, self._reproduces), self._parts)
        return hunks

    # The end.

    def _note_limits(self, old: str | None, new: str | None) -> None:
        if not self._history.is_ancestor and new is not None:
            self._notes.append(
                f"`{self._label}` is no ancestor of HEAD, so all that differs was searched as one commit"
            )
        if (skipped := self._interval.bad - self._interval.good - 1) > 0:
            count = plural(skipped, "commit")
            self._notes.append(f"{count} after {_name(old)} could not run, so the change may be from there")
        first, whole = self._bad.first, self._whole.first
        if self._bad.result is not None and first and whole and _position(first) != _position(whole):
            self._notes.append(f"with that change alone, the runs part {where(self._bad.result)}")

    def _run_without(self, patch: Patch, hunks: list[Hunk], version: str | None) -> None:
        without, subject = "without it" if len(hunks) == 1 else "without them", "the runs"
        if (files := patch.reverted(hunks)) is None:
            files = patch.applied(set(patch.hunks).difference(hunks))
            without = f"later edits touch the same lines, so the {WORKING_TREE} was not tried; {without}"
            subject = f"`{self._label}` and {_name(version)}"
        outcome = self._try("without the change", files, self._trials.steps)
        if outcome.result is None or self._verdict(outcome) is None:
            self._conclusion = f"{without} the program does not run, so another difference may remain"
        elif outcome.first:
            self._remains = True
            self._conclusion = f"{without} another difference remains: {subject} part {where(outcome.result)}"
        elif not outcome.result.same or self._ends.unjudged:  # a change that cannot be served is in no trial
            self._conclusion = f"{without} no difference was found, but not all could be judged"
        else:
            self._remains = False if subject == "the runs" else None
            self._conclusion = f"{without} {subject} are the same"

    def _known_so_far(self) -> str:
        if self._changes:
            return "the search was stopped before the run without the change"
        if not self._is_repeatable:
            return f"the search was stopped before `{self._label}` was seen to repeat itself"
        old, new = (self._history.versions[index] for index in (self._interval.good, self._interval.bad))
        known = f"the search was stopped: the runs are the same at {_name(old)}, and part at {_name(new)}"
        if self._patch and (parting := [hunks for hunks in self._mixtures if self._parts(hunks)]):
            fewest = min(parting, key=len)
            files = sorted({self._patch.describe(hunk).file for hunk in fewest})
            known += f", by {len(fewest)} of its {plural(len(self._patch.hunks), 'hunk')}, in {', '.join(files)}"
        return known
