"""As a program ends, this module looks in its variables for a NaN that never reached a backward pass, for the rule
`nonfinite-loss`.

Either the NaN has ended the program with an exception (`NonfiniteCrash`), or the program has skipped `backward()` for
every such loss (`LossesSkipped`). A tensor is newer than the last pass if the autograd sequence number of its `grad_fn`
is higher than that of the pass's loss.
"""

from __future__ import annotations

import ast
import contextlib
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch.blame import source
from gradwatch.model.measures import LossesSkipped, NonfiniteCrash
from gradwatch.model.subjects import NOWHERE, NonfiniteOrigin, Origin, Site
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.graph import Graph, node_of
from gradwatch.observe.naming import sites
from gradwatch.observe.tracing.shapes import GraphShape, shape_of
from gradwatch.observe.tracking import nonfinite

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MENTIONS_NAN = re.compile(r"\bnans?\b", re.IGNORECASE)
_SUGGESTS_NAN = re.compile(
    r"\bnans?\b|\binf\b|finite|infinity|between 0 and 1|satisfy the constraint|within the support", re.IGNORECASE
)
_MOST_FRAMES = 16
_MOST_ITEMS = 16
_LEAF_NUMBERS = 1 << 62
"""A leaf's node has a sequence number above this."""


class Endings:
    """The observer calls `crashed` after an exception, and `ended` unless an `Exception` has ended the program. So both
    run after `sys.exit()` and Ctrl-C."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._start = private.next_sequence_number()

    def _latest_pass(self) -> GraphShape | None:
        """Return the node types and sequence numbers of the latest pass's graph, or `None` if it had none."""
        recent = self._observer.shapes.recent
        return recent[-1] if recent and len(recent[-1].numbers) else None

    def _latest_pass_through(self, graph: Graph) -> GraphShape | None:
        """Return the latest pass from the line that last went through this graph's model, or else the latest of all."""
        shapes, leaves = self._observer.shapes, set(self._observer.registry.known_leaves(graph.leaves))
        site = next((start.site for start in reversed(shapes.pass_starts) if not leaves.isdisjoint(start.leaves)), None)
        return next((shape for shape in reversed(shapes.recent) if shape.site == site), self._latest_pass())

    def _latest_loss_number(self) -> int:
        """Return the sequence number of the latest pass's loss, or else the last from before the watch."""
        latest = self._latest_pass()
        return self._start - 1 if latest is None else latest.numbers[0]

    def crashed(self, error: BaseException) -> None:
        """Emit `NonfiniteCrash` if a NaN in the variables of the traceback's frames seems to have caused this error.

        If the error's text suggests such values, any tensor counts. Otherwise the error must come from `sys.exit` with
        a failure, or from the user's own `raise` or `assert`, and only scalars count. A tensor from before the latest
        pass counts only if the text says "NaN".
        """
        if not isinstance(error, Exception | SystemExit) or (isinstance(error, SystemExit) and not error.code):
            return
        site, frames, _ = sites.unwound(error.__traceback__)
        message = " ".join(arg for arg in error.args if isinstance(arg, str))
        suggests_nan = bool(_SUGGESTS_NAN.search(message))
        statement = None if site.library or suggests_nan else source.statement(site.file_line)
        if not (suggests_nan or isinstance(error, SystemExit) or isinstance(statement, ast.Raise | ast.Assert)):
            return
        observer = self._observer
        since = self._latest_loss_number()
        step = observer.now().next_step
        with contextlib.suppress(RuntimeError):  # after a failed assertion, an accelerator refuses every read
            held = _tensors(map(sites.variables, frames[:_MOST_FRAMES]))
            broken = [tensor for tensor in held if (suggests_nan or tensor.numel() == 1) and _is_nonfinite(tensor)]
            if fresh := [tensor for tensor in broken if _number(tensor) > since]:
                first = min(fresh, key=_number)
                name = observer.names.of_tensor(first, frames)
                graph = Graph([first])
                leaves = observer.registry.known_leaves(graph.leaves)
                observer.emit(NonfiniteCrash(site, step, name, self._origin(graph), leaves))
            elif broken and observer.pass_count and _MENTIONS_NAN.search(message):
                observer.emit(NonfiniteCrash(site, step, observer.names.of_tensor(broken[0], frames), None))

    def ended(self) -> None:
        """Emit `LossesSkipped` if a variable holds a loss that is not finite, and is newer than the last `backward()`.

        A scalar counts as a loss if its graph has the same nodes as the latest pass's. Without any pass, every scalar
        counts, provided that the program has an optimizer.
        """
        latest = self._latest_pass()
        since = self._latest_loss_number()
        nodes_since = private.next_sequence_number() - since  # counting that loss's own node
        if nodes_since < 2 or not (latest or self._observer.optimizers.by_id):
            return
        frames = [above for above in sites.stack(sys._getframe()) if sites.user_files([above])]
        scopes = [*map(sites.variables, frames[:_MOST_FRAMES]), getattr(sys.modules.get("__main__"), "__dict__", {})]
        with contextlib.suppress(RuntimeError):
            losses = (x for x in _tensors(scopes) if x.numel() == 1 and _number(x) > since and _is_nonfinite(x))
            for loss in losses:
                graph = Graph([loss])
                if latest is None or graph.kinds == latest.kinds:
                    nodes_per_loss = _number(loss) - min(map(private.sequence_number, graph.nodes)) + 1
                    site = latest.site if latest else NOWHERE
                    step = self._observer.now().next_step
                    self._observer.emit(LossesSkipped(site, step, nodes_since // nodes_per_loss, self._origin(graph)))
                    return

    def _origin(self, graph: Graph) -> NonfiniteOrigin | None:
        """Find the operation in this graph that first made a NaN or an infinity, and its line."""
        if (culprit := nonfinite.in_forward(graph)) is None:
            return None
        latest = self._latest_pass_through(graph)
        shape = shape_of(latest.site if latest else NOWHERE, graph)
        origin = self._observer.shapes.locate(shape, culprit.node).origin
        if not origin.is_traced and latest and (site := self._site_in_whole_pass(shape, culprit.node, latest)):
            origin = Origin(origin.operation, site, is_inferred=True)
        return NonfiniteOrigin(origin, culprit.phase, shape.site, "", culprit.shapes, culprit.is_certain)

    def _site_in_whole_pass(self, partial: GraphShape, index: int, latest: GraphShape) -> Site | None:
        """Return the line of node `index` in a forward pass that was cut off, or `None` if it is not known.

        The nodes of such a pass are among the first that a whole one makes. So they are matched, in the order of their
        making, with those of a pass like `latest` whose lines were traced.
        """
        traced = self._observer.shapes.traced_alike(latest)
        if not traced:
            return None
        offset = min(traced.shape.numbers) - min(partial.numbers)
        traced_index = {number - offset: at for at, number in enumerate(traced.shape.numbers)}
        for number, kind in zip(partial.numbers, partial.kinds):
            is_matched = number in traced_index and traced.shape.kinds[traced_index[number]] is kind
            if number < _LEAF_NUMBERS and not is_matched:
                return None
        at = traced_index.get(partial.numbers[index])
        span = None if at is None else traced.spans[at]
        return span.site if span else None


def _tensors(scopes: Iterable[Mapping[str, Any]]) -> Iterator[Tensor]:
    """Yield the tensors in variables, and in the lists and dictionaries that variables hold."""
    for scope in scopes:
        for value in list(scope.values()):
            members = containers.members_of(value, _MOST_ITEMS)
            yield from (member for member in members if type(member) is Tensor and values.is_ordinary(member))


def _number(tensor: Tensor) -> int:
    """Return the sequence number of the tensor's node, or -1 if it has none."""
    return -1 if (node := node_of(tensor)) is None else private.sequence_number(node)


def _is_nonfinite(tensor: Tensor) -> bool:
    """Return whether the tensor holds a NaN, or is an infinite scalar. Infinity in a larger tensor may be a mask."""
    peak = reading.peak(tensor) or 0.0
    return math.isnan(peak) or (math.isinf(peak) and tensor.numel() == 1)
