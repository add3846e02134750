"""This module finds the user's names for tensors, modules and optimizers, such as `model.head.weight`.

It searches outward from the variables on the stack, through lists, dicts, attributes and submodules, and runs none of
the program's code. `survey` is the way in, and `names.py` gives the names that it finds to the tracked leaves.
`gradwatch.why`, `--capture`, `--record` and the probe for `retained-graph` use the same search.

The search is bounded in depth and in size, so it can miss a tensor. It also notes flags that resemble `requires_grad`.
`look_up` follows a known path again, to see what it leads to now.
"""

from __future__ import annotations

import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwatch.model.subjects import resembles_requires_grad
from gradwatch.observe import private
from gradwatch.observe.naming.paths import Path, Routes
from gradwatch.observe.naming.sites import Author, author, variables

_BY_CLASS = -1
"""This is the scope of a path through a library's private attributes, which no user would write."""
_DEEPEST = 5
"""The search goes through at most this many containers and plain objects in a row. Submodules do not count."""
_MOST_OBJECTS = 5000
_MOST_ITEMS = 64
_MOST_TENSOR_ITEMS = 20_000
_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_MODULE_STATE = frozenset({*vars(nn.Module()), private.TRACED_INNER})
"""These attributes of a module are PyTorch's own. What they hold is reached through `private.members`."""

Found = tuple[Path, Any]
"""This is an object, with the path by which the search came to it."""


class Flag(NamedTuple):
    """This is a boolean attribute whose name resembles `requires_grad`, on the tensor or module called `holder`."""

    holder: str
    attribute: str
    value: bool
    module: nn.Module | None


@dataclass
class Sighting:
    """This is a tensor that the search has found, with up to four paths to it, the best first."""

    tensor: Tensor
    paths: list[Path]
    module: nn.Module | None = None
    """This is the innermost module that holds it, and `root` is the outermost."""
    root: nn.Module | None = None
    is_registered: bool = False
    """This tells whether it is one of that module's parameters."""
    is_alternative: bool = False
    """This tells whether it sits in a `ModuleDict`, whose entries a program chooses between."""
    container: str | None = None
    """This names the plain list or dict that hides it from `parameters()`, if one does."""
    flag: Flag | None = None


class _Holder(NamedTuple):
    """This is what a `Sighting` inherits from the modules and containers on the way to it."""

    module: nn.Module | None = None
    root: nn.Module | None = None
    is_alternative: bool = False
    container: str | None = None
    flag: Flag | None = None


def _false_flag(owner: object, attributes: Iterable[tuple[str, Any]], path: Path) -> Flag | None:
    for attribute, value in attributes:
        if type(value) is bool and resembles_requires_grad(attribute):
            return Flag(path.name, attribute, value, owner if isinstance(owner, nn.Module) else None)
    return None


def _is(value: object, kind: type | tuple[type, ...]) -> bool:
    """Do what `isinstance` does without asking the object, whose `__class__` may be a proxy's property."""
    return issubclass(type(value), kind)


def _attributes(value: object) -> Mapping[str, Any]:
    """Give an object's attributes from its `__dict__` or its slots, without running its `__getattr__`."""
    try:
        state = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        slots = [(name, slot) for name, slot in vars(type(value)).items() if type(slot) is types.MemberDescriptorType]
        state = {}
        if "__slots__" in vars(type(value)):
            for name, slot in slots:
                try:
                    state[name] = slot.__get__(value)
                except AttributeError:
                    continue
    return state if type(state) is dict else {}


def _children(value: Any) -> list[tuple[bool, Any, Any]]:
    """Give the first members of a container, or an object's attributes, as (is an attribute, key, value). A container
    of parameters or modules is gone through much further."""
    items: Iterator[tuple[Any, Any]]
    if _is(value, dict):
        items = iter(dict.items(value))
    elif kind := next((kind for kind in (list, tuple, deque) if _is(value, kind)), None):
        items = enumerate(kind.__iter__(value))
    else:
        return [(True, name, child) for name, child in list(_attributes(value).items())]
    first = list(islice(items, _MOST_ITEMS))
    if first and _is(last := first[-1][1], (Tensor, nn.Module)) and (_is(last, nn.Module) or last.requires_grad):
        first += islice(items, _MOST_TENSOR_ITEMS)
    return [(False, key, child) for key, child in first if type(key) in (str, int)]


def _by_class(module: nn.Module) -> Path:
    """Give a path that names a module by its class, for one that no variable of the user's leads to."""
    return Path(_BY_CLASS, ((True, type(module).__name__),))


@functools.lru_cache(maxsize=1024)
def _is_from_a_library(module: str) -> bool:
    return author(getattr(sys.modules.get(module), "__file__", None) or "") in (Author.LIBRARY, Author.TORCH)


