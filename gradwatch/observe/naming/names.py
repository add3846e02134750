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
        """This marks the latest check that found no new attribute. A flag that is found later was set after that
        step."""

    def living(self) -> list[nn.Module]:
        return [module for ref in self._modules if (module := ref()) is not None]

    def _count_attributes(self) -> int:
        holders: list[object] = list(modules := self.living())
        for module in modules:
            holders += private.own_parameters(module).values()
        return sum(map(len, map(vars, filter(private.is_not_none, holders))))

    def has_new_attributes(self) -> bool:
        """Return whether the number of attributes on its modules and parameters has changed since the last call."""
        before, self._attributes = self._attributes, self._count_attributes()
        return before != self._attributes


class Names:
    """This class runs the searches for one watch, and keeps what they found besides the leaves' own names."""

    def __init__(self, observer: Observer, given: Mapping[str, object]) -> None:
        self.given = given
        """These are the objects that the user has named in `watch(...)`."""
        self.files: dict[str, None] = {}
        """These are the user's files that were on the stack in a search, or define a module that it found."""
        self.by_path: dict[Path, TrackedLeaf] = {}
        """This holds the latest leaf, dead or alive, that each plain variable referred to."""
        self.aliases: dict[str, str] = {}
        """This maps a name through a container, such as `tasks['a'].weight`, to the name through the loop's variable,
        `model.weight`. An ignore pattern or a baseline may use either."""
        self._observer = observer
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str]] = {}

    def of_module(self, module: nn.Module | None) -> str:
        """Return the module's name from the latest `find`, or else that of its class. `None` gives ""."""
        if module is None:
            return ""
        ref, name = self._modules.get(id(module), (None, ""))
        return name if ref and ref() is module else type(module).__name__

    def of_tensor(self, tensor: Tensor, frames: Sequence[FrameType]) -> str:
        survey = search.survey(frames, self.given, [tensor])
        return self._name(sighting, survey) if (sighting := survey.tensors.get(id(tensor))) else "<tensor>"

    def _name(self, sighting: search.Sighting, survey: search.Survey) -> str:
        name = sighting.name
        if (alias := survey.alias_of(sighting)) and len(self.aliases) < MOST_PARAMETERS:
            self.aliases.setdefault(name, alias)
        return name

    def registering(self, module: nn.Module, name: str, new: nn.Module | Tensor | None, frame: FrameType) -> None:
        """Note the line that makes a parameter, or that replaces one, as the module is about to get `new`."""
        registry = self._observer.registry
        parameters, children, _ = private.members(module)
        if isinstance(new, Tensor):
            tracked = registry.note(new)
            tracked.leaf.made_at = tracked.leaf.made_at or site_of(frame)
            tracked.module = weakref.proxy(module)
            tracked.member = type(module).__name__, name
        if (old := parameters.get(name, children.get(name))) is not None and old is not new:
            site = site_of(frame)
            for parameter in _parameters_of(old):
                registry.note(parameter).leaf.replaced_at = site
            for parameter in _parameters_of(new):  # `new` may wrap `old`, whose parameters then stay in the model
                registry.note(parameter).leaf.replaced_at = None

    def survey(self, frame: FrameType) -> search.Survey:
        """Search the program's variables, without naming any leaf."""
        return search.survey(stack(frame), self.given)

    def find(self, frame: FrameType | Sequence[FrameType], wanted: LeafGroup | None = None) -> search.Survey:
        """Name the leaves, modules and optimizers that the stack's variables lead to, and return the search's result.

        It also emits the models' unused parameters and any new flags. The leaves in `wanted` are looked for in
        libraries' frames too. One that is still missing is named after a result made from it, or after its module.
        """
        observer = self._observer
        frames = stack(frame) if isinstance(frame, FrameType) else frame
        called = (module for ref in tracer().outermost if (module := ref()) is not None)
        survey = search.survey(frames, self.given, wanted.tensors if wanted else (), called)
        self.files |= dict.fromkeys(user_files(frames)) | survey.files
        self._modules = {key: (weakref.ref(module), name) for key, (module, name) in survey.module_names.items()}
        self._name_optimizers(survey)
        newly_flagged = self._name_leaves(survey)
        observer.emit(parameters_in(survey, observer.registry))
        for ok_at, flagged in newly_flagged.items():
            observer.queue.later((), self._emit_flags, leaves_of(flagged), ok_at)
        if wanted and not all(tracked.leaf.is_named for tracked in wanted.tracked):
            self._name_by_results(survey)
            for tracked in wanted.tracked:
                if not tracked.leaf.is_named and tracked.member and tracked.leaf.made_at:
                    tracked.leaf.name = _by_module(*tracked.member, tracked.leaf.made_at)
        return survey

    def _name_optimizers(self, survey: search.Survey) -> None:
        """Name the optimizers that have no name yet."""
        optimizers = self._observer.optimizers
        for optimizer, name in survey.optimizers.values():
            subject = optimizers.record_of(optimizers.unwrapped(optimizer)).subject
            if not subject.name and (listed := survey.listed_optimizers.get(id(optimizer))):
                subject.listed_as = listed.name
            subject.name = subject.name or name

    def _name_leaves(self, survey: search.Survey) -> dict[ev.Moment | None, list[TrackedLeaf]]:
        """Give each parameter and tracked leaf its name, its family and its flag.

        Return the leaves whose flag is new, grouped by the `ok_at` of the family that they had before.
        """
        registry = self._observer.registry
        families = {root: Family(modules) for root, modules in survey.modules.items()}
        # The source is searched once for each module's flag, and once for all tensors with the same attribute.
        located: dict[tuple[str, str], FalseFlag | None] = {}
        newly_flagged: dict[ev.Moment | None, list[TrackedLeaf]] = {}
        for order, sighting in enumerate(survey.tensors.values()):
            if not (sighting.is_registered or id(sighting.tensor) in registry.leaves):
                continue
            tracked = registry.note(sighting.tensor)
            false_flag = None
            if flag := sighting.flag:
                key = (flag.holder if flag.module is not None else "", flag.attribute)
                if key not in located:
                    located[key] = self._false_flag(flag)
                false_flag = located[key]
            if false_flag and not tracked.leaf.false_flag:
                newly_flagged.setdefault(tracked.family and tracked.family.ok_at, []).append(tracked)
            tracked.leaf.false_flag = false_flag
            tracked.family = families.get(id(sighting.root))
            self._describe(tracked, sighting, survey, order)
        return newly_flagged

    def _emit_flags(self, leaves: Leaves, ok_at: ev.Moment | None) -> None:
        self._observer.emit(FalseFlagFound(leaves, ok_at.step if ok_at else None))

    def _describe(self, tracked: TrackedLeaf, sighting: search.Sighting, survey: search.Survey, order: int) -> None:
        """Copy what the search has found into a leaf. A name through a module replaces one through a variable."""
        leaf = tracked.leaf
        if not leaf.is_named or (sighting.module is not None and not leaf.is_attribute):
            leaf.name = self._name(sighting, survey)
            leaf.is_named = True
            leaf.derived = None
            leaf.order = order
            self._set_paths(tracked, () if sighting.is_registered else sighting.paths)
        if sighting.module is not None:
            tracked.module = weakref.proxy(sighting.module)
            leaf.is_buffer = any(buffer is sighting.tensor for buffer in private.own_buffers(sighting.module).values())
            leaf.is_attribute = True
            leaf.is_alternative = sighting.is_alternative
            leaf.container = sighting.container

    def _set_paths(self, tracked: TrackedLeaf, paths: Sequence[Path]) -> None:
        tracked.paths = paths
        if paths and (paths[0] in self.by_path or len(self.by_path) < _MOST_PATHS):
            self.by_path[paths[0]] = tracked

    def inherit(self, fresh: Iterable[TrackedLeaf], earlier: Iterable[TrackedLeaf]) -> None:
        """Give new leaves the names of earlier ones, for a loop that makes the same leaves afresh on each step."""
        for new, old in zip(fresh, earlier):
            new.leaf.name = old.leaf.name
            new.leaf.is_named = old.leaf.is_named
            new.leaf.order = old.leaf.order
            new.leaf.is_attribute = old.leaf.is_attribute
            self._set_paths(new, old.paths)

    def _false_flag(self, flag: search.Flag) -> FalseFlag | None:
        """Find the line that sets a flag, or return `None` if the flag is harmless or no line sets it."""
        is_on_module = flag.module is not None
        if flag.module is not None and any(p.requires_grad == flag.value for p in flag.module.parameters()):
            return None  # the flag only records what was also done properly
        assignment = inference.flag_assignment(self.files, flag.holder, flag.attribute, flag.value, is_on_module)
        return assignment and FalseFlag(flag.holder, flag.attribute, flag.value, Site(*assignment), is_on_module)

    def _name_by_results(self, survey: search.Survey) -> None:
        """Name each leaf that no variable holds after the first result of the same size that was made from it alone, as
        `w` is in `w = torch.randn(3, requires_grad=True) * 0.1`."""
        results = [sighting for sighting in survey.tensors.values() if graph.node_of(sighting.tensor) is not None]
        for sighting in sorted(results, key=lambda sighting: private.sequence_number(sighting.tensor.grad_fn)):
            leaf = graph.sole_leaf(sighting.tensor.grad_fn)
            tracked = None if leaf is None else self._observer.registry.find(leaf)
            if tracked and not tracked.leaf.is_named and tracked.leaf.size == sighting.tensor.numel():
                tracked.leaf.name = sighting.name
                tracked.leaf.is_named = True
                tracked.leaf.derived = self._observer.shapes.origin(sighting.tensor.grad_fn)
                tracked.leaf.is_attribute = sighting.module is not None


def _parameters_of(member: nn.Module | Tensor | None) -> Iterable[Tensor]:
    if member is None:
        return ()
    return [member] if isinstance(member, Tensor) else member.parameters()


def _by_module(class_name: str, attribute: str, made_at: Site) -> str:
    """Name a parameter that no variable leads to. After `head = nn.Linear(...)` on the line `made_at` it is
    `head.weight`, and after any other kind of statement `Linear.weight`."""
    statement = source.statement(made_at.file_line)
    assigned = source.targets(statement)
    is_module = len(assigned) == 1 and source.last_name(getattr(statement, "value", assigned[0])) == class_name
    return f"{source.last_name(assigned[0]) if is_module else class_name}.{attribute}"
