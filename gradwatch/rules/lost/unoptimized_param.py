"""This module holds the rule `unoptimized-param`: a tensor gets gradients while others train, and nothing updates it.

It has three diagnoses: the tensor was left out of the optimizer; it is made anew in each forward pass; or it was left
out when the optimizer was rebuilt. The first two start from the *unclaimed* leaves, which get gradients, are in no
optimizer, and have never changed.

The engine calls `verdicts` each time that it collects findings. A *draft* is a finding in the making. A *cohort* is the
ledger's record of leaf tensors that share one history. A pass's `source` sums up its `backward()` line, and
`source.update` is the latest update that applied that line's gradient. An update's *owner* is its optimizer, or `None`
if the program changed the weights by hand. A leaf's `container` names the plain list or dict that hides it from
`parameters()`.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.records import Cohort, OptimizerRecord, Update
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Leaf, Line, Site
from gradwatch.rules.common.queries import Unclaimed, grouped, leaves_in, looks_like_a_weight, unclaimed, unmoved
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Rule, TraceLine

_MIN_COUNT_AT_END = 3
"""At the end of the run, this many steps that leave a tensor out are enough for a finding."""
_MIN_REMADE_AT_END = 4
_MIN_REMADE_LIVE = 24
"""A layer is reported once this many steps have each made it anew: at the end of the run, and while it goes on."""
_NOTES = {
    "buffer": (
        f"gradients reach the buffer {TENSOR_NAMES}, which nothing updates",
        "nothing, if it is meant to stay fixed; a buffer need not require a gradient",
    ),
    "copy": (
        f"gradients reach {TENSOR_NAMES}, a copy of trained weights that nothing updates",
        "run a target network under `torch.no_grad()` to save the work; give it to an optimizer if it is to train",
    ),
}
"""These kinds of tensor are often left out on purpose, and get a note with this message and advice."""


class UnoptimizedParam(Rule):
    """This rule looks at each review for weights whose gradients go unused."""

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
    # `gradwatch explain` shows the program in `rules/engine/examples.py` before this diff, and after it.
    wrong_example_diff = """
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
        """Report the unclaimed weights that outlast a step, those lost in a rebuild, and those that live for one
        step."""
        left_out: dict[Line, list[Unclaimed]] = {}
        remade: dict[Site, list[Unclaimed]] = {}
        for entry in unclaimed(self.ledger):
            leaf, cohort, backward = entry
            update = backward.source.update
            if not update or leaf.derived:  # a derived leaf is for `non-leaf-param`
                continue
            if backward.step > cohort.first_step and looks_like_a_weight(leaf, backward):
                left_out.setdefault(_blamed_site(update).file_line, []).append(entry)
            elif leaf.made_at and not cohort.is_alive and update.owner:
                remade.setdefault(leaf.made_at, []).append(entry)
        for group in left_out.values():
            yield from self._by_kind(group)
        yield from self._lost_in_rebuild()
        for site, group in remade.items():
            yield _made_on_every_step(site, group)

    def _by_kind(self, group: list[Unclaimed]) -> Iterator[Draft]:
        """Yield a warning for the weights that one optimizer lacks, and notes for the buffers and copies among them."""
        copies = self._copies_of_trained([entry.leaf for entry in group])

        def kind_of(entry: Unclaimed) -> str:
            if entry.leaf.is_buffer:
                return "buffer"
            return "copy" if entry.leaf in copies else "weight"

        for kind, alike in grouped(group, kind_of).items():
            draft = self._left_out(alike)
            if kind in _NOTES:
                draft.severity = "note"
                draft.message, draft.help = _NOTES[kind]
            yield draft

    def _copies_of_trained(self, leaves: list[Leaf]) -> set[Leaf]:
        """Return the leaves of networks that started with the very values of trained tensors, as a target network does.

        `first_digest` is a hash of those values, or `None` for constant ones, which show nothing. A leaf in a plain
        container never counts as a copy.
        """
        trained = leaves_in(cohort for cohort in self.ledger.cohorts() if cohort.counts.updates)
        trained_digests = {leaf.first_digest for leaf in trained}
        copies: set[Leaf] = set()
        for network in grouped(leaves, _network).values():
            digests = {leaf.first_digest for leaf in network} - {None}
            if digests and digests <= trained_digests:
                copies.update(leaf for leaf in network if not leaf.container)
        return copies

    def _left_out(self, group: list[Unclaimed]) -> Draft:
        """Describe tensors that the optimizer was never given. The first of them decides the advice."""
        leaves = [entry.leaf for entry in group]
        leaf, first, backward = group[0]
        update = backward.source.update
        assert update
        advice, fix = _repair(leaf, update)
        lines = [
            TraceLine("made", "the tensor is made", leaf.made_at),
            TraceLine("optimizer", "the optimizer is not given it", update.owner.made_at if update.owner else None),
            TraceLine("backward", "it gets a gradient", backward.site, first.first_step),
            TraceLine("update", "the update leaves it out", update.site, first.first_step),
        ]
        steps = min(first.counts.backwards, max(update.step - first.first_step + 1, 1))
        return Draft(
            _blamed_site(update),
            f"gradients reach {TENSOR_NAMES}, but no update does",
            advice,
            first.first_step,
            lines,
            dict.fromkeys(leaves),
            count=steps,
            evidence=unmoved(leaves, self.ledger, steps),
            fix=fix,
            min_count_to_report_at_end=_MIN_COUNT_AT_END,
            min_count_to_report_live=PROVISIONAL_AFTER,
        )

    def _lost_in_rebuild(self) -> Iterator[Draft]:
        """Report the tensors that one optimizer trained, and that the optimizer which took over from it lacks."""
        lost: dict[tuple[OptimizerRecord, OptimizerRecord], list[Cohort]] = {}
        for cohort in self.ledger.cohorts():
            backward = cohort.latest.backward
            if not backward or not backward.source.update or not cohort.latest.update:
                continue
            old = cohort.latest.update.owner
            new = backward.source.update.owner
            # `moves` counts the changes of the weights outside any `optimizer.step()`.
            if not old or not new or cohort.is_evaluating or cohort.counts.moves:
                continue
            is_left_with_old = cohort.optimizers[-1:] == (old,)
            has_taken_over = old.last_pass < new.first_pass and not set(old.leaves).isdisjoint(new.leaves)
            still_gets_gradient = backward.number >= new.last_pass
            if is_left_with_old and has_taken_over and still_gets_gradient:
                lost.setdefault((old, new), []).append(cohort)
        for (old, new), cohorts in lost.items():
            yield self._draft_of_rebuild(old, new, cohorts)

    def _draft_of_rebuild(self, old: OptimizerRecord, new: OptimizerRecord, cohorts: list[Cohort]) -> Draft:
        """Describe the cohorts that the optimizer `old` trained, and that `new` was not given."""
        leaves = dict.fromkeys(leaves_in(cohorts))
        first = cohorts[0]
        backward = first.latest.backward
        assert backward and backward.source.update
        last_trained = first.step  # a cohort's `step` stands still once nothing updates it
        step = last_trained + 1
        steps = max(backward.source.update.step - last_trained, new.steps)
        # To go on with only a small part of the model is a way to fine-tune, so losing most of it is a note.
        keeps_most = 2 * sum(leaf.size for leaf in leaves) < sum(leaf.size for leaf in old.leaves)
        not_given = "the new one is not given it" + (": a group is empty" if new.has_empty_group else "")
        return Draft(
            new.made_at or new.last_step,
            f"gradients still reach {TENSOR_NAMES}, but no update has since the optimizer was rebuilt",
            "give the new optimizer a fresh list of the parameters, or freeze what is to stay fixed",
            step,
            [
                TraceLine("update", "the first optimizer trains it", old.last_step, last_trained),
                TraceLine("optimizer", not_given, new.made_at),
                TraceLine("backward", "it still gets a gradient", backward.site, step),
            ],
            leaves,
            count=steps,
            evidence=unmoved(leaves, self.ledger, steps),
            severity=None if keeps_most or new.has_empty_group else "note",
            min_count_to_report_at_end=_MIN_COUNT_AT_END,
            min_count_to_report_live=PROVISIONAL_AFTER,
        )


