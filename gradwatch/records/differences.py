"""This module builds the `Difference` that describes where two runs first differ, once `judge.py` has found it.

The `in_...` functions cover the stages from the weights to the update, and `evaluations_and_saves.py` describes the
later ones. Each function names the tensors or the module, says what the difference looks like, such as a constant
factor, and gives the source lines in both runs. All this is part of `gradwatch compare`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.forward import ForwardComparison, ValuePair
from gradwatch.records.result import Difference, Setting, SourceLine, Stage
from gradwatch.records.runs import Floats, Rows, Tensors, Update, norms
from gradwatch.records.secrets import is_digest
from gradwatch.records.terms import LoadedTerm, differing_term, terms_of
from gradwatch.records.tolerance import TensorDistances, changed_options, differ, factor, overall, ratios
from gradwatch.report.wording import plural

MOST_NAMES = 50
_RANDOM = ("Dropout", "DropPath", "StochasticDepth", "RReLU")


@dataclass
class StepPair:
    """One step is taken from both runs. Row `i` of the tensors `a` is matched with row `i` of `b`."""

    step: int
    labels: tuple[str, str]
    updates: tuple[Update, Update]
    a: Tensors
    b: Tensors

    @property
    def renamed(self) -> dict[str, str]:
        """Give B's name for each of A's modules that holds a tensor."""
        names: dict[str, str] = {}
        for ours, other in zip(self.a.infos, self.b.infos):
            names.setdefault(module_of(ours.name), module_of(other.name))
        return names

    @property
    def backward_lines(self) -> tuple[SourceLine | None, SourceLine | None]:
        return lines_of(*(update.backward_line for update in self.updates))


def module_of(name: str) -> str:
    """Return the name of the module that directly holds the tensor of this name."""
    return name.rpartition(".")[0] or name


def lines_of(*lines: fmt.Line | None) -> tuple[SourceLine | None, SourceLine | None]:
    """Turn a recorded line of each run into the result's form, with `None` where it is unknown."""
    ours, other = (SourceLine(line.file, line.line, line.source) if line and line.file else None for line in lines)
    return ours, other


def and_others(count: int) -> str:
    """Return the words that follow the first name of `count` tensors, as in " and 3 other tensors"."""
    return f" and {plural(count - 1, 'other tensor')}" if count > 1 else ""


def finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def _settings(changed: Mapping[str, tuple[fmt.Plain, fmt.Plain]]) -> tuple[Setting, ...]:
    """Format each changed option, with its value in both runs."""

    def shown(value: fmt.Plain) -> str:
        return f"{value:.7g}" if isinstance(value, float) else str(value) if is_digest(value) else repr(value)

    return tuple(Setting(name, (shown(ours), shown(other))) for name, (ours, other) in changed.items())


def _describe_factor(times: float | None, labels: tuple[str, str]) -> str:
    """Say that B's value is `times` that of A, or return "" if there is no such factor."""
    if times is None:
        return ""
    if math.isclose(times, -1, rel_tol=0.01):
        return "a flipped sign"
    inverse = f" (1/{1 / times:.3g})" if 0 < times < 0.6 else ""
    digits = 3 if abs(times - 1) > 0.05 else 5
    return f"a constant factor: in `{labels[1]}` it is {times:.{digits}g} times{inverse} that in `{labels[0]}`"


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
    times = factor(a, b)
    return _describe_factor(times, labels), times


def _of_tensors(pair: StepPair, stage: Stage, noun: str, rows: Rows, apart: TensorDistances, **more: Any) -> Difference:
    """Build a difference in the tensors at `rows`, of which the first is named. `more` holds further fields."""
    names = [pair.a.infos[row].name for row in rows]
    size = overall(apart.distance[rows], apart.scale[rows])
    tolerance = overall(apart.allowed[rows], apart.scale[rows])
    what = f"{noun} `{names[0]}`{and_others(len(names))}"
    part = {"weights": "weights", "gradient": "grads", "update": "changes"}[stage]
    more["ratio"] = _ratio(*(float(norms(getattr(tensors, part)[rows].ravel())) for tensors in (pair.a, pair.b)))
    return Difference(pair.step, stage, tuple(names[:MOST_NAMES]), what, finite(size), finite(tolerance), **more)


def _ratio(ours: float, theirs: float) -> float | None:
    """Return B's number over A's, or `None` unless that is finite and positive."""
    return finite(theirs / ours) or None if ours * theirs > 0 else None


