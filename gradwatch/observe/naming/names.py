"""This module gives leaves, modules and optimizers the names that the program's variables have for them.

`search.py` does the searching, which is slow, so the observer asks for it seldom: at a new `backward()` line, when new
tensors or attributes turn up, and to explain an error. The same search also shows which module holds each leaf, and
flags such as `module.requires_grad = False`, which autograd never reads.

As modules are built, it also notes the line that makes or replaces each parameter.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor, nn

from gradwatch.blame import inference, source
from gradwatch.model import events as ev
from gradwatch.model.probe_events import FalseFlagFound
from gradwatch.model.report import MOST_PARAMETERS
from gradwatch.model.subjects import FalseFlag, Leaves, Site
from gradwatch.observe import graph, private
from gradwatch.observe.naming import search
from gradwatch.observe.naming.modules import parameters_in
from gradwatch.observe.naming.paths import Path
from gradwatch.observe.naming.sites import site_of, stack, user_files
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import LeafGroup, TrackedLeaf, leaves_of

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_PATHS = 256


class Family:
    """A family is one outermost module with all its submodules, held weakly."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        self._attributes = self._count_attributes()
        self.ok_at: ev.Moment | None = None
        """This marks the latest check that found no new attribute, which dates a flag that is found later."""

    def living(self) -> list[nn.Module]:
        return [module for ref in self._modules if (module := ref()) is not None]

    def _count_attributes(self) -> int:
        holders: list[object] = list(modules := self.living())
        for module in modules:
            holders += private.own_parameters(module).values()
        return sum(map(len, map(vars, filter(private.is_not_none, holders))))

    def has_new_attributes(self) -> bool:
        """Tell whether the number of attributes on its modules and parameters has changed since the last call."""
        before, self._attributes = self._attributes, self._count_attributes()
        return before != self._attributes


