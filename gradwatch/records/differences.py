"""This module puts a difference into words: which tensors or module, what it is like, and at which lines."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwatch.records import format as fmt
from gradwatch.records.forward import Event, Forward
from gradwatch.records.result import Difference, Setting, SourceLine, Stage
from gradwatch.records.runs import Floats, Rows, Tensors, Update, norms
from gradwatch.records.secrets import is_digest
from gradwatch.records.terms import Term, differing_term, terms_of
from gradwatch.records.tolerance import Excess, changed_options, differ, factor, overall, ratios
from gradwatch.report.wording import plural

MOST_NAMES = 50
_RANDOM = ("Dropout", "DropPath", "StochasticDepth", "RReLU")


@dataclass
class Pair:
    """One step of both runs, with their tensors matched row for row."""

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
            names.setdefault(holder_of(ours.name), holder_of(other.name))
        return names

    @property
    def backward_lines(self) -> tuple[SourceLine | None, SourceLine | None]:
        return lines_of(*(update.backward_line for update in self.updates))


def holder_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def lines_of(*lines: fmt.Line | None) -> tuple[SourceLine | None, SourceLine | None]:
    ours, other = (SourceLine(line.file, line.line, line.source) if line and line.file else None for line in lines)
    return ours, other


def and_others(count: int) -> str:
    """Give what follows the name of the first of so many tensors."""
    return f" and {plural(count - 1, 'other tensor')}" if count > 1 else ""


def finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def _settings(changed: Mapping[str, tuple[fmt.Plain, fmt.Plain]]) -> tuple[Setting, ...]:
    def shown(value: fmt.Plain) -> str:
        return f"{value:.7g}" if isinstance(value, float) else str(value) if is_digest(value) else repr(value)

    return tuple(Setting(name, (shown(ours), shown(other))) for name, (ours, other) in changed.items())


def _multiple(times: float | None, labels: tuple[str, str]) -> str:
    if times is None:
        return ""
    if math.isclose(times, -1, rel_tol=0.01):
        return "a flipped sign"
    inverse = f" (1/{1 / times:.3g})" if 0 < times < 0.6 else ""
    digits = 3 if abs(times - 1) > 0.05 else 5
    return f"a constant factor: in `{labels[1]}` it is {times:.{digits}g} times{inverse} that in `{labels[0]}`"


def _likeness(a: Floats, b: Floats, labels: tuple[str, str], absent: str) -> tuple[str, float | None]:
    for label, values in zip(labels, (a, b)):
        if not np.isfinite(values).all():
            return f"in `{label}` it is NaN or infinite", None
    for label, values in zip(labels, (a, b)):
        if not values.any():
            return f"in `{label}` {absent}", None
    times = factor(a, b)
    return _multiple(times, labels), times


def _of_tensors(pair: Pair, stage: Stage, noun: str, rows: Rows, excess: Excess, **more: Any) -> Difference:
    """`rows` has the most specific first."""
    names = [pair.a.infos[row].name for row in rows]
    size = overall(excess.distance[rows], excess.scale[rows])
    tolerance = overall(excess.allowed[rows], excess.scale[rows])
    what = f"{noun} `{names[0]}`{and_others(len(names))}"
    part = {"weights": "weights", "gradient": "grads", "update": "changes"}[stage]
    more["ratio"] = _ratio(*(float(norms(getattr(tensors, part)[rows].ravel())) for tensors in (pair.a, pair.b)))
    return Difference(pair.step, stage, tuple(names[:MOST_NAMES]), what, finite(size), finite(tolerance), **more)


def _ratio(ours: float, theirs: float) -> float | None:
    return finite(theirs / ours) or None if ours * theirs > 0 else None


def _worst_first(excess: Excess) -> Rows:
    rows = excess.rows
    return rows[np.argsort(-np.minimum(ratios(excess.distance, excess.scale)[rows], 1).round(1), kind="stable")]


def in_weights(pair: Pair, excess: Excess, is_start: bool) -> Difference:
    rows = _worst_first(excess)
    likeness, times = _likeness(pair.a.weights[rows], pair.b.weights[rows], pair.labels, "it is all zeros")
    advice = "the earlier updates do not account for it, so it was changed between two of them"
    if is_start:
        advice = "they start from different weights"
        ours, theirs = (update.parts[0][0].header for update in pair.updates)
        seeds = [header.seed if header.torch_seed is None else header.torch_seed for header in (ours, theirs)]
        if None in seeds:
            advice += "; if those are random, record both runs with the same `--seed N`"
        elif seeds[0] != seeds[1]:
            advice += f"; the seed is {seeds[0]} in `{pair.labels[0]}` and {seeds[1]} in `{pair.labels[1]}`"
    about = {"likeness": likeness, "factor": times, "lines": pair.backward_lines, "help": advice}
    return _of_tensors(pair, "weights", "the values of", rows, excess, **about)


def in_tensors(pair: Pair, infos: list[fmt.TensorInfo], side: int) -> Difference:
    """One run trains tensors that the other does not have."""
    shape = "x".join(map(str, infos[0].shape)) or "scalar"
    return Difference(
        pair.step,
        "weights",
        tuple(info.name for info in infos[:MOST_NAMES]),
        f"`{infos[0].name}` ({shape}){and_others(len(infos))}",
        likeness=f"`{pair.labels[side]}` trains it, and `{pair.labels[1 - side]}` has no such tensor",
        lines=lines_of(*(update.step_line() for update in pair.updates)),
    )


def _so_far(forward: Forward, calls: int | None = None) -> str:
    """What was compared, and no more."""
    has_data = any(event.is_data for event in forward.events)
    calls = len({id(pair.calls[0]) for pair in forward.events if pair.side == "outputs"}) if calls is None else calls
    return ", ".join(
        ["the weights", *(["the batch"] if has_data else []), *([plural(calls, "module call")] if calls else [])]
    )


def in_forward(pair: Pair, forward: Forward, event: Event, calls: int, tolerance: float) -> Difference:
    first, other = event.calls
    name, stage, advice, so_far = first.info.name, "forward", "", _so_far(forward, calls)
    which = f" {event.position + 1}" if len(getattr(first.raw, event.side)) > 1 else ""
    names, owners = [name], (first, other)
    if event.side == "outputs":
        what = f"output{which} of `{name}`" if which else f"the output of `{name}`"
        stage = "forward" if event.shapes[0] else "loss"
        attributes = dict(other.info.attributes)
        is_set_alike = not any(differ(value, attributes.get(key, value)) for key, value in first.info.attributes)
        if any(word in first.info.kind for word in _RANDOM) and is_set_alike:
            advice = "it draws random numbers, which agree only with the same seed, earlier draws and batch shape"
    else:
        what = f"input{which} of `{name}`" if which else f"the input of `{name}`"
        if event.keyword:
            what = f"the input `{event.keyword}` of `{name}`"
        if name == fmt.LABELS:
            what, names = "the labels", ["labels"]
        if event.is_data:
            stage, so_far = "data", "the weights"
        elif first.parent:  # the caller computed it
            names, owners = [first.parent.info.name, name], (first.parent, other.parent or other)
    caller = owners[0].parent
    while caller and len(names) < MOST_NAMES:
        names.append(caller.info.name)
        caller = caller.parent
    ours, theirs = (dict(call.info.attributes, **{"class": call.info.kind}) for call in owners)
    changed = {key: (value, theirs[key]) for key, value in ours.items() if differ(value, theirs.get(key, value))}
    likeness = _multiple(event.factor, pair.labels)
    if event.is_by_digest:
        likeness = "other values, of which there are so few that only a digest was recorded"
    elif event.size == math.inf:
        shapes = [f"{'x'.join(map(str, shape))} in `{label}`" for shape, label in zip(event.shapes, pair.labels)]
        is_reshaped = event.shapes[0] != event.shapes[1] and not event.is_pooled
        likeness = f"another shape: {', '.join(shapes)}" if is_reshaped else "in one run it is NaN or infinite"
    return Difference(
        pair.step,
        stage,  # type: ignore[arg-type]
        tuple(names),
        what,
        None if event.is_by_digest else finite(event.size),
        tolerance,
        likeness,
        event.factor,
        lines_of(first.line, other.line),
        () if stage == "data" else _settings(changed),
        so_far,
        advice,
        ratio=_ratio(1.0, event.factor or 0.0),
    )


def in_loss(pair: Pair, forward: Forward, excess: Excess, size: float, tolerance: float) -> Difference:
    first, other = (update.loss or 0.0 for update in pair.updates)
    times = factor(pair.a.grads[excess.scale > 0], pair.b.grads[excess.scale > 0])
    times = times if times and first and math.isclose(times, other / first, rel_tol=0.05) else None
    counts = [(len(update.parts[0][1].passes), len(update.parts)) for update in pair.updates]
    changed: dict[str, tuple[fmt.Plain, fmt.Plain]] = {"loss": (first, other)}
    changed |= {name: both for name, both in zip(("backward passes", "ranks"), zip(*counts)) if both[0] != both[1]}
    advice = "check the labels and the formula"
    if counts[0] != counts[1]:
        advice = "check the weight of each part: the mean of means over unequal parts is not the mean of the whole"
    likeness, lines = _multiple(times, pair.labels), pair.backward_lines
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
        _so_far(forward),
        advice,
        ratio=_ratio(first, other),
    )


def _of_term(both: tuple[Term | None, Term | None], labels: tuple[str, str]) -> str:
    ours, theirs = both
    term = theirs or ours
    assert term is not None
    name = f"the term at {term.line.file}:{term.line.line}" if term.line.file else f"the term from `{term.operation}`"
    if ours is None or theirs is None:
        return f"only `{labels[ours is None]}` has {name}"
    if ratio := _ratio(ours.norm or 0.0, theirs.norm or 0.0):
        return f"{name} differs: its gradient in `{labels[1]}` is {ratio:.3g} times as large as in `{labels[0]}`"
    return f"{name} differs"


def in_gradient(pair: Pair, forward: Forward, excess: Excess, previous: Pair | None, has_loss: bool) -> Difference:
    """The tensor nearest to the loss comes first, since backward reaches it first."""
    order = forward.order()
    ranked = sorted(excess.rows.tolist(), key=lambda row: (order.get(holder_of(pair.a.infos[row].name), 0), row))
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
    about = {"lines": pair.backward_lines, "same_so_far": _so_far(forward) + (", the loss" if has_loss else "")}
    return _of_tensors(pair, "gradient", "the gradient of", rows, excess, likeness=likeness, factor=times, **about)


def in_update(pair: Pair, excess: Excess) -> Difference:
    rows = _worst_first(excess)
    likeness, times = _likeness(pair.a.changes[rows], pair.b.changes[rows], pair.labels, "it does not train")
    groups = pair.a.groups[rows[0]], pair.b.groups[rows[0]]
    changed, advice = changed_options(*groups), ""
    if groups[0] and groups[1]:
        if groups[0].optimizer != groups[1].optimizer:
            changed = {"optimizer": (groups[0].optimizer, groups[1].optimizer), **changed}
        ours, other = (update.parts[0][1].age for update in pair.updates)
        if ours is not None and other is not None and ours != other:
            changed["steps in its state"] = ours, other
        if not changed_options(*groups) and groups[0].optimizer == groups[1].optimizer and times is None:
            advice = "the optimizer's options agree, so its state or its code differs"
    if times and list(changed) == ["lr"]:
        likeness = likeness.replace("a constant factor", "another rate")
    return _of_tensors(
        pair,
        "update",
        "the change of",
        rows,
        excess,
        likeness=likeness,
        factor=times,
        lines=lines_of(*(update.step_line(group) for update, group in zip(pair.updates, groups))),
        settings=_settings(changed),
        same_so_far="the weights, the gradient",
        help=advice,
    )
