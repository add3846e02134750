"""This module explains PyTorch's errors about gradients: a freed graph, a change in place, a loss without a graph, a
`.grad` that is `None`, and a non-leaf tensor that an optimizer refuses.

It finds the tensor and the lines behind the error from the graph and the stack, and sends them to the rules as events.
`observer.shapes` remembers the nodes of earlier backward passes, and the line that made each node. The
exception itself is left untouched. It also decides whether an exception's text may be stored in a report or a record.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import executing
import torch
from torch import Tensor

from gradwatch.blame import inference, source
from gradwatch.model.crash_events import ChangedInPlace, Crash, GraphFreed, NoGradient
from gradwatch.model.probe_events import NonLeafUsed
from gradwatch.model.subjects import NOWHERE, Leaf, Line, Origin, Site
from gradwatch.observe import graph, private
from gradwatch.observe.graph import operation_of
from gradwatch.observe.naming import sites
from gradwatch.observe.naming.bindings import Bindings
from gradwatch.observe.naming.names import Names
from gradwatch.observe.private import Node
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracing.shapes import shape_of
from gradwatch.observe.tracking.leaves import TrackedLeaf

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

FREED = "backward through the graph a second time"
CHANGED = "modified by an inplace operation"
NO_GRAPH = "does not require grad and does not have a grad_fn"
LEAF_CHANGED = re.compile(r"leaf Variable that requires grad (is being|has been) used in an in-place operation")
NON_LEAF = "can't optimize a non-leaf Tensor"
_LEAF_OR_VIEW = ("AccumulateGrad", "T", "View", "Permute")
"""The result of these operations may share its memory and its version with a leaf."""
_MAY_BE_IN_PLACE = ("Relu", "LeakyRelu", "Elu", "Silu", "Hardtanh", "Hardswish", "CopySlices")
"""These are the layers that take `inplace=True`, and the assignment to a slice."""


class Crashes:
    """The observer calls `in_backward` as a backward pass fails, and `at_end` if an error ends the watched code."""

    def __init__(self, observer: Observer, names: Names, bindings: Bindings) -> None:
        self._names = names
        self._observer = observer
        self._bindings = bindings
        self._latest_crash: Crash | None = None
        """This event explained the latest error in a backward pass. It is sent again if that error proves fatal."""
        self._latest_message = ""
        self._explained = ""
        """This is the text of the latest error that a rule can explain, or "" if there has been none."""

    def explains(self, error: BaseException) -> bool:
        """Return whether this is PyTorch's own error, which a rule explains, so that its text may be stored.

        An exception that wraps it may have added anything to that text.
        """
        is_plain = type(error) in (RuntimeError, TypeError, AttributeError, ValueError)
        is_own = is_plain and error.__cause__ is None and error.__context__ is None
        return is_own and bool(self._explained) and error.args == (self._explained,)

    def in_backward(self, error: BaseException, outputs: Sequence[Any], frame: FrameType) -> None:
        """Explain an error that `backward()` has just raised, while its graph is still there."""
        message = str(error)
        site = sites.site_of(frame)
        frames = sites.stack(frame)
        crash: Crash | None = None
        if FREED in message or CHANGED in message:
            walked = graph.Graph(outputs)
            found = (
                self._freed(site, walked, frames) if FREED in message else self._changed(site, walked, frames, message)
            )
            crash = found._replace(reached=self._observer.registry.known_leaves(walked.leaves)) if found else None
        elif NO_GRAPH not in message:
            return
        elif not self._bindings.explain_crash("backward", site, frames):
            crash = self._no_graph(site, frames)
        self._explained = message
        if crash:
            self._latest_crash = crash
            self._latest_message = message
            self._observer.emit(crash)

    def at_end(self, error: BaseException) -> None:
        """Explain an error that has ended the watch or a notebook's cell, and each error that caused it."""
        for link in _chain(error):
            message = str(link) if isinstance(link, RuntimeError | TypeError | AttributeError | ValueError) else ""
            site, frames, entry = sites.unwound(link.__traceback__)
            is_explained = True
            if self._latest_crash and message == self._latest_message:
                self._observer.emit(self._latest_crash._replace(is_fatal=True))
            elif LEAF_CHANGED.search(message):
                names = _changed_at(entry)
                self._observer.emit(ChangedInPlace(site, is_fatal=True, names=names, changed=Origin("", site)))
            elif NON_LEAF in message:
                self._non_leaf_refused(site, frames)
            elif "NoneType" in message:
                is_explained = self._bindings.explain_crash("read", site, frames) or self._none_used(site, frames)
            else:
                is_explained = False
            if is_explained:
                self._explained = message

    def _freed(self, site: Site, walked: graph.Graph, frames: Sequence[FrameType]) -> GraphFreed | None:
        """Find the tensor through which this pass has reached a graph that an earlier pass had freed.

        If that tensor was made from one leaf alone, and stands in for it, emit `NonLeafUsed` and return `None`.
        """
        shapes = self._observer.shapes
        shape = shape_of(site, walked)
        entries = _entries_into_old_graph(walked, was_in_earlier_pass=shapes.freed_by)
        if not entries:
            return GraphFreed(site)
        user, node = max(entries, key=lambda entry: private.sequence_number(entry.node))
        origin = shapes.origin(node, shape)
        freed_by = shapes.freed_by(node)
        used_at = shapes.origin(user, shape).site if user else site
        was_loss = freed_by is not None and freed_by.numbers[0] == private.sequence_number(node)
        tracked = self._tracked_source(node)
        if tracked and tracked.leaf.derived:
            harm = "a second backward pass through that one product fails here"
            self._observer.emit(NonLeafUsed(tracked.leaf, tracked.leaf.name, tracked.leaf.derived, harm, site))
            return None
        survey = self._names.find(frames)
        held = [sighting.name for sighting in survey.tensors.values() if graph.node_of(sighting.tensor) is node]
        return GraphFreed(
            site,
            names=tuple(held[:1]) or _assigned_names(origin.site, used_at),
            origin=origin,
            freed_at=freed_by.site if freed_by else NOWHERE,
            is_same_loss=user is None or (was_loss and bool(used_at.library)),
            used_at=used_at,
        )

    def _tracked_source(self, node: Node) -> TrackedLeaf | None:
        """Return our record of the one leaf that the node's result was made from, if there is such a leaf."""
        leaf = graph.sole_leaf(node)
        return None if leaf is None else self._observer.registry.find(leaf)

    def _changed(self, site: Site, walked: graph.Graph, frames: Sequence[FrameType], message: str) -> ChangedInPlace:
        """Find the saved tensor that was changed in place, the line that saved it, and the line that changed it."""
        versions = _versions_in(message)
        latest_first = sorted(walked.edges, key=private.sequence_number, reverse=True)
        for node in latest_first:
            if saved_name := _unreadable(node, CHANGED):
                break
        else:
            return ChangedInPlace(site, saved=Origin("", NOWHERE), versions=versions)
        origin_of = functools.partial(self._observer.shapes.origin, within=shape_of(site, walked))
        saved = origin_of(node)
        # One of these nodes made the saved tensor.
        producers = [node] if saved_name == "result" else walked.edges[node]
        if leaf := self._changed_leaf(producers, message):
            return ChangedInPlace(site, names=(leaf.name,), leaf=leaf, saved=saved, versions=versions)

        # An in-place operation is a later node whose first operand is the saved tensor.
        writers = [
            origin_of(later)
            for later in reversed(latest_first)
            if private.sequence_number(later) > private.sequence_number(node) and _first_operand(later) in producers
        ]
        changed = next(filter(_is_in_place, writers), None)
        if changed is None:
            changed = Origin("", self._in_place_after(saved.site), is_inferred=True)
        names = _changed_names(changed.site) or _assigned_names(origin_of(producers[0]).site if producers else NOWHERE)
        return ChangedInPlace(site, names=names, saved=saved, changed=changed, versions=versions)

    def _changed_leaf(self, producers: Sequence[Node], message: str) -> Leaf | None:
        """Return the tracked leaf behind these nodes that has the version and the size in PyTorch's message, if any."""
        if (versions := _versions_in(message)) is None:
            return None
        _, version_now = versions
        for producer in producers:
            leaf = graph.sole_leaf(producer) if operation_of(type(producer)) in _LEAF_OR_VIEW else None
            if leaf is None or not (tracked := self._observer.registry.find(leaf)):
                continue
            if private.version(leaf) == version_now and leaf.numel() == _size_in(message):
                return tracked.leaf
        return None

    def _in_place_after(self, saved: Site) -> Site:
        """Look in the source for an in-place change to a name that the line `saved`, or one of its callers, uses.

        A change to a tensor without a gradient leaves no node in the graph, so nothing else shows it. The search covers
        the same function, from that line on and then from its top.
        """
        for line in (saved.file_line, *saved.callers):
            parsed = source.tree(line.file)
            if not (saving := source.statement(line)):
                continue
            for statement in sorted(parsed.statements, key=lambda node: (node.lineno < line.line, node.lineno)):
                changed = {name.rpartition(".")[2] for name in _changed_by(statement)}
                if parsed.scope(statement) is parsed.scope(saving) and changed & source.mentions(saving):
                    return Site(line.file, statement.lineno)
        return NOWHERE

    def _no_graph(self, site: Site, frames: Sequence[FrameType]) -> Crash:
        """Explain a loss without a graph: either every parameter is frozen, or some line has cut the graph."""
        survey = self._names.find(frames)
        leaves = [sighting for sighting in survey.tensors.values() if graph.node_of(sighting.tensor) is None]
        trainable = tuple(sighting.name for sighting in leaves if sighting.tensor.requires_grad)
        if not trainable:
            frozen = tuple(sighting.name for sighting in leaves if sighting.is_registered)
            return NoGradient(site, names=frozen, cut=Origin("frozen", site))
        tracer().flush()
        # These lines have run since the last autograd node was made.
        since = [Line(code.co_filename, line) for code, line in tuple(tracer().lines_since_node)]
        cut = inference.likely_cut(site, self._names.files, since)
        if cut is None and not torch.is_grad_enabled():
            cut = Origin("no_grad", site)
        return NoGradient(site, names=trainable, cut=cut)

    def _non_leaf_refused(self, site: Site, frames: Sequence[FrameType]) -> None:
        """Explain an optimizer's refusal of a tensor that is the result of an operation."""
        tensor = sites.variables(frames[0]).get("param")  # the loop variable in `add_param_group`
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            name = self._names.of_tensor(tensor, frames)
            self._observer.emit(
                NonLeafUsed(None, name, self._observer.shapes.origin(tensor.grad_fn), "the optimizer refuses it", site)
            )

    def _none_used(self, site: Site, frames: Sequence[FrameType]) -> bool:
        """Explain a `.grad` that this line fetched and found to be `None`, and return whether an event was emitted.

        That needs an earlier backward pass, and a tensor that is no leaf or has never taken part in training.
        """
        observer = self._observer
        read = self._bindings.empty_read
        if read is None or read.site.file_line != site.file_line:
            return False
        tensor = read.ref.tensor()
        if tensor is None or not observer.pass_count:
            return False
        name = observer.names.of_tensor(tensor, frames)
        if tensor.grad_fn is not None:
            tracked = self._tracked_source(tensor.grad_fn)
            origin = observer.shapes.origin(tensor.grad_fn)
            harm = "its `.grad` is used here, and is `None`"
            observer.emit(NonLeafUsed(tracked.leaf if tracked else None, name, origin, harm, site))
            return True
        if observer.registry.find(tensor) is None:
            cut = None if tensor.requires_grad else Origin("frozen", site)
            observer.emit(NoGradient(site, is_fatal=True, names=(name,), cut=cut, is_read=True))
            return True
        return False