def _worst_first(apart: TensorDistances) -> Rows:
    """Return the rows that differ by more than is allowed, with the largest relative difference first."""
    rows = apart.exceeding_rows
    return rows[np.argsort(-np.minimum(ratios(apart.distance, apart.scale)[rows], 1).round(1), kind="stable")]


def in_weights(pair: StepPair, apart: TensorDistances, is_start: bool) -> Difference:
    """Describe weights that differ before an update. `is_start` is true at the runs' first common step."""
    rows = _worst_first(apart)
    likeness, times = _likeness(pair.a.weights[rows], pair.b.weights[rows], pair.labels, "it is all zeros")
    advice = "the earlier updates do not account for it, so it was changed between two of them"
    if is_start:
        advice = "they start from different weights"
        ours, theirs = (update.rank_steps[0][0].header for update in pair.updates)
        seeds = [header.seed if header.torch_seed is None else header.torch_seed for header in (ours, theirs)]
        if None in seeds:
            advice += "; if those are random, record both runs with the same `--seed N`"
        elif seeds[0] != seeds[1]:
            advice += f"; the seed is {seeds[0]} in `{pair.labels[0]}` and {seeds[1]} in `{pair.labels[1]}`"
    about = {"likeness": likeness, "factor": times, "lines": pair.backward_lines, "help": advice}
    return _of_tensors(pair, "weights", "the values of", rows, apart, **about)


def in_tensors(pair: StepPair, infos: list[fmt.TensorInfo], side: int) -> Difference:
    """Describe tensors that the run at `side` trains, and the other run does not have."""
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
    """List what was compared and agreed before the difference, as in "the weights, the batch, 3 module calls"."""
    has_data = any(value_pair.is_data for value_pair in forward.value_pairs)
    calls = (
        len({id(pair.calls[0]) for pair in forward.value_pairs if pair.side == "outputs"}) if calls is None else calls
    )
    return ", ".join(
        ["the weights", *(["the batch"] if has_data else []), *([plural(calls, "module call")] if calls else [])]
    )


def in_forward(
    pair: StepPair, forward: ForwardComparison, values: ValuePair, calls: int, tolerance: float
) -> Difference:
    """Describe a module's input or output that differs, after `calls` module calls that agreed.

    Its stage is `data` for an input from outside the model, `loss` for a scalar output, and otherwise `forward`.
    """
    ours, theirs = values.calls
    stage: Stage = "data" if values.is_data else "forward"
    if values.side == "outputs" and not values.shapes[0]:
        stage = "loss"
    names, owners = ["labels" if ours.info.name == fmt.LABELS else ours.info.name], (ours, theirs)
    if values.side == "inputs" and ours.parent:  # the calling module computed it
        names, owners = [ours.parent.info.name, ours.info.name], (ours.parent, theirs.parent or theirs)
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
    call, noun = values.calls[0], "output" if values.side == "outputs" else "input"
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
    if values.side != "outputs" or not any(word in ours.kind for word in _RANDOM):
        return ""
    attributes = dict(theirs.attributes)
    if any(differ(value, attributes.get(key, value)) for key, value in ours.attributes):
        return ""
    return "it draws random numbers, which agree only with the same seed, earlier draws and batch shape"


def in_loss(
    pair: StepPair, forward: ForwardComparison, apart: TensorDistances, size: float, tolerance: float
) -> Difference:
    """Describe a loss that differs though the module calls agree, and name the term that differs if there is one."""
    first, other = (update.loss or 0.0 for update in pair.updates)
    times = factor(pair.a.grads[apart.scale > 0], pair.b.grads[apart.scale > 0])
    times = times if times and first and math.isclose(times, other / first, rel_tol=0.05) else None
    counts = [(len(update.rank_steps[0][1].passes), len(update.rank_steps)) for update in pair.updates]
    changed: dict[str, tuple[fmt.Plain, fmt.Plain]] = {"loss": (first, other)}
    changed |= {name: both for name, both in zip(("backward passes", "ranks"), zip(*counts)) if both[0] != both[1]}
    advice = "check the labels and the formula"
    if counts[0] != counts[1]:
        advice = "check the weight of each part: the mean of means over unequal parts is not the mean of the whole"
    likeness, lines = _describe_factor(times, pair.labels), pair.backward_lines
    ours, theirs = map(terms_of, pair.updates)
    if counts[0] == counts[1] and (both := differing_term(ours, theirs, tolerance)):
        likeness, lines = _of_term(both, pair.labels), lines_of(*(term and term.line for term in both))
        advice = "check that term's formula and its weight"
    elif counts[0] == counts[1] and len(ours) == len(theirs) == 1 and times is None:
        lines = lines_of(ours[0].line, theirs[0].line)
    if size == math.inf:
        likeness = f"in `{pair.labels[math.isfinite(first)]}` it is NaN or infinite"
    return Difference(
        pair.step,
        "loss",
        ("loss",),
        "the loss",
        finite(size),
        tolerance,
        likeness,
        times,
        lines if any(lines) else pair.backward_lines,
        _settings(changed),
        _same_so_far(forward),
        advice,
        ratio=_ratio(first, other),
    )


