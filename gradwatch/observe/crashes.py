"""This module explains PyTorch's errors about gradients: a freed graph, a change in place, a loss without a graph, a
`.grad` that is `None`, and a non-leaf tensor that an optimizer refuses.

It finds the tensor and the lines behind the error from the graph and the stack, and sends them to the rules as events.
The exception itself is left untouched. It also decides whether an exception's text may be stored in a report or a
record.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

import executing
import torch
from torch import Tensor

from gradwatch.blame import inference, source
from gradwatch.model.crash_events import ChangedInPlace, Crash, GraphFreed, NoGradient
from gradwatch.model.probe_events import NonLeafUsed
from gradwatch.model.subjects import NOWHERE, Line, Origin, Site
from gradwatch.observe import graph, private
from gradwatch.observe.graph import operation_of
from gradwatch.observe.naming import sites
from gradwatch.observe.naming.bindings import Bindings
from gradwatch.observe.naming.names import Names
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.shapes import shape_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

FREED = "backward through the graph a second time"
CHANGED = "modified by an inplace operation"
NO_GRAPH = "does not require grad and does not have a grad_fn"
LEAF_CHANGED = re.compile(r"leaf Variable that requires grad (is being|has been) used in an in-place operation")
NON_LEAF = "can't optimize a non-leaf Tensor"


class Crashes:
    """The observer calls `in_backward` as a backward pass fails, and `at_end` if an error ends the watched code."""

    def __init__(self, observer: Observer, names: Names, bindings: Bindings) -> None:
        self._names = names
        self._observer = observer
        self._bindings = bindings
        self._latest: tuple[str, Crash] | None = None
        """This is the text of the latest error in a backward pass, with the event that explained it."""
        self._explained = ""
        """This is the text of the latest error that a rule can explain."""

    def explains(self, error: BaseException) -> bool:
        """Tell whether this is PyTorch's own error, which a rule explains, so that its text may be stored.

        An exception that wraps it may have added anything to that text.
        """
        is_plain = type(error) in (RuntimeError, TypeError, AttributeError, ValueError)
        is_own = is_plain and error.__cause__ is None and error.__context__ is None
        return is_own and bool(self._explained) and error.args == (self._explained,)

    def in_backward(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        """Explain an error that `backward()` has just raised, while its graph is still there."""
        message, site, frames = str(error), sites.site_of(frame), sites.stack(frame)
        crash: Crash | None = None
        if FREED in message:
            crash = self._freed(site, graph.Graph(outputs), frames)
        elif CHANGED in message:
            crash = self._changed(site, graph.Graph(outputs), frames, message)
        elif NO_GRAPH not in message:
            return
        elif not self._bindings.explain_crash("backward", site, frames):
            crash = self._no_graph(site, frames)
        self._explained = message
        if crash:
            self._latest = message, crash
            self._observer.emit(crash)

    def at_end(self, error: BaseException) -> None:
        """Explain an error that has ended the watch or a notebook's cell, and each error that caused it."""
        for link in _chain(error):
            message = str(link) if isinstance(link, RuntimeError | TypeError | AttributeError | ValueError) else ""
            site, frames, entry = sites.unwound(link.__traceback__)
            is_explained = True
            if self._latest and message == self._latest[0]:
                self._observer.emit(self._latest[1]._replace(is_fatal=True))
            elif LEAF_CHANGED.search(message):
                self._observer.emit(ChangedInPlace(site, True, _changed_at(entry), changed=Origin("", site)))
            elif NON_LEAF in message:
                self._non_leaf_given(site, frames)
            elif "NoneType" in message:
                is_explained = self._bindings.explain_crash("read", site, frames) or self._none_used(site, frames)
            else:
                is_explained = False
            if is_explained:
                self._explained = message

    def _freed(self, site: Site, walked: graph.Graph, frames: Sequence[FrameType]) -> Crash | None:
        """Find the tensor through which this pass has reached a graph that an earlier pass had freed."""
        shapes, shape = self._observer.shapes, shape_of(site, walked)

        # The failed pass has freed some nodes itself, so a freed node proves less than having been in an earlier pass.
        old = set(filter(shapes.freed_by, walked.nodes)) or {node for node in walked.nodes if _failure(node, FREED)}
        is_old = old.__contains__

        needs_freed_node: set[Node] = set()
        for node in walked.bottom_up():
            if _failure(node, FREED) or not needs_freed_node.isdisjoint(walked.edges[node]):
                needs_freed_node.add(node)
        entries = [(None, root) for root in walked.roots if is_old(root)] or [
            (node, child)
            for node in needs_freed_node
            if not is_old(node)
            for child in walked.edges[node]
            if child in needs_freed_node and is_old(child)
        ]
        if not entries:
            return GraphFreed(site)
        user, node = max(entries, key=lambda entry: private.sequence_number(entry[1]))
        made, freed_by = shapes.origin(node, shape), shapes.freed_by(node)
        used_at = shapes.origin(user, shape).site if user else site
        was_loss = freed_by is not None and freed_by.numbers[0] == private.sequence_number(node)
        leaf = graph.sole_leaf(node)
        if leaf is not None and (tracked := self._observer.registry.find(leaf)) and tracked.leaf.derived:
            harm = "a second backward pass through that one product fails here"
            self._observer.emit(NonLeafUsed(tracked.leaf, tracked.leaf.name, tracked.leaf.derived, harm, site))
            return None
        survey = self._names.find(frames)
        held = [tensor.paths[0].name for tensor in survey.tensors.values() if graph.node_of(tensor.tensor) is node]
        return GraphFreed(
            site,
            names=tuple(held[:1]) or _assigned_names(made.site, used_at),
            origin=made,
            freed_at=freed_by.site if freed_by else NOWHERE,
            is_same_loss=user is None or (was_loss and bool(used_at.library)),
            used_at=used_at,
        )

    def _changed(self, site: Site, walked: graph.Graph, frames: Sequence[FrameType], message: str) -> Crash:
        """Find the saved tensor that was changed in place, the line that saved it, and the line that changed it."""
        found = re.search(r"is at version (\d+); expected version (\d+)", message)
        versions = (int(found[2]), int(found[1])) if found else None
        shape = re.search(r"\[([\d, ]*)\]\]", message)
        size = math.prod(map(int, re.findall(r"\d+", shape[1]))) if shape else None
        latest_first = sorted(walked.edges, key=private.sequence_number, reverse=True)
        node, slot = next(((n, slot) for n in latest_first if (slot := _failure(n, CHANGED))), (None, None))
        if node is None or slot is None:
            return ChangedInPlace(site, saved=Origin("", NOWHERE), versions=versions)
        origin_of = functools.partial(self._observer.shapes.origin, within=shape_of(site, walked))
        saved, registry = origin_of(node), self._observer.registry
        producers = [node] if slot == "result" else walked.edges[node]
        for producer in producers:
            leaf = (
                graph.sole_leaf(producer)
                if operation_of(type(producer)) in ("AccumulateGrad", "T", "View", "Permute")
                else None
            )
            tracked = None if leaf is None else registry.find(leaf)
            if (
                tracked
                and leaf is not None
                and versions
                and (private.version(leaf), leaf.numel()) == (versions[1], size)
            ):
                return ChangedInPlace(site, False, (tracked.leaf.name,), tracked.leaf, saved, versions=versions)
        later = [n for n in reversed(latest_first) if private.sequence_number(n) > private.sequence_number(node)]
        writers = [origin_of(n) for n in later if n.next_functions and n.next_functions[0][0] in producers]
        changed = next(filter(_is_in_place, writers), None) or Origin("", self._in_place_after(saved.site), True)
        names = _changed_names(changed.site) or _assigned_names(origin_of(producers[0]).site if producers else NOWHERE)
        return ChangedInPlace(site, False, names, None, saved, changed, versions)

    def _in_place_after(self, saved: Site) -> Site:
        """Look in the source for an in-place change to a name that the line `saved` uses.

        A change to a tensor without a gradient leaves no node in the graph, so nothing else shows it.
        """
        for place in (saved.file_line, *saved.callers):
            parsed, saving = source.tree(place.file), source.statement(place)
            if saving:
                for node in sorted(parsed.statements, key=lambda n: (n.lineno < place.line, n.lineno)):
                    changed = {name.rpartition(".")[2] for name in _changed_by(node)}
                    if saving and parsed.scope(node) is parsed.scope(saving) and changed & source.mentions(saving):
                        return Site(place.file, node.lineno)
        return NOWHERE

    def _no_graph(self, site: Site, frames: Sequence[FrameType]) -> Crash:
        """Explain a loss without a graph: either every parameter is frozen, or some line has cut the graph."""
        survey = self._names.find(frames)
        tensors = [tensor for tensor in survey.tensors.values() if graph.node_of(tensor.tensor) is None]
        trainable = tuple(tensor.paths[0].name for tensor in tensors if tensor.tensor.requires_grad)
        if not trainable:
            frozen = tuple(tensor.paths[0].name for tensor in tensors if tensor.is_registered)
            return NoGradient(site, names=frozen, cut=Origin("frozen", site))
        tracer().flush()
        since = [Line(code.co_filename, line) for code, line in tuple(tracer().lines_since_node)]
        cut = inference.likely_cut(site, self._names.files, since)
        if cut is None and not torch.is_grad_enabled():
            cut = Origin("no_grad", site)
        return NoGradient(site, names=trainable, cut=cut)

    def _non_leaf_given(self, site: Site, frames: Sequence[FrameType]) -> None:
        """Explain an optimizer's refusal of a tensor that is the result of an operation."""
        tensor = sites.variables(frames[0]).get("param")
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            name = self._names.of_tensor(tensor, frames)
            self._observer.emit(
                NonLeafUsed(None, name, self._observer.shapes.origin(tensor.grad_fn), "the optimizer refuses it", site)
            )

    def _none_used(self, site: Site, frames: Sequence[FrameType]) -> bool:
        """Tell of a `.grad` that was `None` where this line used it. Returns whether there is one to tell of."""
        if self._bindings.empty_read is None or self._bindings.empty_read[1].file_line != site.file_line:
            return False
        tensor = self._bindings.empty_read[0].tensor()
        if tensor is None or not self._observer.pass_count:
            return False
        name, registry = self._names.of_tensor(tensor, frames), self._observer.registry
        if tensor.grad_fn is not None:
            leaf = graph.sole_leaf(tensor.grad_fn)
            tracked = None if leaf is None else registry.find(leaf)
            harm = "its `.grad` is used here, and is `None`"
            self._observer.emit(
                NonLeafUsed(
                    tracked.leaf if tracked else None, name, self._observer.shapes.origin(tensor.grad_fn), harm, site
                )
            )
        elif registry.find(tensor) is None:
            cut = None if tensor.requires_grad else Origin("frozen", site)
            self._observer.emit(NoGradient(site, True, (name,), cut, is_read=True))
        else:
            return False
        return True


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Give the exception and each one that caused it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _failure(node: Node, complaint: str) -> str | None:
    """Give the name of the node's saved tensor that cannot be read for this reason."""
    for name in private.saved_names(node):
        try:
            private.unpack(node, name)
        except RuntimeError as error:
            if complaint in str(error):
                return name
    return None


