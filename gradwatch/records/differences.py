"""This module describes, for `gradwatch compare`, the first point at which two recorded runs, A and B, differ.

`judge.py` decides that they differ, and calls the `in_...` function for the stage of the step: the weights, the forward
pass, the loss, the gradient or the update. Another is for tensors that only one run has. Each returns a `Difference`
that names the tensors or the module, says what the difference looks like (its `likeness`, such as a constant factor),
and gives the source lines in both runs.

A record holds no tensors, only a *sketch* of each: a short random projection whose norms and distances estimate the
tensor's. A *row* is the index of a tensor that both runs have, and `distances` holds how far apart each one is and may
be. `ours` is A's value and `theirs` is B's, and `labels` are the runs' names.

A difference's `size` is the relative distance between the two values. Its `factor`, in local variables `multiple`, is
set only if B's value is a constant times A's. Its `ratio` compares just their norms, so that the report can say "40
times larger" in place of a huge percentage. For a module's input or output, the ratio is known only from a positive
factor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.difference_fields import MOST_NAMES, and_others, finite, lines_of
from gradwatch.records.forward import ForwardComparison
from gradwatch.records.result import Difference, Setting, Stage
from gradwatch.records.runs import Floats, Rows, Update, norms
from gradwatch.records.secrets import is_digest
from gradwatch.records.step_pair import StepPair, module_of
from gradwatch.records.terms import LoadedTerm, differing_term, terms_of
from gradwatch.records.tolerance import TensorDistances, changed_options, differ, factor, overall, ratios
from gradwatch.records.value_pairs import ValuePair
from gradwatch.report.wording import plural

_RANDOM_MODULES = ("Dropout", "DropPath", "StochasticDepth", "RReLU")


def _settings(changed: Mapping[str, tuple[fmt.Plain, fmt.Plain]]) -> tuple[Setting, ...]:
    """Format each changed option, with its value in both runs."""

    def shown(value: fmt.Plain) -> str:
        if isinstance(value, float):
            return f"{value:.7g}"
        return str(value) if is_digest(value) else repr(value)  # a digest stands for a string that was not recorded

    return tuple(Setting(name, (shown(ours), shown(other))) for name, (ours, other) in changed.items())


def _describe_factor(multiple: float | None, labels: tuple[str, str]) -> str:
    """Say that B's value is `multiple` times that of A, or return "" if there is no such factor."""
    if multiple is None:
        return ""
    if math.isclose(multiple, -1, rel_tol=0.01):
        return "a flipped sign"
    inverse = f" (1/{1 / multiple:.3g})" if 0 < multiple < 0.6 else ""
    digits = 3 if abs(multiple - 1) > 0.05 else 5
    return f"a constant factor: in `{labels[1]}` it is {multiple:.{digits}g} times{inverse} that in `{labels[0]}`"


def _likeness(a: Floats, b: Floats, labels: tuple[str, str], absent: str) -> tuple[str, float | None]:
    """Say what the difference of two sketches looks like, and give its constant factor if it has one.

    `absent` is the phrase for a run in which the sketch is all zeros.
    """
    for label, values in zip(labels, (a, b)):
        if not np.isfinite(values).all():
            return f"in `{label}` it is NaN or infinite", None
    for label, values in zip(labels, (a, b)):
        if not values.any():
            return f"in `{label}` {absent}", None
    multiple = factor(a, b)
    return _describe_factor(multiple, labels), multiple


def _of_tensors(
    pair: StepPair, stage: Stage, noun: str, rows: Rows, distances: TensorDistances, **fields: Any
) -> Difference:
    """Build a difference in the tensors at `rows`, of which the first is named. `fields` go to `Difference`."""
    names = [pair.a.infos[row].name for row in rows]
    size = overall(distances.distance[rows], distances.scale[rows])
    tolerance = overall(distances.allowed[rows], distances.scale[rows])
    what = f"{noun} `{names[0]}`{and_others(len(names))}"
    attribute = {"weights": "weights", "gradient": "grads", "update": "changes"}[stage]
    our_norm, their_norm = (float(norms(getattr(tensors, attribute)[rows].ravel())) for tensors in (pair.a, pair.b))
    fields["ratio"] = _ratio(our_norm, their_norm)
    return Difference(pair.step, stage, tuple(names[:MOST_NAMES]), what, finite(size), finite(tolerance), **fields)


