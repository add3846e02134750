"""This module holds the rule `false-freeze`: `module.requires_grad = False`, or a misspelling, has frozen nothing.

The observer finds such an attribute, and notes it as the `false_flag` of each *leaf* concerned, which stands for a
parameter. This rule reports it if its value is false and an update then applies a gradient to those tensors.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaves that share one history, and its `grad.pending` lists the backward passes that the update applies.
"""

from __future__ import annotations

from gradwatch.ledger.facts import Applied
from gradwatch.ledger.records import Update
from gradwatch.ledger.view import LedgerView
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.probe_events import FalseFlagFound
from gradwatch.model.subjects import FalseFlag, Leaf
from gradwatch.rules.common.queries import grouped, leaves_in
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on


class FalseFreeze(Rule):
    """This rule counts the updates of tensors that the program has tried to freeze."""

    name = "false-freeze"
    group = "Subtle"
    severity = "error"
    summary = """
        Code that looks like freezing only set an attribute, and the tensors go on being updated.
    """
    why = """
        Python lets you set any attribute on a module or a tensor. Autograd reads only a tensor's `requires_grad`. So
        `module.requires_grad = False` and the misspelt `p.require_grad = False` raise no error and freeze nothing.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          x, y = …
        + model[0].requires_grad_(False)
    """
    wrong_example_diff = """
        - model[0].requires_grad_(False)
        + model[0].requires_grad = False
    """
    limits = """
        The assignment must be in the program's own source. One to a temporary, as in `p.data.requires_grad = False`,
        leaves no trace. A module that has also frozen some of its parameters properly, or only records its own
        option, stays silent.
    """
    evidence = """
        How many weights went on being updated.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._flagged: dict[Leaf, int | None] = {}
        """This has each leaf with such an attribute, and the last step at which it was seen without it."""

    @on(FalseFlagFound)
    def found(self, event: FalseFlagFound) -> None:
        self._flagged.update(dict.fromkeys(event.leaves, event.last_ok_step))

    @on(ev.LeavesDied)
    def died(self, event: ev.LeavesDied) -> None:
        for leaf in self._flagged.keys() & event.leaves:
            del self._flagged[leaf]

    @on(Applied, skip_routine=True, unless_nonempty=("_flagged",))
    def applied(self, fact: Applied) -> None:
        """Count the update once for each line that was meant to freeze some of its tensors."""
        if not self._flagged:
            return
        updated = self._flagged.keys() & leaves_in(cohort for cohort in fact.cohorts if cohort.grad.pending)
        flags = {leaf: leaf.false_flag for leaf in updated if leaf.false_flag and not leaf.false_flag.value}
        for leaves in grouped(flags, lambda leaf: flags[leaf].site).values():
            first = min(leaves, key=lambda leaf: leaf.order)
            self._count_update(leaves, flags[first], fact.update)

    def _count_update(self, leaves: list[Leaf], flag: FalseFlag, update: Update) -> None:
        """Count an update of the leaves that one assignment was meant to freeze."""
        lines = [
            TraceLine("flag", f"this only sets an attribute `{flag.attribute}`, which autograd never reads", flag.site),
            TraceLine("update", "the update changes the tensors all the same", update.site, update.step),
        ]
        fix: fixes.Fix
        if flag.on_module:
            advice = f"call `requires_grad_(False)` on `{flag.holder}`"
            fix = fixes.CallRequiresGrad(flag.site)
        else:
            advice = f"write `requires_grad`, not `{flag.attribute}`"
            fix = fixes.RenameFlag(flag.site)
        message = f"this does not freeze {TENSOR_NAMES}, and the updates go on"
        fresh = Draft(flag.site, message, advice, update.step, lines, fix=fix, last_ok_step=self._flagged[leaves[0]])
        draft = self.count_fault(flag.site.file_line, leaves, lambda: fresh)
        draft.evidence = (
            f"{counted(sum(leaf.size for leaf in draft.leaves), 'weight')} that were to stay fixed got updates"
        )