class _Entry(NamedTuple):
    """This is an edge from the new graph's node `user` to the old graph's `node`."""

    user: Node | None
    """This is `None` if `node` is the loss's own."""
    node: Node


def _entries_into_old_graph(walked: graph.Graph, was_in_earlier_pass: Callable[[Node], object]) -> list[_Entry]:
    """Return the edges by which the failed pass got into an earlier pass's graph, on its way to a freed node."""
    # The failed pass has freed some nodes itself, so a freed node proves less than having been in an earlier pass.
    old = set(filter(was_in_earlier_pass, walked.nodes)) or {node for node in walked.nodes if _unreadable(node, FREED)}
    if old_roots := [_Entry(None, root) for root in walked.roots if root in old]:
        return old_roots
    needs_freed_node: set[Node] = set()
    for node in walked.bottom_up():
        if _unreadable(node, FREED) or not needs_freed_node.isdisjoint(walked.edges[node]):
            needs_freed_node.add(node)
    return [
        _Entry(node, child)
        for node in needs_freed_node - old
        for child in walked.edges[node]
        if child in needs_freed_node and child in old
    ]


def _versions_in(message: str) -> tuple[int, int] | None:
    """Return the changed tensor's version when it was saved and now, from PyTorch's message."""
    match = re.search(r"is at version (?P<now>\d+); expected version (?P<saved>\d+)", message)
    return (int(match["saved"]), int(match["now"])) if match else None