def _ratio(ours: float, theirs: float) -> float | None:
    """Return B's number over A's, or `None` unless that is finite and positive."""
    if ours * theirs > 0:
        return finite(theirs / ours) or None
    return None


def _worst_first(distances: TensorDistances) -> Rows:
    """Return the rows that differ by more than is allowed, with the largest relative difference first."""
    rows = distances.exceeding_rows
    relative = ratios(distances.distance, distances.scale)[rows]
    coarse = np.minimum(relative, 1).round(1)  # so tensors that differ about equally keep their order
    return rows[np.argsort(-coarse, kind="stable")]


def in_weights(pair: StepPair, distances: TensorDistances, is_start: bool) -> Difference:
    """Describe weights that differ before an update. `is_start` is true at the runs' first common step."""
    rows = _worst_first(distances)
    likeness, multiple = _likeness(pair.a.weights[rows], pair.b.weights[rows], pair.labels, "it is all zeros")
    advice = "the earlier updates do not account for it, so it was changed between two of them"
    if is_start:
        advice = "they start from different weights"
        ours, theirs = (update.file.header for update in pair.updates)
        seeds = [header.seed if header.torch_seed is None else header.torch_seed for header in (ours, theirs)]
        if None in seeds:
            advice += "; if those are random, record both runs with the same `--seed N`"
        elif seeds[0] != seeds[1]:
            advice += f"; the seed is {seeds[0]} in `{pair.labels[0]}` and {seeds[1]} in `{pair.labels[1]}`"
    about = {"likeness": likeness, "factor": multiple, "lines": pair.backward_lines, "help": advice}
    return _of_tensors(pair, "weights", "the values of", rows, distances, **about)


def in_unmatched_tensors(pair: StepPair, infos: list[fmt.TensorInfo], side: int) -> Difference:
    """Describe tensors that one run trains and the other does not have. `side` is 0 if A trains them, else 1."""
    shape = "x".join(map(str, infos[0].shape)) or "scalar"
    return Difference(
        pair.step,
        "weights",
        tuple(info.name for info in infos[:MOST_NAMES]),
        f"`{infos[0].name}` ({shape}){and_others(len(infos))}",
        likeness=f"`{pair.labels[side]}` trains it, and `{pair.labels[1 - side]}` has no such tensor",
        lines=lines_of(*(update.step_line() for update in pair.updates)),
    )


def _same_so_far(forward: ForwardComparison, calls: int | None = None) -> str:
    """List what agreed before the difference, as in "the weights, the batch, 3 module calls".

    `calls` counts the module calls that agreed. `None` stands for all that were compared.
    """
    if calls is None:
        calls = len({id(values.calls[0]) for values in forward.value_pairs if values.side == "outputs"})
    agreed = ["the weights"]
    if any(values.is_data for values in forward.value_pairs):
        agreed.append("the batch")
    if calls:
        agreed.append(plural(calls, "module call"))
    return ", ".join(agreed)


def in_forward(
    pair: StepPair, forward: ForwardComparison, values: ValuePair, calls: int, tolerance: float
) -> Difference:
    """Describe a module's input or output that differs, after `calls` module calls that agreed.

    Its stage is `data` for an input from outside the model, `loss` for any scalar output (which is taken for a loss),
    and otherwise `forward`.
    """
    ours, theirs = values.calls
    stage: Stage = "data" if values.is_data else "forward"
    if values.side == "outputs" and not values.shapes[0]:
        stage = "loss"
    if values.side == "inputs" and ours.parent:  # the calling module computed it
        names = [ours.parent.info.name, ours.info.name]
        owners = ours.parent, theirs.parent or theirs
    else:
        names = ["labels" if ours.info.name == fmt.LABELS else ours.info.name]
        owners = ours, theirs
    caller = owners[0].parent
    while caller and len(names) < MOST_NAMES:
        names.append(caller.info.name)
        caller = caller.parent
    return Difference(
        pair.step,
        stage,
        tuple(names),
        what=_name_of_value(values),
        size=None if values.is_by_digest else finite(values.size),
        tolerance=tolerance,
        likeness=_likeness_of_value(values, pair.labels),
        factor=values.factor,
        lines=lines_of(ours.line, theirs.line),
        settings=() if stage == "data" else _changed_attributes(owners[0].info, owners[1].info),
        same_so_far="the weights" if stage == "data" else _same_so_far(forward, calls),
        help=_advice_on_randomness(values),
        ratio=_ratio(1.0, values.factor or 0.0),
    )


