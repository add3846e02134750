"""This module follows up an *incident*: a sudden spike, NaN or infinity in the loss or in the gradient's norm.

`ledger/incidents.py` detects a jump in one `Gauge` (the recent values of a loss or a norm), follows it as an `Episode`,
and calls back here. This module then gathers the evidence, which is the suspect samples and the layer whose gradient
grew most. Under `--capture` it has the step saved for replay. An episode whose values stay at the new level is no
incident, and the others become the report's incidents.
"""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from gradwatch.ledger.incidents import Episode, Gauge
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.errors import UsageError
from gradwatch.model.report import Incident
from gradwatch.model.subjects import Leaf
from gradwatch.run.compose import locate
from gradwatch.run.launcher import given_rank

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

MOST_CAPTURES = 3
_BASELINE_MEASUREMENTS = 3
"""A tensor's usual gradient norm is the largest of its last this many measurements before the incident."""


class FlightRecorder:
    """Each watch has one of these. It calls `on_news` when an incident is ready to be announced."""

    def __init__(self, ledger: Ledger, folder: str | None, on_news: Callable[[], None]) -> None:
        """With a `folder`, the first few incidents are saved there."""
        self.unannounced: list[Episode] = []
        self._ledger = ledger
        self._folder = folder
        self._on_news = on_news
        self._observer: Observer | None = None
        ledger.incidents.on_jump = self._on_jump
        ledger.incidents.on_update = self._on_update
        ledger.incidents.on_verdict = self._on_verdict

    def attach(self, observer: Observer) -> None:
        self._observer = observer
        if self._folder:
            from gradwatch.observe.capture import Capture

            observer.capture = observer.probes.add(Capture(observer))

    def detach(self) -> None:
        self._observer = None

    def _on_jump(self, episode: Episode) -> None:
        """Note the suspect samples of an episode that has just begun, and ask for its step to be saved."""
        if not (observer := self._observer):
            return
        from gradwatch.run.sample_ranking import rank_samples  # it needs NumPy, which torch has loaded by now

        episode.suspects = rank_samples(observer.suspect_rows.evidence(episode.passes))
        saved = sum(bool(other.capture) for other in self._ledger.incidents.episodes)
        if observer.capture and self._folder and saved < MOST_CAPTURES:

            def failed(error: OSError) -> None:
                episode.capture = ""
                observer.watch.unchecked(
                    f"step {episode.step:,} could not be captured: {error.strerror}", print_now=True
                )

            episode.capture = _unused_path(self._folder, episode.step)
            observer.capture.request(episode.capture, episode.step, failed)

    def _on_update(self, episode: Episode, gauge: Gauge, norm: float) -> None:
        """Find the layer whose gradient grew most, now that the episode's update is about to be applied."""
        if self._observer and math.isfinite(norm) and (usual := gauge.usual()):
            now = self._observer.suspect_rows.norms(gauge.leaves, self._ledger.squares)
            before = {leaf: self._earlier_norm(leaf, episode.step) for leaf in now}
            episode.growth = _largest_growth(before, now, norm / usual)
        if episode in self.unannounced:
            self._on_news()

    def _earlier_norm(self, leaf: Leaf, step: int) -> float:
        """Return a tensor's usual gradient norm before `step`, or 0 if none was measured."""
        figures = self._ledger.parameters.figures.get(leaf)
        if not figures:
            return 0.0
        norms = [norm for update, norm, _ in figures.points if figures.steps.get(update, 0) < step]
        return max((norm for norm in norms[-_BASELINE_MEASUREMENTS:] if norm and math.isfinite(norm)), default=0.0)

    def _on_verdict(self, episode: Episode) -> None:
        """Queue an episode that proved to be an incident, or else delete its capture."""
        if episode.is_certain:
            self.unannounced.append(episode)
            self._on_news()
        elif episode.capture:  # it was a new level, and no incident
            with suppress(OSError):
                os.remove(episode.capture)

    def take_unannounced(self, is_urgent: bool) -> list[Incident]:
        """Take incidents off the queue of those to be announced, and return them.

        Unless `is_urgent`, an incident stays queued until its update or a later backward pass has been seen, so that it
        can name the layer.
        """
        ledger = self._ledger
        ready = [
            episode
            for episode in self.unannounced
            if is_urgent or episode.has_update or ledger.backwards > episode.passes[-1]
        ]
        self.unannounced = [episode for episode in self.unannounced if episode not in ready]
        return list(map(_incident, ready))

    def incidents(self, is_final: bool) -> list[Incident]:
        """Return all incidents so far, for the report."""
        return list(map(_incident, self._ledger.incidents.certain(is_final)))


