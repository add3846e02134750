"""Notices that finished steps' graphs stay alive, and finds what keeps them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import FrameType

from torch import Tensor

from gradwatch.blame import inference
from gradwatch.model import events as ev
from gradwatch.model.subjects import Site
from gradwatch.observe import graph, names, private
from gradwatch.observe.context import Context
from gradwatch.observe.stamps import STAMPER, origin_of, stamp_of

KEPT_PASSES = 32
"""So many passes' graphs must be alive at once before it counts as growth."""
_PATIENCE = 12
_MOST_WALKS = 200


class Retention:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._floor = self._most = len(STAMPER.earlier)
        self._grew_at = 0
        self._searches = 0

    @property
    def is_suspicious(self) -> bool:
        is_growing = self._context.passes - self._grew_at < _PATIENCE
        return self._searches < 2 and self._most > self._floor + 2 and is_growing

    def before_backward(self, site: Site, frames: Sequence[FrameType]) -> None:
        alive = len(STAMPER.earlier)
        self._floor = min(self._floor, alive)
        if alive > self._most:
            self._most, self._grew_at = alive, self._context.passes
        if self._searches < 2 and alive >= self._floor + KEPT_PASSES:
            self._searches += 2 if self._search(site, frames) else 1
            self._floor = alive

    def _search(self, backward: Site, frames: Sequence[FrameType]) -> bool:
        registry = self._context.registry
        survey = names.survey(frames, registry.given)
        holders: dict[names.Path, list[Tensor]] = {}
        for sighting in survey.tensors.values():
            for path in sighting.paths if sighting.tensor.grad_fn is not None else ():
                if not any(path.name.startswith(f"{name}[") for name in survey.bounded):
                    holders.setdefault(_container(path), []).append(sighting.tensor)
        is_found = False
        blamed: set[int] = set()
        for path, tensors in list(holders.items())[:_MOST_WALKS]:
            walked = graph.Graph(tensors)
            stamps = {node: stamp for node in walked.edges if (stamp := stamp_of(node)) is not None}
            kept = [node for node, stamp in stamps.items() if stamp.generation in STAMPER.earlier]
            passes = len({stamps[node].generation for node in kept})
            if passes >= KEPT_PASSES // 2 and not blamed.intersection(map(id, tensors)):
                blamed.update(map(id, tensors))
                place = inference.keeping_line(registry.files, path.identifier) if len(tensors) > 1 else None
                site = Site(*place) if place else origin_of(tensors[-1].grad_fn).site
                self._context.emit(ev.Retained(path.name, site, backward, passes, len(kept), _saved_bytes(kept)))
                is_found = True
        return is_found


def _container(path: names.Path) -> names.Path:
    """The path up to its first numeric index, so that a list's items count together."""
    first = next((at for at, (_, key) in enumerate(path.keys) if isinstance(key, int)), len(path.keys))
    return path._replace(keys=path.keys[:first])


def _saved_bytes(nodes: Iterable[private.Node]) -> int:
    saved = (private.base(tensor) for node in nodes for _, tensor in graph.saved_tensors(node))
    activations = (t for t in saved if not (t.is_leaf and t.requires_grad) and not t.is_sparse and private.is_plain(t))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in activations}.values())