def _name_of_value(values: ValuePair) -> str:
    """Name an input or output, as in "input 2 of `model.head`"."""
    call = values.calls[0]
    noun = "output" if values.side == "outputs" else "input"
    if call.info.name == fmt.LABELS:
        return "the labels"
    if values.keyword:
        return f"the input `{values.keyword}` of `{call.info.name}`"
    if len(getattr(call.raw, values.side)) > 1:
        return f"{noun} {values.position + 1} of `{call.info.name}`"
    return f"the {noun} of `{call.info.name}`"


def _likeness_of_value(values: ValuePair, labels: tuple[str, str]) -> str:
    """Say what the difference of an input or output looks like, or return "" if nothing marks it out."""
    if values.is_by_digest:
        return "other values, of which there are so few that only a digest was recorded"
    if values.size != math.inf:
        return _describe_factor(values.factor, labels)
    if values.shapes[0] == values.shapes[1] or values.is_pooled:
        return "in one run it is NaN or infinite"
    shapes = [f"{'x'.join(map(str, shape))} in `{label}`" for shape, label in zip(values.shapes, labels)]
    return f"another shape: {', '.join(shapes)}"


def _changed_attributes(a: fmt.ModuleInfo, b: fmt.ModuleInfo) -> tuple[Setting, ...]:
    """Return the attributes that both modules have with different values. Their class counts as one."""
    ours, theirs = (dict(info.attributes) | {"class": info.kind} for info in (a, b))
    return _settings(
        {key: (value, theirs[key]) for key, value in ours.items() if differ(value, theirs.get(key, value))}
    )


def _advice_on_randomness(values: ValuePair) -> str:
    """Explain the differing output of a module such as `Dropout`, if it is set up alike in both runs."""
    ours, theirs = (call.info for call in values.calls)
    if values.side != "outputs" or not any(word in ours.kind for word in _RANDOM_MODULES):
        return ""
    attributes = dict(theirs.attributes)
    if any(differ(value, attributes.get(key, value)) for key, value in ours.attributes):
        return ""
    return "it draws random numbers, which agree only with the same seed, earlier draws and batch shape"


def in_loss(
    pair: StepPair, forward: ForwardComparison, distances: TensorDistances, size: float, tolerance: float
) -> Difference:
    """Describe a loss that differs by the relative `size`, and name the summand (*term*) that differs if there is one.

    Both runs must have a loss. `distances` are those of the gradients. A constant factor is reported only if the
    gradients show it too.
    """
    our_loss, their_loss = (update.loss or 0.0 for update in pair.updates)
    has_gradient = distances.scale > 0
    multiple = factor(pair.a.grads[has_gradient], pair.b.grads[has_gradient])
    if not (multiple and our_loss and math.isclose(multiple, their_loss / our_loss, rel_tol=0.05)):
        multiple = None
    likeness = _describe_factor(multiple, pair.labels)
    lines = pair.backward_lines
    advice = "check the labels and the formula"
    our_terms, their_terms = map(terms_of, pair.updates)
    if changed_split := _changed_split(*pair.updates):
        advice = "check the weight of each part: the mean of means over unequal parts is not the mean of the whole"
    elif terms := differing_term(our_terms, their_terms, tolerance):
        likeness = _describe_term(terms, pair.labels)
        lines = lines_of(*(term and term.line for term in terms))
        advice = "check that term's formula and its weight"
    elif len(our_terms) == len(their_terms) == 1 and multiple is None:
        lines = lines_of(our_terms[0].line, their_terms[0].line)
    if size == math.inf:
        label = pair.labels[1] if math.isfinite(our_loss) else pair.labels[0]
        likeness = f"in `{label}` it is NaN or infinite"
    return Difference(
        pair.step,
        stage="loss",
        names=("loss",),
        what="the loss",
        size=finite(size),
        tolerance=tolerance,
        likeness=likeness,
        factor=multiple,
        lines=lines if any(lines) else pair.backward_lines,
        settings=_settings({"loss": (our_loss, their_loss), **changed_split}),
        same_so_far=_same_so_far(forward),
        help=advice,
        ratio=_ratio(our_loss, their_loss),
    )