def _size_in(message: str) -> int | None:
    """Return the changed tensor's number of elements. The message has its shape, as in `[torch.FloatTensor [3, 4]]`."""
    match = re.search(r"\[([\d, ]*)\]\]", message)
    return math.prod(map(int, re.findall(r"\d+", match[1]))) if match else None


def _first_operand(node: Node) -> Node | None:
    return next((child for child, _ in node.next_functions), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception and each one that caused it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _unreadable(node: Node, complaint: str) -> str | None:
    """Return the name of a saved tensor of the node whose reading raises an error with this text, or else `None`."""
    for name in private.saved_names(node):
        try:
            private.unpack(node, name)
        except RuntimeError as error:
            if complaint in str(error):
                return name
    return None


def _assigned_names(made: Site, used: Site = NOWHERE) -> tuple[str, ...]:
    """Return the names that the line `made` assigns, preferring those that the line `used` mentions."""
    assigned = source.targets(source.statement(made.file_line))
    user = source.statement(used.file_line)
    mentioned = [target for target in assigned if user and source.last_name(target) in source.mentions(user)]
    return tuple(ast.unparse(target) for target in mentioned or assigned)


def _changed_by(node: ast.AST | None) -> tuple[str, ...]:
    """Return the source of each expression that a statement changes in place, as by `+=`, `x[i] =` or `add_()`."""
    if node is None or hasattr(node, "body"):  # the statements inside an `if` or a loop are looked at one by one
        return ()
    changed: list[ast.expr]
    if isinstance(node, ast.AugAssign):
        changed = [node.target]
    else:
        changed = [target for target in source.targets(node) if isinstance(target, ast.Subscript)]
    methods = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
    for method in methods:
        if isinstance(method, ast.Attribute) and re.fullmatch(r"[a-z]\w*_", method.attr):
            changed.append(method.value)
    return tuple(ast.unparse(part.value if isinstance(part, ast.Subscript) else part) for part in changed)


def _changed_names(site: Site) -> tuple[str, ...]:
    return _changed_by(source.statement(site.file_line))


def _changed_at(entry: TracebackType | None) -> tuple[str, ...]:
    """Return what the expression that raised was changing."""
    if entry is None:
        return ()
    running = executing.Source.executing(entry)
    return _changed_by(running.node) or next(filter(None, map(_changed_by, running.statements)), ())


def _is_in_place(writer: Origin) -> bool:
    """Return whether an operation may have written into its operand. Only the source distinguishes `x += 1` from `x +
    1`, and a layer's `inplace=True` does not show even there."""
    return writer.operation in _MAY_BE_IN_PLACE or bool(_changed_names(writer.site))