def _of_term(both: tuple[LoadedTerm | None, LoadedTerm | None], labels: tuple[str, str]) -> str:
    """Say how one term of the loss differs, or that only one run has it."""
    ours, theirs = both
    term = theirs or ours
    assert term is not None
    name = f"the term at {term.line.file}:{term.line.line}" if term.line.file else f"the term from `{term.operation}`"
    if ours is None or theirs is None:
        return f"only `{labels[ours is None]}` has {name}"
    if ratio := _ratio(ours.norm or 0.0, theirs.norm or 0.0):
        return f"{name} differs: its gradient in `{labels[1]}` is {ratio:.3g} times as large as in `{labels[0]}`"
    return f"{name} differs"


def in_gradient(
    pair: StepPair, forward: ForwardComparison, apart: TensorDistances, previous: StepPair | None, has_loss: bool
) -> Difference:
    """Describe gradients that differ. The tensor nearest to the loss is named, since backward reaches it first."""
    order = forward.order()
    ranked = sorted(
        apart.exceeding_rows.tolist(), key=lambda row: (order.get(module_of(pair.a.infos[row].name), 0), row)
    )
    rows = np.array(ranked[::-1], np.intp)
    ours, theirs = pair.a.grads[rows], pair.b.grads[rows]
    likeness, times = _likeness(ours, theirs, pair.labels, "it gets no gradient, or only zeros")
    if previous and (previous.a.infos, previous.b.infos) == (pair.a.infos, pair.b.infos):
        for label, extra, old in zip(pair.labels, (ours - theirs, theirs - ours), (previous.a, previous.b)):
            if norms((extra - old.grads[rows]).ravel()) < 0.01 * norms(extra.ravel()):
                likeness, times = f"in `{label}` the last step's gradient is added to it", None
    if not likeness and len(rows) > 1:
        likeness = _likeness(ours[0], theirs[0], pair.labels, "it gets no gradient, or only zeros")[0]
        likeness = likeness and f"for the first of them, {likeness}"
    about = {"lines": pair.backward_lines, "same_so_far": _same_so_far(forward) + (", the loss" if has_loss else "")}
    return _of_tensors(pair, "gradient", "the gradient of", rows, apart, likeness=likeness, factor=times, **about)


def in_update(pair: StepPair, apart: TensorDistances) -> Difference:
    """Describe a change of weights that differs though the gradients agree, with the optimizer's differing options."""
    rows = _worst_first(apart)
    likeness, times = _likeness(pair.a.changes[rows], pair.b.changes[rows], pair.labels, "it does not train")
    groups = pair.a.groups[rows[0]], pair.b.groups[rows[0]]
    changed, advice = changed_options(*groups), ""
    if groups[0] and groups[1]:
        if groups[0].optimizer != groups[1].optimizer:
            changed = {"optimizer": (groups[0].optimizer, groups[1].optimizer), **changed}
        ours, other = (update.rank_steps[0][1].age for update in pair.updates)
        if ours is not None and other is not None and ours != other:
            changed["steps in its state"] = ours, other
        if not changed_options(*groups) and groups[0].optimizer == groups[1].optimizer and times is None:
            advice = "the optimizer's options agree, so its state or its code differs"
    if times and list(changed) == ["lr"]:
        likeness = likeness.replace("a constant factor", "another learning rate")
    return _of_tensors(
        pair,
        "update",
        "the change of",
        rows,
        apart,
        likeness=likeness,
        factor=times,
        lines=lines_of(*(update.step_line(group) for update, group in zip(pair.updates, groups))),
        settings=_settings(changed),
        same_so_far="the weights, the gradient",
        help=advice,
    )