def _public(found: list[Found]) -> list[tuple[Path, int]]:
    return [(path, id(value)) for path, value in found if path.scope != _BY_CLASS]


def _size(module: nn.Module) -> int:
    """Count the parameters of a module and its submodules."""
    seen, waiting, count = {id(module)}, [module], 0
    while waiting:
        parameters, children, _ = private.members(waiting.pop())
        count += len(parameters)
        fresh = [child for child in children.values() if child is not None and id(child) not in seen]
        seen.update(map(id, fresh))
        waiting += fresh
    return count


@dataclass
class Survey:
    """This holds what one search found, by `id`. It holds the tensors, so it must not be kept."""

    tensors: dict[int, Sighting] = field(default_factory=dict)
    optimizers: dict[int, tuple[torch.optim.Optimizer, str]] = field(default_factory=dict)
    modules: dict[int, list[nn.Module]] = field(default_factory=dict)
    """The modules are listed by the `id` of the outermost module that holds them."""
    module_names: dict[int, tuple[nn.Module, str]] = field(default_factory=dict)
    bounded: set[str] = field(default_factory=set)
    """This holds the names of deques with a maximum length."""
    files: dict[str, None] = field(default_factory=dict)
    """This holds the user's files that define the modules found."""
    aliases: dict[int, tuple[str, str]] = field(default_factory=dict)
    """For an outermost module that is named by its container, this holds that name and the shorter one through a
    variable."""
    listed_optimizers: dict[int, Path] = field(default_factory=dict)
    """For an optimizer that is named by a loop's variable, this has its path in its container."""
    _seen: dict[int, object] = field(default_factory=dict)
    _kinds: set[type] = field(default_factory=set)

    def search(self, roots: list[Found]) -> None:
        """Add all that can be reached from these variables.

        Names through the largest module win, so that `model.head.weight` beats a loop's `layer.weight` or `p`.
        """
        routes = Routes()
        modules, tensors, optimizers = self._spread(roots, routes)
        for path, optimizer in optimizers:
            self.optimizers.setdefault(id(optimizer), (optimizer, "" if path.scope == _BY_CLASS else path.name))
        self.listed_optimizers |= routes.in_containers(_public(optimizers))
        sized = [
            (-_size(m), path.scope == _BY_CLASS, path.keys[0][1] == "self", len(path.keys), path, m)
            for path, m in modules
        ]
        ranked = [(path, module) for *_, path, module in sorted(sized, key=lambda entry: entry[:4])]
        listed = routes.in_containers(_public(ranked))
        for path, module in ranked:
            if id(module) in listed and id(module) not in self._seen:
                self.aliases[id(module)] = listed[id(module)].name, path.name
            self._enter(module, listed.get(id(module), path), _Holder(root=module))
        for path, tensor in tensors:
            self._sight(tensor, path, _Holder())

    def alias_of(self, sighting: Sighting) -> str | None:
        """Give the tensor's name through a variable, where a container has named it."""
        listed, short = self.aliases.get(id(sighting.root), ("", ""))
        return short + sighting.paths[0].name.removeprefix(listed) if listed else None

    def _spread(self, roots: list[Found], routes: Routes) -> tuple[list[Found], list[Found], list[Found]]:
        """Go breadth first through containers and plain objects, and give the modules, tensors and optimizers met."""
        modules, tensors, optimizers = [], [], []
        queue = deque((path, value, 0) for path, value in roots)
        budget = len(self._seen) + _MOST_OBJECTS
        while queue:
            path, value, depth = queue.popleft()
            is_private = path.scope == _BY_CLASS
            if _is(value, Tensor):
                tensors += [] if is_private else [(path, value)]
            elif _is(value, nn.Module):
                modules.append((_by_class(value) if is_private else path, value))
            elif _is(value, torch.optim.Optimizer):
                optimizers.append((path, value))
            elif id(value) in self._seen:
                if not is_private:
                    routes.add(id(value), path)
            elif not _is(value, _ATOMS) and depth < _DEEPEST and len(self._seen) < budget:
                self._seen[id(value)] = value
                routes.add(id(value), path)
                if type(value).__module__.partition(".")[0] != "gradwatch":
                    try:
                        children = self._open(value, path)
                    except RuntimeError:  # another thread resized it
                        continue
                    is_foreign = _is_from_a_library(type(value).__module__)
                    for is_attribute, key, child in children:
                        if not _is(child, _ATOMS):
                            is_private = is_foreign and is_attribute and key.startswith("_")
                            queue.append(
                                (Path(_BY_CLASS, ()) if is_private else path.to(is_attribute, key), child, depth + 1)
                            )
        return modules, tensors, optimizers

    def _open(self, value: Any, path: Path) -> list[tuple[bool, Any, Any]]:
        if _is(value, deque) and value.maxlen is not None:
            self.bounded.add(path.name)
        return _children(value)

    def _enter(self, module: nn.Module, path: Path, holder: _Holder) -> None:
        """Name a module, and all its tensors and submodules, unless it has been named already."""
        if id(module) in self._seen:
            return
        self._seen[id(module)] = module
        self.modules.setdefault(id(holder.root), []).append(module)
        self.module_names[id(module)] = module, path.name
        if type(module) not in self._kinds:
            self._kinds.add(type(module))
            code = getattr(vars(type(module)).get("__init__"), "__code__", None)
            if code and author(code.co_filename) is Author.USER:
                self.files[code.co_filename] = None
        own = [item for item in list(vars(module).items()) if item[0] not in _MODULE_STATE]
        holder = _Holder(module, *holder[1:-1], _false_flag(module, own, path) or holder.flag)
        parameters, children, buffers = private.members(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if _is(tensor, Tensor):
                self._sight(tensor, path.to(True, name), holder, is_registered=name in parameters)
        inner = holder._replace(is_alternative=True) if isinstance(module, nn.ModuleDict) else holder
        for name, child in list(children.items()):
            if _is(child, nn.Module):
                self._enter(child, path if name == private.COMPILED_CHILD else path.to(True, name), inner)
        for name, value in own:
            if not _is(value, _ATOMS):
                self._enter_attribute(value, path.to(True, name), holder, depth=0)

    def _enter_attribute(self, value: Any, path: Path, holder: _Holder, depth: int) -> None:
        if _is(value, Tensor):
            self._sight(value, path, holder)
        elif _is(value, nn.Module):
            self._enter(value, path, holder)
        elif _is(value, torch.optim.Optimizer):
            self.optimizers.setdefault(id(value), (value, path.name))
        elif _is(value, (list, tuple, dict, deque)) and depth < 2:
            holder = holder._replace(container=holder.container or path.name)
            for is_attribute, key, child in self._open(value, path):
                self._enter_attribute(child, path.to(is_attribute, key), holder, depth + 1)

    def _sight(self, tensor: Tensor, path: Path, holder: _Holder, is_registered: bool = False) -> None:
        """Note a path to a tensor. A path to a registered parameter takes the place of any other."""
        known = self.tensors.get(id(tensor))
        if known is None or (is_registered and (not known.is_registered or known.container) and not holder.container):
            flag = _false_flag(tensor, vars(tensor).items(), path) or holder.flag
            self.tensors[id(tensor)] = Sighting(
                tensor,
                [path],
                holder.module,
                holder.root,
                is_registered,
                holder.is_alternative,
                holder.container,
                flag,
            )
        elif len(known.paths) < 4:
            known.paths.append(path)


def _roots(frames: Sequence[types.FrameType]) -> list[Found]:
    """Give the variables of these frames, and the globals of those that are the user's."""
    scopes: dict[int, Mapping[str, Any]] = {}
    for frame in reversed(frames):
        if author(frame.f_code.co_filename) is Author.USER:
            scopes.setdefault(id(frame.f_globals), dict(frame.f_globals))
        if frame.f_code.co_name != "<module>":
            scopes[id(frame.f_code)] = variables(frame)
    return [
        (Path(scope, ((True, name),)), value)
        for scope, found in scopes.items()
        for name, value in found.items()
        # IPython keeps each cell's result under `_`, `_3` and `Out`.
        if not name.startswith(("__", "@", ".")) and name.strip("_0123456789") not in ("", "Out", "oh")
    ]


def survey(
    frames: Sequence[types.FrameType],
    given: Mapping[str, object],
    wanted: Sequence[Tensor] = (),
    called: Iterable[nn.Module] = (),
) -> Survey:
    """Search the given names and the user's frames. While a wanted tensor is missing, go on to libraries' frames, and
    to the modules that were `called`, which go by their class."""
    result = Survey()
    for name, value in given.items():
        result.search([(Path(0, ((True, name),)), value)])
    for who in (Author.USER, Author.LIBRARY):
        result.search(_roots([frame for frame in frames if author(frame.f_code.co_filename) is who]))
        if all(id(tensor) in result.tensors for tensor in wanted):
            return result
    result.search([(_by_class(module), module) for module in called])
    return result


def look_up(path: Path, frames: Sequence[types.FrameType]) -> Tensor | None:
    """Give the tensor that the path leads to now."""
    value: Any = None
    for frame in frames:
        if id(frame.f_code) == path.scope:
            value = variables(frame).get(path.keys[0][1])
            break
        if id(frame.f_globals) == path.scope:
            value = frame.f_globals.get(path.keys[0][1])
            break
    for step in path.keys[1:]:
        if _is(value, nn.Module):
            tables = (*private.members(value), vars(value))
            value = next((table[step[1]] for table in tables if step[1] in table), None)
        else:
            value = next((child for *key, child in _children(value) if tuple(key) == step), None)
    return value if _is(value, Tensor) else None