def checked_folder(folder: object) -> str:
    """Make the folder for captures and return its absolute path, or raise `UsageError`."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"captures need the name of a folder, not {folder!r}")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=os.fspath(folder)).close()
    except OSError as error:
        raise UsageError(f"cannot capture into {os.fspath(folder)}: {error.strerror}") from None
    return os.path.abspath(folder)


def _unused_path(folder: str, step: int) -> str:
    """Return a path for a step's capture that replaces no file of another model, process or run."""
    stem = os.path.join(folder, f"step{step}")
    if rank_and_size := given_rank():
        rank, _ = rank_and_size
        stem += f".rank{rank}"
    path = f"{stem}.pt"
    count = 1
    while os.path.lexists(path):
        count += 1
        path = f"{stem}-{count}.pt"
    return path


def _layer_of(leaf: Leaf) -> str:
    return leaf.name.rpartition(".")[0] or leaf.name


def _largest_growth(
    before: Mapping[Leaf, float], now: Mapping[Leaf, float], total_growth: float
) -> tuple[str, float] | None:
    """Return the layer whose gradient norm grew most and the factor, or `None` if none has doubled.

    Clipping may have scaled all tensors alike, so each layer's share of the whole is compared, and then multiplied by
    `total_growth`, which was measured before clipping.
    """
    layers: dict[str, list[Leaf]] = {}
    for leaf in now:
        layers.setdefault(_layer_of(leaf), []).append(leaf)
    whole_before, whole_now = math.hypot(*before.values()), math.hypot(*now.values())
    growths = {}
    for layer, leaves in layers.items():
        layer_before = math.hypot(*(before[leaf] for leaf in leaves))
        layer_now = math.hypot(*(now[leaf] for leaf in leaves))
        if whole_now and layer_before:
            growths[layer] = layer_now / whole_now / (layer_before / whole_before)
    growth, layer = max(((share * total_growth, layer) for layer, share in growths.items()), default=(0.0, ""))
    return (layer, growth) if 2 <= growth < math.inf else None


def _incident(episode: Episode) -> Incident:
    """Turn an episode into the plain data of the report."""
    suspects = episode.suspects
    is_finite = math.isfinite(episode.value)
    layer, growth = episode.growth or ("", None)
    roots = {leaf.name.partition(".")[0] for leaf in episode.gauge.leaves if leaf.is_named}
    return Incident(
        kind="spike" if is_finite else "nonfinite",
        step=episode.step,
        samples=suspects.samples,
        quantity=episode.gauge.quantity,
        usual=episode.usual,
        value=episode.value if is_finite else None,
        last_step=episode.last_step,
        back_at=episode.back_at,
        seen_until=episode.seen_until,
        nonfinite_from=episode.nonfinite_from,
        model=roots.pop() if len(roots) == 1 else "",
        location=locate(episode.site),
        layer=layer,
        growth=growth,
        ranked_by=suspects.ranked_by,
        stands_out=suspects.stands_out,
        share=suspects.share,
        dataset=suspects.dataset,
        loaded_at=locate(suspects.loaded_at),
        is_batch_finite=suspects.is_batch_finite,
        may_be_reordered=suspects.may_be_reordered,
        capture=episode.capture if os.path.exists(episode.capture) else "",
    )
