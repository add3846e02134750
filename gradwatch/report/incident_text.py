"""This module puts incidents into words, for the console and the page alike.

An *incident* is a sudden spike, NaN or infinity in the loss or in the gradient's norm.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from gradwatch.model.report import Incident, ReportData
from gradwatch.report import wording
from gradwatch.report.curves import figure

_MOST_NAMED = 3
_WIDTH = 80


def title(incident: Incident) -> str:
    """Name the incident, as in "spike at step 400"."""
    kind = "spike" if incident.kind == "spike" else "NaN or infinity"
    ranks = f" on {wording.rank_phrase(wording.spans(incident.ranks))}" if incident.ranks else ""
    return f"{kind} at step {incident.step:,}{ranks}"


def course(incident: Incident) -> str:
    """Say what the loss or the gradient did, as far as that has been seen."""
    subject = "the loss" if incident.quantity == "loss" else "the gradient's norm"
    subject += f" of `{incident.model}`" if incident.model else ""
    before = "" if incident.usual is None else f" from {figure(incident.usual)}"
    if incident.value is None:  # it was not finite
        parts = [f"{subject} went{before} to NaN or infinity" if before else f"{subject} was NaN or infinite"]
    else:
        parts = [f"{subject} went{before} to {figure(incident.value)}"]
        if incident.nonfinite_from:
            parts.append(f"was followed by NaN or infinity at step {incident.nonfinite_from:,}")
    if incident.back_at:
        parts.append(f"was back at step {incident.back_at:,}")
    elif incident.seen_until > incident.step:
        parts.append(f"was not back by step {incident.seen_until:,}")
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])}, and {parts[-1]}"


def details(incident: Incident, root: str) -> Iterator[tuple[str, str]]:
    """Yield what is known of the cause, as labels and phrases: the layer, the samples, the batch and the saved file."""
    if incident.layer and incident.growth:
        factor = float(f"{incident.growth:.2g}")
        shown = f"{factor:,.0f}" if factor < 1e9 else f"{factor:.1e}"
        yield "layer", f"the gradient of `{incident.layer}` grew most, about {shown} times"
    if incident.samples:
        yield "samples", _samples(incident, root)
    if incident.kind == "nonfinite" and incident.is_batch_finite is not None:
        yield "batch", "it was finite as loaded" if incident.is_batch_finite else "it held NaN or infinity as loaded"
    if incident.capture:
        yield "saved", wording.relative(incident.capture, root)


def _samples(incident: Incident, root: str) -> str:
    """Name the suspect rows of the batch, with the reason for suspecting the first.

    Where `ranked_by` is empty the rows could not be ranked, and the batch's first rows are listed without a reason.
    """
    first, *others = incident.samples[:_MOST_NAMED]
    if incident.share is not None:
        reason = f"{min(incident.share, 0.999):.1%} of the gradient"
    else:
        reasons = {"gradient": "its gradient is not finite", "nonfinite": "it holds NaN or infinity"}
        reason = reasons.get(incident.ranked_by, "its values lie furthest from earlier batches'")
    numbers = ", ".join([f"{first} ({reason})" if incident.ranked_by else str(first), *map(str, others)])
    phrase = f"{'rows' if others else 'row'} {numbers}"
    if not incident.ranked_by and len(incident.samples) > _MOST_NAMED:
        phrase += " and more"
    where = f" from {wording.place(incident.loaded_at, root)}" if incident.loaded_at.file else ""
    phrase += f" of `{incident.dataset}`, in the batch{where}" if incident.dataset else f" of the batch{where}"
    if incident.ranked_by and incident.may_be_reordered:
        phrase += ", if `collate_fn` keeps their order"
    return phrase if incident.stands_out or not incident.ranked_by else f"none stands out; a guess is {phrase}"


def live_lines(incident: Incident, root: str) -> str:
    """Return the incident as plain text. It needs no rich, so nothing heavy is imported in the middle of training."""
    heads = [("gradwatch: ", f"{title(incident)}: {course(incident)}", 2)]
    heads += [(f"  {label:9}", phrase, 11) for label, phrase in details(incident, root)]
    wrapped = (
        textwrap.fill(
            wording.printable(phrase),
            _WIDTH,
            initial_indent=head,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for head, phrase, indent in heads
    )
    return "\n".join(wrapped) + "\n"


def more(report: ReportData, shown: int) -> str:
    """Count the incidents that are not among the first `shown`, or return an empty string."""
    rest = len(report.incidents[shown:]) + report.incidents_omitted
    return f"and {wording.plural(rest, 'more incident')}" if rest else ""
