"""This module holds the rule `unoptimized-param`."""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.records import Cohort, OptimizerRecord, Update
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.common.queries import Unclaimed, grouped, leaves_in, looks_like_a_weight, unclaimed, unmoved
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Draft, Rule, TraceLine

_NOTES = {
    "buffer": (
        f"gradients reach the buffer {TENSORS}, which nothing updates",
        "nothing, if it is meant to stay fixed; a buffer need not require a gradient",
    ),
    "copy": (
        f"gradients reach {TENSORS}, a copy of trained weights that nothing updates",
        "run a target network under `torch.no_grad()` to save the work; give it to an optimizer if it is to train",
    ),
}


class UnoptimizedParam(Rule):
    name = "unoptimized-param"
    group = "Lost"
    severity = "warning"
    summary = """
        A tensor gets gradients, others are updated, and nothing updates it.
    """
    why = """
        An optimizer updates only the tensors that it was given. `parameters()` leaves out layers in a plain list or
        dict, tensors that are not `nn.Parameter`s, and whatever belongs to another module, such as the loss. They
        keep their first values while the rest trains around them.
    """
    mistake = """
        - optimizer = …
        + optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
    """
    limits = """
        It is silent on modules in eval mode, on tensors that the program reads or changes itself, and on a fixed
        network through which an input is optimized. A copy of the trained network is a note.
    """
    evidence = """
        The share of the weights that got no update, and for how many steps.
    """

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        left_out: dict[Line, list[Unclaimed]] = {}
        remade: dict[Site, list[Unclaimed]] = {}
        for unclaimed_leaf in unclaimed(self.ledger):
            leaf, update = unclaimed_leaf.leaf, unclaimed_leaf.backward.source.update
            if not update or leaf.derived:
                continue
            if unclaimed_leaf.backward.step > unclaimed_leaf.cohort.first_step and looks_like_a_weight(
                leaf, unclaimed_leaf.backward
            ):
                left_out.setdefault(_site(update).place, []).append(unclaimed_leaf)
            elif leaf.made_at and not unclaimed_leaf.cohort.is_alive and update.owner:
                remade.setdefault(leaf.made_at, []).append(unclaimed_leaf)
        for found in left_out.values():
            yield from self._by_kind(found)
        yield from self._dropped()
        for site, found in remade.items():
            # Made by the forward pass itself: the line that makes it is reached from the loop, on step after step.
            steps = {unclaimed_leaf.cohort.first_step for unclaimed_leaf in found}
            lines = [TraceLine("made", "a new layer with fresh random weights is made on every step", site)]
            message = f"each step makes {TENSORS} anew, so no optimizer can train them"
            advice = "create the layer once, in `__init__`, before the optimizer"
            leaves = dict.fromkeys(
                unclaimed_leaf.leaf for unclaimed_leaf in found if unclaimed_leaf.cohort.first_step == min(steps)
            )
            evidence = f"in {counted(len(steps), 'step')}, none of these tensors got an update"
            yield Draft(
                site,
                message,
                advice,
                min(steps),
                lines,
                leaves,
                count=len(steps),
                evidence=evidence,
                least=4,
                patience=24,
            )

    def _by_kind(self, found: list[Unclaimed]) -> Iterator[Draft]:
        trained = {
            leaf.first_digest for leaf in leaves_in(cohort for cohort in self.ledger.cohorts() if cohort.counts.updates)
        }
        copies: set[Leaf] = set()
        for family in grouped((unclaimed_leaf.leaf for unclaimed_leaf in found), _network).values():
            digests = {leaf.first_digest for leaf in family} - {None}
            if digests and digests <= trained:
                copies.update(leaf for leaf in family if not leaf.container)
        kinds = grouped(
            found,
            lambda unclaimed_leaf: (
                "buffer" if unclaimed_leaf.leaf.is_buffer else "copy" if unclaimed_leaf.leaf in copies else ""
            ),
        )
        for kind, group in kinds.items():
            draft = self._left_out(group)
            if kind:
                draft.severity, (draft.message, draft.help) = "note", _NOTES[kind]
            yield draft

    def _dropped(self) -> Iterator[Draft]:
        """Give drafts for the tensors that one optimizer trained, and that the optimizer which took over from it was
        not given."""
        dropped: dict[tuple[OptimizerRecord, OptimizerRecord], list[Cohort]] = {}
        for cohort in self.ledger.cohorts():
            old, backward = cohort.latest.update and cohort.latest.update.owner, cohort.latest.backward
            new = backward.source.update.owner if backward and backward.source.update else None
            if old and new and backward and cohort.optimizers[-1:] == (old,) and not cohort.is_evaluating:
                is_since = old.last_pass < new.first_pass <= backward.number and backward.number >= new.last_pass
                if is_since and not cohort.counts.moves and not set(old.leaves).isdisjoint(new.leaves):
                    dropped.setdefault((old, new), []).append(cohort)
        for (old, new), cohorts in dropped.items():
            leaves, backward = dict.fromkeys(leaves_in(cohorts)), cohorts[0].latest.backward
            assert backward and backward.source.update
            step, steps = cohorts[0].step + 1, max(backward.source.update.step - cohorts[0].step, new.steps)
            # To go on with a small part alone is a way to fine-tune.
            is_minor = 2 * sum(leaf.size for leaf in leaves) < sum(leaf.size for leaf in old.leaves)
            lines = [
                TraceLine("update", "the first optimizer trains it", old.last_step, step - 1),
                TraceLine(
                    "optimizer",
                    "the new one is not given it" + (": a group is empty" if new.has_empty_group else ""),
                    new.made_at,
                ),
                TraceLine("backward", "it still gets a gradient", backward.site, step),
            ]
            yield Draft(
                new.made_at or new.last_step,
                f"gradients still reach {TENSORS}, but no update has since the optimizer was rebuilt",
                "give the new optimizer a fresh list of the parameters, or freeze what is to stay fixed",
                step,
                lines,
                leaves,
                count=steps,
                evidence=unmoved(leaves, self.ledger, steps),
                severity=None if is_minor or new.has_empty_group else "note",
                least=3,
                patience=PATIENCE,
            )

    def _left_out(self, found: list[Unclaimed]) -> Draft:
        leaf, first, backward = found[0]
        update = backward.source.update
        assert update
        given_at = update.owner.made_at if update.owner else None
        fix = fixes.AddToOptimizer(leaf.made_at, given_at)
        if leaf.container:
            kind = "Module" if leaf.is_parameter and "." in leaf.name.rpartition("]")[2] else "Parameter"
            kind += "Dict" if leaf.name.startswith(f"{leaf.container}['") else "List"
            advice = f"`{leaf.container}` is a plain container, which `parameters()` skips: make it an `nn.{kind}`"
            fix = fixes.RegisterContainer(leaf.made_at, given_at, leaf.container, kind)
        elif leaf.is_attribute and not leaf.is_parameter:
            fix = fixes.MakeParameter(leaf.made_at, given_at)
            advice = f"make `{leaf.name}` an `nn.Parameter`, so that `parameters()` includes it"
        else:
            holder = f"give {TENSORS} to {update.owner.label}" if update.owner else f"update {TENSORS} too"
            advice = f"{holder}, or freeze with `requires_grad_(False)` what is to stay fixed"
        lines = [
            TraceLine("made", "the tensor is made", leaf.made_at),
            TraceLine("optimizer", "the optimizer is not given it", given_at),
            TraceLine("backward", "it gets a gradient", backward.site, first.first_step),
            TraceLine("update", "the update leaves it out", update.site, first.first_step),
        ]
        steps = min(first.counts.backwards, max(update.step - first.first_step + 1, 1))
        return Draft(
            _site(update),
            f"gradients reach {TENSORS}, but no update does",
            advice,
            first.first_step,
            lines,
            dict.fromkeys(unclaimed_leaf.leaf for unclaimed_leaf in found),
            count=steps,
            evidence=unmoved((unclaimed_leaf.leaf for unclaimed_leaf in found), self.ledger, steps),
            fix=fix,
            least=3,
            patience=PATIENCE,
        )


def _network(leaf: Leaf) -> str:
    """Name the leaf's network: `target` for `target.weight`, and `agent.target` for `agent.target.head.weight`."""
    parts = leaf.name.split(".")
    return ".".join(parts[: 2 if len(parts) > 3 else 1])


def _site(update: Update) -> Site:
    return (update.owner and update.owner.made_at) or update.site