def _assigned_names(made: Site, used: Site = NOWHERE) -> tuple[str, ...]:
    """Give the names that the line `made` assigns, preferring those that the line `used` mentions."""
    assigned = source.targets(source.statement(made.file_line))
    user = source.statement(used.file_line)
    mentioned = [target for target in assigned if user and source.last_name(target) in source.mentions(user)]
    return tuple(ast.unparse(target) for target in mentioned or assigned)


def _changed_by(node: ast.AST | None) -> tuple[str, ...]:
    """Give the source of each expression that a statement changes in place, as by `+=`, `x[i] =` or `add_()`."""
    if node is None or hasattr(node, "body"):
        return ()
    changed: list[ast.expr] = []
    changed += (
        [node.target]
        if isinstance(node, ast.AugAssign)
        else [t for t in source.targets(node) if isinstance(t, ast.Subscript)]
    )
    for call in ast.walk(node):
        if (
            isinstance(call, ast.Call)
            and isinstance(call.func, ast.Attribute)
            and re.fullmatch(r"[a-z]\w*_", call.func.attr)
        ):
            changed.append(call.func.value)
    return tuple(ast.unparse(part.value if isinstance(part, ast.Subscript) else part) for part in changed)


def _changed_names(site: Site) -> tuple[str, ...]:
    return _changed_by(source.statement(site.file_line))


def _changed_at(entry: TracebackType | None) -> tuple[str, ...]:
    """Give what the expression that raised was changing."""
    if entry is None:
        return ()
    running = executing.Source.executing(entry)
    return _changed_by(running.node) or next(filter(None, map(_changed_by, running.statements)), ())


def _is_in_place(writer: Origin) -> bool:
    """Tell whether an operation wrote into its operand. Only the source tells `x += 1` from `x + 1`, and a layer with
    `inplace=True` does not show it even there."""
    layers = ("Relu", "LeakyRelu", "Elu", "Silu", "Hardtanh", "Hardswish", "CopySlices")
    return writer.operation in layers or bool(_changed_names(writer.site))