def _made_on_every_step(site: Site, group: list[Unclaimed]) -> Draft:
    """Describe a layer that is made inside the forward pass. Only the first step's tensors are named."""
    steps = {entry.cohort.first_step for entry in group}
    return Draft(
        site,
        f"each step makes {TENSOR_NAMES} anew, so no optimizer can train them",
        "create the layer once, in `__init__`, before the optimizer",
        min(steps),
        [TraceLine("made", "a new layer with fresh random weights is made on every step", site)],
        dict.fromkeys(entry.leaf for entry in group if entry.cohort.first_step == min(steps)),
        count=len(steps),
        evidence=f"in {counted(len(steps), 'step')}, none of these tensors got an update",
        min_count_to_report_at_end=_MIN_REMADE_AT_END,
        min_count_to_report_live=_MIN_REMADE_LIVE,
    )


def _repair(leaf: Leaf, update: Update) -> tuple[str, fixes.Fix]:
    """Return the advice and the patch, which depend on why `parameters()` left the leaf out."""
    given_at = update.owner.made_at if update.owner else None
    if leaf.container:
        is_in_module = leaf.is_parameter and "." in leaf.name.rpartition("]")[2]  # as in `layers[0].weight`
        kind = "Module" if is_in_module else "Parameter"
        kind += "Dict" if leaf.name.startswith(f"{leaf.container}['") else "List"
        advice = f"`{leaf.container}` is a plain container, which `parameters()` skips: make it an `nn.{kind}`"
        return advice, fixes.RegisterContainer(leaf.made_at, given_at, leaf.container, kind)
    if leaf.is_attribute and not leaf.is_parameter:
        advice = f"make `{leaf.name}` an `nn.Parameter`, so that `parameters()` includes it"
        return advice, fixes.MakeParameter(leaf.made_at, given_at)
    action = f"give {TENSOR_NAMES} to {update.owner.label}" if update.owner else f"update {TENSOR_NAMES} too"
    advice = f"{action}, or freeze with `requires_grad_(False)` what is to stay fixed"
    return advice, fixes.AddToOptimizer(leaf.made_at, given_at)


def _network(leaf: Leaf) -> str:
    """Guess the leaf's network: `target` for `target.head.weight`, and `agent.target` for `agent.target.head.weight`.

    The last two parts of a name are taken for a layer and its tensor, so the second part counts only if two more follow
    it.
    """
    parts = leaf.name.split(".")
    return ".".join(parts[: 2 if len(parts) > 3 else 1])


def _blamed_site(update: Update) -> Site:
    """Return the line that builds the update's optimizer, or else that of the update itself."""
    return (update.owner and update.owner.made_at) or update.site
