"""As a program ends, this module looks for a NaN that no backward pass was given, for the rule `nonfinite-loss`.

Either the NaN has ended the program with an exception, or the program has skipped `backward()` for every such loss. It
is looked for in the program's variables. A tensor is newer than the last pass if its autograd sequence number is
higher.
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
from gradwatch.model.subjects import NOWHERE, NonfiniteOrigin, Origin
from gradwatch.observe import containers, private, reading, values
from gradwatch.observe.graph import Graph, node_of
from gradwatch.observe.naming import sites
from gradwatch.observe.tracing.shapes import GraphShape, shape_of
from gradwatch.observe.tracking import nonfinite

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_NAMES_NAN = re.compile(r"\bnans?\b", re.IGNORECASE)
_MAY_BE_NAN = re.compile(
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

    def _latest(self) -> tuple[GraphShape | None, int]:
        """Give the latest pass, and the sequence number of its loss."""
        recent = self._observer.shapes.recent
        return (recent[-1], recent[-1].numbers[0]) if recent and len(recent[-1].numbers) else (None, self._start - 1)

    def crashed(self, error: BaseException) -> None:
        """Tell the rules of a NaN that has ended the program.

        Either the error's text speaks of such values, or the program's own check raised it while holding such a loss.
        """
        if not isinstance(error, Exception | SystemExit) or (isinstance(error, SystemExit) and not error.code):
            return
        site, frames, _ = sites.unwound(error.__traceback__)
        message = " ".join(arg for arg in error.args if isinstance(arg, str))
        is_named = bool(_MAY_BE_NAN.search(message))
        statement = None if site.library or is_named else source.statement(site.file_line)
        if not (is_named or isinstance(error, SystemExit) or isinstance(statement, ast.Raise | ast.Assert)):
            return
        since, step = self._latest()[1], self._observer.now().next_step
        with contextlib.suppress(RuntimeError):  # after a failed assertion, an accelerator refuses every read
            held = _tensors(map(sites.variables, frames[:_MOST_FRAMES]))
            broken = [x for x in held if (is_named or x.numel() == 1) and _is_broken(x)]
            if fresh := [x for x in broken if _number(x) > since]:
                first = min(fresh, key=_number)
                name = self._observer.names.of_tensor(first, frames)
                self._observer.emit(NonfiniteCrash(site, step, name, self._origin(Graph([first]))))
            elif broken and self._observer.pass_count and _NAMES_NAN.search(message):
                self._observer.emit(NonfiniteCrash(site, step, self._observer.names.of_tensor(broken[0], frames), None))

    def ended(self) -> None:
        """Tell the rules of a loss that is not finite, and was computed after the last `backward()`."""
        latest, since = self._latest()
        made = private.next_sequence_number() - since
        if made < 2 or not (latest or self._observer.optimizers.by_id):
            return
        frames = [above for above in sites.stack(sys._getframe()) if sites.user_files([above])]
        scopes = [*map(sites.variables, frames[:_MOST_FRAMES]), getattr(sys.modules.get("__main__"), "__dict__", {})]
        with contextlib.suppress(RuntimeError):
            losses = (x for x in _tensors(scopes) if x.numel() == 1 and _number(x) > since and _is_broken(x))
            for loss in losses:
                graph = Graph([loss])
                if latest is None or graph.kinds == latest.kinds:
                    count = made // (_number(loss) - min(map(private.sequence_number, graph.nodes)) + 1)
                    site, step = latest.site if latest else NOWHERE, self._observer.now().next_step
                    self._observer.emit(LossesSkipped(site, step, count, self._origin(graph)))
                    return

    def _origin(self, graph: Graph) -> NonfiniteOrigin | None:
        """Find the operation in this graph that first made a NaN or an infinity, and its line."""
        if (culprit := nonfinite.in_forward(graph)) is None:
            return None
        shapes, latest = self._observer.shapes, self._latest()[0]
        shape = shape_of(latest.site if latest else NOWHERE, graph)
        origin = shapes.locate(shape, culprit.node).origin
        if (origin.is_inferred or not origin.site.line) and latest and (traced_alike := shapes.traced_alike(latest)):
            # The forward pass was cut off, so its nodes are among the first that a whole one makes.
            offset = min(traced_alike.shape.numbers) - min(shape.numbers)
            places = {number - offset: at for at, number in enumerate(traced_alike.shape.numbers)}
            ours = [(number, kind) for number, kind in zip(shape.numbers, shape.kinds) if number < _LEAF_NUMBERS]
            is_alike = all(
                number in places and traced_alike.shape.kinds[places[number]] is kind for number, kind in ours
            )
            if (
                is_alike
                and (at := places.get(shape.numbers[culprit.node])) is not None
                and (span := traced_alike.spans[at])
            ):
                origin = Origin(origin.operation, span.site, is_inferred=True)
        return NonfiniteOrigin(origin, culprit.phase, shape.site, "", culprit.shapes, culprit.is_certain)


def _tensors(scopes: Iterable[Mapping[str, Any]]) -> Iterator[Tensor]:
    """Give the tensors in variables, and in the lists and dictionaries that variables hold."""
    for scope in scopes:
        for value in list(scope.values()):
            members = containers.members_of(value, _MOST_ITEMS)
            yield from (member for member in members if type(member) is Tensor and values.is_ordinary(member))


def _number(tensor: Tensor) -> int:
    """Give the sequence number of the tensor's node, or -1 if it has none."""
    return -1 if (node := node_of(tensor)) is None else private.sequence_number(node)


def _is_broken(tensor: Tensor) -> bool:
    """Tell whether the tensor holds a NaN, or is an infinite scalar. Infinity in a larger tensor may be a mask."""
    peak = reading.peak(tensor) or 0.0
    return math.isnan(peak) or (math.isinf(peak) and tensor.numel() == 1)
