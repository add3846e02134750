"""This module implements `gradwatch.expect`, which checks that a block of code trains some tensors and not others.

It hashes the model's tensors before and after the block, to see which have changed. A `Watcher` that prints nothing
runs during the block. Its report explains each failure, and tells training from a change by weight decay alone.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from gradwatch.model.errors import UsageError
from gradwatch.model.report import Parameter
from gradwatch.report import wording
from gradwatch.report.answers import Expectation
from gradwatch.report.report import GradientError, Report
from gradwatch.run.settings import Settings
from gradwatch.run.watcher import Watcher

_REASONS = {
    "frozen": "it is frozen, with `requires_grad=False`",
    "not-optimized": "it is not optimized: no optimizer that stepped holds it",
    "no-gradient": "it got no gradient",
    "zero-gradient": "it got a zero gradient",
    "unchanged": "it got a gradient, but the update left it unchanged",
    "nonfinite": "it got a gradient that is NaN or infinite",
    "trained": "it was updated, and ended where it began",
}
"""For each status that a report can give a parameter, this is the reason why it did not train."""


@contextmanager
def expect(model: object, trains: Iterable[str], frozen: Iterable[str]) -> Iterator[Expectation]:
    """Run the block, and raise `GradientError` unless it trained `trains` and left `frozen` unchanged.

    Both are globs of names in the model. A tensor that matches both must train. If the block raises, nothing is
    checked.
    """
    from gradwatch.observe.questions import models

    members = models.members(model)
    parameters = [name for name, member in members.items() if not member.is_buffer]
    # By `id`, since a tied tensor has several names.
    trained = {members[name].id: name for name in _matching(trains, parameters, "trains")}
    fixed = {members[name].id: name for name in _matching(frozen, members, "frozen")}
    to_train = tuple(trained.values())
    to_stay = tuple(name for key, name in fixed.items() if key not in trained)
    if not to_train and not to_stay:
        raise UsageError('`expect` has nothing to check: give globs, as in `trains=["head.*"], frozen=["*"]`')
    result = Expectation(to_train, to_stay)
    hashes_before = models.hashes(model, to_train + to_stay)
    watcher = Watcher(Settings(quiet=True), names={"model": model}, is_internal=True, measure_every=1)
    nonfinite_before = models.nonfinite_counts(model, to_train)
    watcher.start()
    try:
        yield result
    finally:
        report = watcher.stop()

    hashes_after = models.hashes(model, to_train + to_stay)
    members = models.members(model)
    rows = {row.name: row for row in report.parameters}
    first_names: dict[int, str] = {}  # the report knows a tied tensor by its first name
    for name, member in members.items():
        first_names.setdefault(member.id, f"model.{name}".replace("._orig_mod", ""))
    nonfinite_after = models.nonfinite_counts(model, to_train)
    turned_nonfinite = {name for name, count in nonfinite_after.items() if count > nonfinite_before[name]}
    moved_by_hand = _changed_outside_steps(watcher)
    for name in hashes_before:
        if name not in hashes_after:
            result.offenders[name] = "is gone from the model"
            continue
        member = members[name]
        has_changed = hashes_before[name] != hashes_after[name]
        name_in_report = first_names[member.id]
        row = rows.get(name_in_report)
        problem = ""
        if name in to_train and has_changed:
            problem = _why_change_is_no_training(row, name in turned_nonfinite, member.id in moved_by_hand)
        elif name in to_train:
            status = row.status if row else "no-gradient"
            problem = f"did not change: {_why_unchanged(status if member.requires_grad else 'frozen', report)}"
        elif has_changed:
            problem = f"changed: {_why_changed(row.status if row else None, member.is_buffer)}"
        if problem:
            result.offenders[name] = problem + _finding_on(name_in_report, report)
    result.is_checked = True
    if result.offenders:
        raise GradientError(str(result), report)


def _changed_outside_steps(watcher: Watcher) -> set[int]:
    """Return the `id` of each tensor that the program changed outside any `optimizer.step()`."""
    groups = watcher.ledger().cohorts.living
    return {leaf.id for group in groups if group.counts.moves for leaf in group.leaves}


def _matching(globs: Iterable[str], names: Collection[str], argument: str) -> tuple[str, ...]:
    """Return the names that any of the globs matches. Raise `UsageError` for a glob that matches nothing."""
    chosen: set[str] = set()
    for glob in (globs,) if isinstance(globs, str) else globs:
        if not isinstance(glob, str):
            raise UsageError(f"`{argument}` is a list of globs, and {type(glob).__name__} is none")
        if not (found := [name for name in names if fnmatchcase(name, glob)]):
            what = "parameter" if argument == "trains" else "parameter or buffer"
            near = "".join(f"; one is named `{name}`" for name in difflib.get_close_matches(glob, names, 1, 0))
            raise UsageError(f"the glob `{glob}` in `{argument}` matches no {what}{near}")
        chosen.update(found)
    return tuple(name for name in names if name in chosen)


def _why_change_is_no_training(row: Parameter | None, has_new_nonfinite: bool, is_moved_by_hand: bool) -> str:
    """Say why a tensor that has changed still did not train, or return "" if it did."""
    if has_new_nonfinite or (row and row.status == "nonfinite"):
        return "turned NaN or infinite"
    if row is None or not row.optimizer:
        return ""
    # If no step was measured, an update by hand may have trained it without the report's knowing.
    is_status_reliable = bool(row.history) or not is_moved_by_hand
    if is_status_reliable and row.status in ("zero-gradient", "no-gradient"):
        return f"did not train: {_REASONS[row.status]}, and only weight decay or the like moved it"
    return ""


def _why_unchanged(status: str, report: Report) -> str:
    """Explain why a tensor that should have trained did not change."""
    if status != "frozen" and not report.backwards:
        return "it got no gradient, since no backward pass ran"
    if status != "frozen" and not report.updates:
        return "no optimizer step or other update ran"
    return _REASONS[status]


def _why_changed(status: str | None, is_buffer: bool) -> str:
    """Explain why a tensor that should have stayed the same changed."""
    if is_buffer:
        return "it is a buffer, which a module in training mode may update even when its parameters are frozen"
    if status == "zero-gradient":
        return "a step moved it under a zero gradient, as weight decay and momentum do"
    if status == "nonfinite":
        return _REASONS[status]
    return "it was trained" if status == "trained" else "something other than a gradient's update wrote to it"


def _finding_on(name: str, report: Report) -> str:
    """Return a pointer in brackets to the finding that concerns this tensor, or "" if there is none."""
    finding = next((finding for finding in report.findings if name in finding.tensors), None)
    return f" ({finding.rule} at {wording.place(finding.location, report.root)})" if finding else ""