def _changed_split(a: Update, b: Update) -> dict[str, tuple[int, int]]:
    """Return the two runs' numbers of backward passes per rank, and of ranks, leaving out what is equal."""
    counts = {
        "backward passes": (len(a.frame.passes), len(b.frame.passes)),
        "ranks": (len(a.rank_steps), len(b.rank_steps)),
    }
    return {name: (ours, theirs) for name, (ours, theirs) in counts.items() if ours != theirs}


def _describe_term(both: tuple[LoadedTerm | None, LoadedTerm | None], labels: tuple[str, str]) -> str:
    """Say how one term of the loss differs, or that only one run has it."""
    ours, theirs = both
    term = theirs or ours
    assert term is not None
    name = f"the term at {term.line.file}:{term.line.line}" if term.line.file else f"the term from `{term.operation}`"
    if ours is None or theirs is None:
        label = labels[1] if ours is None else labels[0]
        return f"only `{label}` has {name}"
    if ratio := _ratio(ours.norm or 0.0, theirs.norm or 0.0):
        return f"{name} differs: its gradient in `{labels[1]}` is {ratio:.3g} times as large as in `{labels[0]}`"
    return f"{name} differs"


def in_gradient(
    pair: StepPair, forward: ForwardComparison, distances: TensorDistances, previous: StepPair | None, has_loss: bool
) -> Difference:
    """Describe gradients that differ. The tensor nearest to the loss is named, since backward reaches it first.

    `previous` is the step before, which can reveal a missing `zero_grad()`. `has_loss` says that the losses were
    compared.
    """
    order = forward.order()
    ranked = sorted(
        distances.exceeding_rows.tolist(), key=lambda row: (order.get(module_of(pair.a.infos[row].name), 0), row)
    )
    rows = np.array(ranked[::-1], np.intp)
    ours, theirs = pair.a.grads[rows], pair.b.grads[rows]
    likeness, multiple = _likeness(ours, theirs, pair.labels, "it gets no gradient, or only zeros")
    if previous and (previous.a.infos, previous.b.infos) == (pair.a.infos, pair.b.infos):
        for label, extra, old in zip(pair.labels, (ours - theirs, theirs - ours), (previous.a, previous.b)):
            if norms((extra - old.grads[rows]).ravel()) < 0.01 * norms(extra.ravel()):
                likeness, multiple = f"in `{label}` the last step's gradient is added to it", None
    if not likeness and len(rows) > 1:
        likeness = _likeness(ours[0], theirs[0], pair.labels, "it gets no gradient, or only zeros")[0]
        likeness = likeness and f"for the first of them, {likeness}"
    about = {"lines": pair.backward_lines, "same_so_far": _same_so_far(forward) + (", the loss" if has_loss else "")}
    return _of_tensors(
        pair, "gradient", "the gradient of", rows, distances, likeness=likeness, factor=multiple, **about
    )


def in_update(pair: StepPair, distances: TensorDistances) -> Difference:
    """Describe a change of weights that differs though the gradients agree, with the optimizer's differing options."""
    rows = _worst_first(distances)
    likeness, multiple = _likeness(pair.a.changes[rows], pair.b.changes[rows], pair.labels, "it does not train")
    groups = pair.a.groups[rows[0]], pair.b.groups[rows[0]]
    our_group, their_group = groups
    changed = changed_options(our_group, their_group)
    advice = ""
    if our_group and their_group:  # a tensor that is updated by hand has no parameter group
        if our_group.optimizer != their_group.optimizer:
            changed = {"optimizer": (our_group.optimizer, their_group.optimizer), **changed}
        if not changed and multiple is None:
            advice = "the optimizer's options agree, so its state or its code differs"
        our_count, their_count = (update.frame.age for update in pair.updates)
        if our_count is not None and their_count is not None and our_count != their_count:
            changed["steps in its state"] = our_count, their_count
    if multiple and list(changed) == ["lr"]:
        likeness = likeness.replace("a constant factor", "another learning rate")
    return _of_tensors(
        pair,
        "update",
        "the change of",
        rows,
        distances,
        likeness=likeness,
        factor=multiple,
        lines=lines_of(*(update.step_line(group) for update, group in zip(pair.updates, groups))),
        settings=_settings(changed),
        same_so_far="the weights, the gradient",
        help=advice,
    )