class Names:
    """This class runs the searches for one watch, and keeps what they found besides the leaves' own names."""

    def __init__(self, observer: Observer, given: Mapping[str, object]) -> None:
        self.given = given
        """These are the objects that the user has named in `watch(...)`."""
        self.files: dict[str, None] = {}
        """This holds the user's files that take part."""
        self.by_path: dict[Path, TrackedLeaf] = {}
        """This holds the latest leaf, dead or alive, that each plain variable referred to."""
        self.aliases: dict[str, str] = {}
        """For a tensor that is named by its module's container, this holds the name that a loop's variable gave it at
        the time."""
        self._observer = observer
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def of_module(self, module: nn.Module | None) -> str:
        ref, name = self._modules.get(id(module), (None, ""))
        return "" if module is None else name if ref and ref() is module else type(module).__name__

    def of_tensor(self, tensor: Tensor, frames: Sequence[FrameType]) -> str:
        survey = search.survey(frames, self.given, [tensor])
        return self._name(sighting, survey) if (sighting := survey.tensors.get(id(tensor))) else "<tensor>"

    def _name(self, sighting: search.Sighting, survey: search.Survey) -> str:
        name = sighting.paths[0].name
        if (alias := survey.alias_of(sighting)) and len(self.aliases) < MOST_PARAMETERS:
            self.aliases.setdefault(name, alias)
        return name

    def registering(self, module: nn.Module, name: str, new: nn.Module | Tensor | None, frame: FrameType) -> None:
        """Note the line that makes a parameter, or that replaces one, as the module is about to get `new`."""
        registry, (parameters, children, _) = self._observer.registry, private.members(module)
        if isinstance(new, Tensor):
            tracked = registry.note(new)
            tracked.leaf.made_at, tracked.module = tracked.leaf.made_at or site_of(frame), weakref.proxy(module)
            tracked.member = type(module).__name__, name
        if (old := parameters.get(name, children.get(name))) is not None and old is not new:
            site = site_of(frame)
            for holder, replaced_at in ((old, site), (new, None)):
                for parameter in _parameters_of(holder):
                    registry.note(parameter).leaf.replaced_at = replaced_at

    def survey(self, frame: FrameType) -> search.Survey:
        """Search the program's variables, without naming any leaf."""
        return search.survey(stack(frame), self.given)

    def find(self, frame: FrameType | Sequence[FrameType], wanted: LeafGroup | None = None) -> search.Survey:
        """Name all that can be reached from the stack, and look further for `wanted`."""
        observer, frames = self._observer, stack(frame) if isinstance(frame, FrameType) else frame
        called = (module for ref in tracer().outermost if (module := ref()) is not None)
        survey = search.survey(frames, self.given, wanted.tensors if wanted else (), called)
        self.files |= dict.fromkeys(user_files(frames)) | survey.files
        self._modules = {key: (weakref.ref(module), name) for key, (module, name) in survey.module_names.items()}
        for optimizer, name in survey.optimizers.values():
            subject = observer.optimizers.record_of(observer.optimizers.unwrapped(optimizer)).subject
            if not subject.name and (listed := survey.listed_optimizers.get(id(optimizer))):
                subject.listed_as = listed.name
            subject.name = subject.name or name
        families = {root: Family(modules) for root, modules in survey.modules.items()}
        flags: dict[tuple[str, str], FalseFlag | None] = {}
        flagged: dict[int | None, list[TrackedLeaf]] = {}
        for order, sighting in enumerate(survey.tensors.values()):
            tensor = sighting.tensor
            if not (sighting.is_registered or id(tensor) in observer.registry.leaves):
                continue
            tracked = observer.registry.note(tensor)
            if flag := sighting.flag:
                kind = (flag.holder if flag.module is not None else "", flag.attribute)
                flags[kind] = flags[kind] if kind in flags else self._false_flag(flag)
            found = flags[kind] if flag else None
            if found and not tracked.leaf.false_flag:
                flagged.setdefault(tracked.family and tracked.family.ok_at, []).append(tracked)
            tracked.leaf.false_flag, tracked.family = found, families.get(id(sighting.root))
            self._describe(tracked, sighting, survey, order)
        observer.emit(parameters_in(survey, observer.registry))
        for ok_at, everyone in flagged.items():
            observer.queue.later((), self._emit_flags, leaves_of(everyone), ok_at)
        if wanted and not all(tracked.leaf.is_named for tracked in wanted.tracked):
            self._name_by_results(survey)
            for tracked in wanted.tracked:
                if not tracked.leaf.is_named and tracked.member and tracked.leaf.made_at:
                    tracked.leaf.name = _by_module(*tracked.member, tracked.leaf.made_at)
        return survey

    def _emit_flags(self, leaves: Leaves, ok_at: ev.Moment | None) -> None:
        self._observer.emit(FalseFlagFound(leaves, ok_at.step if ok_at else None))

    def _describe(self, tracked: TrackedLeaf, sighting: search.Sighting, survey: search.Survey, order: int) -> None:
        """Copy what the search has found into a leaf. A name through a module replaces one through a variable."""
        leaf = tracked.leaf
        if not leaf.is_named or (sighting.module is not None and not leaf.is_attribute):
            leaf.name, leaf.is_named, leaf.derived, leaf.order = self._name(sighting, survey), True, None, order
            self._set_paths(tracked, () if sighting.is_registered else sighting.paths)
        if sighting.module is not None:
            tracked.module = weakref.proxy(sighting.module)
            leaf.is_buffer = any(buffer is sighting.tensor for buffer in private.own_buffers(sighting.module).values())
            leaf.is_attribute, leaf.is_alternative, leaf.container = True, sighting.is_alternative, sighting.container

    def _set_paths(self, tracked: TrackedLeaf, paths: Sequence[Path]) -> None:
        tracked.paths = paths
        if paths and (paths[0] in self.by_path or len(self.by_path) < _MOST_PATHS):
            self.by_path[paths[0]] = tracked

    def inherit(self, fresh: Iterable[TrackedLeaf], earlier: Iterable[TrackedLeaf]) -> None:
        """Give new leaves the names of earlier ones, for a loop that makes the same leaves afresh on each step."""
        for new, old in zip(fresh, earlier):
            new.leaf.name, new.leaf.is_named, new.leaf.order = old.leaf.name, old.leaf.is_named, old.leaf.order
            new.leaf.is_attribute = old.leaf.is_attribute
            self._set_paths(new, old.paths)

    def _false_flag(self, flag: search.Flag) -> FalseFlag | None:
        """Find the line that sets a flag, or give `None` if the flag is harmless or no line sets it."""
        is_on_module = flag.module is not None
        if flag.module is not None and any(p.requires_grad == flag.value for p in flag.module.parameters()):
            return None  # the flag only records what was also done properly
        place = inference.flag_assignment(self.files, flag.holder, flag.attribute, flag.value, is_on_module)
        return place and FalseFlag(flag.holder, flag.attribute, flag.value, Site(*place), is_on_module)

    def _name_by_results(self, survey: search.Survey) -> None:
        """Name each leaf that no variable holds after the first result that was made from it alone."""
        results = [sighting for sighting in survey.tensors.values() if graph.node_of(sighting.tensor) is not None]
        for sighting in sorted(results, key=lambda sighting: private.sequence_number(sighting.tensor.grad_fn)):
            leaf = graph.sole_leaf(sighting.tensor.grad_fn)
            tracked = None if leaf is None else self._observer.registry.find(leaf)
            if tracked and not tracked.leaf.is_named and tracked.leaf.size == sighting.tensor.numel():
                tracked.leaf.name, tracked.leaf.is_named = sighting.paths[0].name, True
                tracked.leaf.derived = self._observer.shapes.origin(sighting.tensor.grad_fn)
                tracked.leaf.is_attribute = sighting.module is not None


def _parameters_of(member: nn.Module | Tensor | None) -> Iterable[Tensor]:
    if member is None:
        return ()
    return [member] if isinstance(member, Tensor) else member.parameters()


def _by_module(kind: str, attribute: str, made_at: Site) -> str:
    """Name a parameter that no variable leads to, by the name that its module was given when made, or by its class."""
    statement = source.statement(made_at.file_line)
    assigned = source.targets(statement)
    is_module = len(assigned) == 1 and source.last_name(getattr(statement, "value", assigned[0])) == kind
    return f"{source.last_name(assigned[0]) if is_module else kind}.{attribute}"
