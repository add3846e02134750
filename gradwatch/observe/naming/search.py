"""This module finds the user's names for tensors, modules and optimizers, such as `model.head.weight`.

It searches outward from the variables on the stack, through lists, dicts, attributes and submodules, and runs none of
the program's code. `survey` is the way in, and `names.py` gives the names that it finds to the tracked leaves.
`gradwatch.why`, `--capture`, `--record` and the probe for `retained-graph` use the same search.

The search is bounded in depth and in size, so it can miss a tensor. It also notes flags that resemble `requires_grad`.
`look_up` follows a known path again, to see what it leads to now. A path's `scope` says where its first variable
lives: it is the `id` of a function's code or of a module's globals, or else `_BY_CLASS` or `_NAMED_BY_USER`.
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
"""This is the scope of a path that no user would write, as through a library's private attributes. A module that is
found that way is named by its class, an optimizer gets no name, and a bare tensor is skipped."""
_NAMED_BY_USER = 0
"""This is the scope of a name that the user has given in `watch(...)`."""
_DEEPEST = 5
"""The search goes through at most this many containers and plain objects in a row. Submodules do not count."""
_MOST_OBJECTS = 5000
"""One search opens at most this many containers and plain objects."""
_MOST_ITEMS = 64
_MOST_TENSOR_ITEMS = 20_000
"""The first `_MOST_ITEMS` of a container are read, and this many more if those end in a module or a trainable tensor.
"""
_MOST_PATHS = 4
_DEEPEST_IN_MODULE = 2
"""In a module's attribute, the search goes through at most this many nested lists and dicts."""
_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_MODULE_STATE = frozenset({*vars(nn.Module()), private.TRACED_INNER})
"""These attributes of a module are PyTorch's own. What they hold is reached through `private.members`."""

Found = tuple[Path, Any]
"""This is an object, with the path by which the search came to it."""


class Flag(NamedTuple):
    """This is a boolean attribute that autograd never reads, though it looks like `requires_grad`: a misspelling,
    `trainable`, or `requires_grad` itself on a module. `holder` is the name of the tensor or module that has it."""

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
    """This is true if it is one of that module's parameters."""
    is_alternative: bool = False
    """This is true if it sits in a `ModuleDict`, whose entries a program chooses between."""
    container: str | None = None
    """This names the plain list or dict that hides it from `parameters()`, if one does."""
    flag: Flag | None = None
    """This is the flag on the tensor itself, or else on the nearest module that holds it."""

    @property
    def name(self) -> str:
        return self.paths[0].name


class _Holder(NamedTuple):
    """This is what a `Sighting` inherits from the modules and containers on the way to it."""

    module: nn.Module | None = None
    root: nn.Module | None = None
    is_alternative: bool = False
    container: str | None = None
    flag: Flag | None = None


def _flag_among(owner: object, attributes: Iterable[tuple[str, Any]], path: Path) -> Flag | None:
    """Return the first of the owner's attributes that is a `Flag`, whether its value is true or false."""
    for attribute, value in attributes:
        if type(value) is bool and resembles_requires_grad(attribute):
            return Flag(path.name, attribute, value, owner if isinstance(owner, nn.Module) else None)
    return None


def _is(value: object, kind: type | tuple[type, ...]) -> bool:
    """Do what `isinstance` does without asking the object, whose `__class__` may be a proxy's property."""
    return issubclass(type(value), kind)


def _attributes(value: object) -> Mapping[str, Any]:
    """Return an object's attributes from its `__dict__` or its slots, without running its `__getattr__`."""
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
    """Return the first members of a container, or an object's attributes, as (is an attribute, key, value). A container
    of parameters or modules is gone through much further."""
    items: Iterator[tuple[Any, Any]]
    if _is(value, dict):
        items = iter(dict.items(value))
    elif kind := next((kind for kind in (list, tuple, deque) if _is(value, kind)), None):
        items = enumerate(kind.__iter__(value))
    else:
        return [(True, name, child) for name, child in list(_attributes(value).items())]
    first = list(islice(items, _MOST_ITEMS))
    last: Any
    _, last = first[-1] if first else (None, None)
    if _is(last, nn.Module) or (_is(last, Tensor) and last.requires_grad):
        first += islice(items, _MOST_TENSOR_ITEMS)
    return [(False, key, child) for key, child in first if type(key) in (str, int)]


def _by_class(module: nn.Module) -> Path:
    """Return a path that names a module by its class, for one that no variable of the user's leads to."""
    return Path.of_variable(_BY_CLASS, type(module).__name__)


@functools.lru_cache(maxsize=1024)
def _is_from_a_library(module: str) -> bool:
    return author(getattr(sys.modules.get(module), "__file__", None) or "") in (Author.LIBRARY, Author.TORCH)


def _user_paths(found: list[Found]) -> list[tuple[Path, int]]:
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


def _rank(found: Found) -> tuple[int, bool, bool, int]:
    """Return a sort key for a module: the largest first, then a path that the user would write, one that does not
    begin with `self`, and a short one."""
    path, module = found
    return -_size(module), path.scope == _BY_CLASS, path.variable == "self", len(path.keys)


@dataclass
class Survey:
    """This holds what one search found, by `id`. It holds the tensors, so it must not be kept."""

    tensors: dict[int, Sighting] = field(default_factory=dict)
    optimizers: dict[int, tuple[torch.optim.Optimizer, str]] = field(default_factory=dict)
    """Each has its name, which is "" if only a library's private attribute leads to it."""
    modules: dict[int, list[nn.Module]] = field(default_factory=dict)
    """The modules are listed by the `id` of the outermost module that holds them."""
    module_names: dict[int, tuple[nn.Module, str]] = field(default_factory=dict)
    bounded: set[str] = field(default_factory=set)
    """This holds the names of the deques with a `maxlen`, which cannot grow without end."""
    files: dict[str, None] = field(default_factory=dict)
    """This holds the user's files that define the modules found."""
    aliases: dict[int, tuple[str, str]] = field(default_factory=dict)
    """For an outermost module that is named by its container, this holds that name and the shorter one through a
    variable."""
    listed_optimizers: dict[int, Path] = field(default_factory=dict)
    """For an optimizer that is named by a loop's variable, this has its path in its container."""
    _seen: dict[int, object] = field(default_factory=dict)
    """These modules and containers have been visited. Holding them keeps their `id` from being reused."""
    _module_classes: set[type] = field(default_factory=set)

    def search(self, roots: list[Found]) -> None:
        """Add all that can be reached from these variables.

        Names through the largest module win, so that `model.head.weight` beats a loop's `layer.weight` or `p`. A
        module that a loop's variable still holds is named like the others in its container, as `models[2]`.
        """
        routes = Routes()
        modules, tensors, optimizers = self._walk(roots, routes)
        for path, optimizer in optimizers:
            self.optimizers.setdefault(id(optimizer), (optimizer, "" if path.scope == _BY_CLASS else path.name))
        self.listed_optimizers |= routes.in_containers(_user_paths(optimizers))
        ranked = sorted(modules, key=_rank)
        listed = routes.in_containers(_user_paths(ranked))
        for path, module in ranked:
            if id(module) in listed and id(module) not in self._seen:
                self.aliases[id(module)] = listed[id(module)].name, path.name
            self._add_module(module, listed.get(id(module), path), _Holder(root=module))
        for path, tensor in tensors:
            self._add_tensor(tensor, path, _Holder())

    def alias_of(self, sighting: Sighting) -> str | None:
        """Return the tensor's name through a variable, where a container has named it."""
        listed, short = self.aliases.get(id(sighting.root), ("", ""))
        return short + sighting.name.removeprefix(listed) if listed else None

    def _walk(self, roots: list[Found], routes: Routes) -> tuple[list[Found], list[Found], list[Found]]:
        """Go breadth first through containers and plain objects, and return the modules, tensors and optimizers met."""
        modules, tensors, optimizers = [], [], []
        queue = deque((path, value, 0) for path, value in roots)
        budget = len(self._seen) + _MOST_OBJECTS
        while queue:
            path, value, depth = queue.popleft()
            is_private = path.scope == _BY_CLASS
            if _is(value, Tensor):
                if not is_private:
                    tensors.append((path, value))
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
                queue.extend((child_path, child, depth + 1) for child_path, child in self._next_steps(value, path))
        return modules, tensors, optimizers

    def _next_steps(self, value: Any, path: Path) -> Iterator[Found]:
        """Yield the members of a container or a plain object that may lead further. Our own objects have none."""
        if type(value).__module__.partition(".")[0] == "gradwatch":
            return
        try:
            children = self._members_of(value, path)
        except RuntimeError:  # another thread resized it
            return
        is_foreign = _is_from_a_library(type(value).__module__)
        for is_attribute, key, child in children:
            if not _is(child, _ATOMS):
                is_private = is_foreign and is_attribute and key.startswith("_")
                yield Path(_BY_CLASS, ()) if is_private else path.to(is_attribute, key), child

    def _members_of(self, value: Any, path: Path) -> list[tuple[bool, Any, Any]]:
        """Return `_children(value)`, and note the value in `bounded` if it is a deque with a `maxlen`."""
        if _is(value, deque) and value.maxlen is not None:
            self.bounded.add(path.name)
        return _children(value)

    def _add_module(self, module: nn.Module, path: Path, holder: _Holder) -> None:
        """Name a module, and all its tensors and submodules, unless it has been named already."""
        if id(module) in self._seen:
            return
        self._seen[id(module)] = module
        self.modules.setdefault(id(holder.root), []).append(module)
        self.module_names[id(module)] = module, path.name
        if type(module) not in self._module_classes:
            self._module_classes.add(type(module))
            code = getattr(vars(type(module)).get("__init__"), "__code__", None)
            if code and author(code.co_filename) is Author.USER:
                self.files[code.co_filename] = None
        own = [(name, value) for name, value in list(vars(module).items()) if name not in _MODULE_STATE]
        holder = holder._replace(module=module, flag=_flag_among(module, own, path) or holder.flag)
        parameters, children, buffers = private.members(module)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if _is(tensor, Tensor):
                self._add_tensor(tensor, path.attribute(name), holder, is_registered=name in parameters)
        inner = holder._replace(is_alternative=True) if isinstance(module, nn.ModuleDict) else holder
        for name, child in list(children.items()):
            if _is(child, nn.Module):
                self._add_module(child, path if name == private.COMPILED_CHILD else path.attribute(name), inner)
        for name, value in own:
            if not _is(value, _ATOMS):
                self._add_attribute(value, path.attribute(name), holder, depth=0)

    def _add_attribute(self, value: Any, path: Path, holder: _Holder, depth: int) -> None:
        if _is(value, Tensor):
            self._add_tensor(value, path, holder)
        elif _is(value, nn.Module):
            self._add_module(value, path, holder)
        elif _is(value, torch.optim.Optimizer):
            self.optimizers.setdefault(id(value), (value, path.name))
        elif _is(value, (list, tuple, dict, deque)) and depth < _DEEPEST_IN_MODULE:
            holder = holder._replace(container=holder.container or path.name)
            for is_attribute, key, child in self._members_of(value, path):
                self._add_attribute(child, path.to(is_attribute, key), holder, depth + 1)

    def _add_tensor(self, tensor: Tensor, path: Path, holder: _Holder, is_registered: bool = False) -> None:
        """Note a path to a tensor. A path to a registered parameter, with no plain list or dict on the way, replaces
        all paths of other kinds."""
        known = self.tensors.get(id(tensor))
        is_parameter_path = is_registered and not holder.container
        if known is None or (is_parameter_path and (not known.is_registered or known.container)):
            flag = _flag_among(tensor, vars(tensor).items(), path) or holder.flag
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
        elif len(known.paths) < _MOST_PATHS:
            known.paths.append(path)


def _roots(frames: Sequence[types.FrameType]) -> list[Found]:
    """Return the variables of these frames, and the globals of those that are the user's."""
    scopes: dict[int, Mapping[str, Any]] = {}
    for frame in reversed(frames):
        if author(frame.f_code.co_filename) is Author.USER:
            scopes.setdefault(id(frame.f_globals), dict(frame.f_globals))
        if frame.f_code.co_name != "<module>":
            scopes[id(frame.f_code)] = variables(frame)
    return [
        (Path.of_variable(scope, name), value)
        for scope, namespace in scopes.items()
        for name, value in namespace.items()
        # Names with `@` or `.` are made by pytest and by comprehensions. IPython keeps each cell's result under `_`,
        # `_3`, `Out` and `_oh`.
        if not name.startswith(("__", "@", ".")) and name.strip("_0123456789") not in ("", "Out", "oh")
    ]


def survey(
    frames: Sequence[types.FrameType],
    given: Mapping[str, object],
    wanted: Sequence[Tensor] = (),
    called: Iterable[nn.Module] = (),
) -> Survey:
    """Search the objects that the user has `given` names in `watch(...)`, and then the user's frames.

    While a `wanted` tensor is missing, go on to the frames of libraries, and then to the modules that were seen being
    `called`, which are named by their class.
    """
    result = Survey()
    for name, value in given.items():
        result.search([(Path.of_variable(_NAMED_BY_USER, name), value)])
    for who in (Author.USER, Author.LIBRARY):
        result.search(_roots([frame for frame in frames if author(frame.f_code.co_filename) is who]))
        if all(id(tensor) in result.tensors for tensor in wanted):
            return result
    result.search([(_by_class(module), module) for module in called])
    return result


def look_up(path: Path, frames: Sequence[types.FrameType]) -> Tensor | None:
    """Return the tensor that the path leads to now, or `None` if it leads to none or its scope is not among these
    frames."""
    value: Any = None
    for frame in frames:
        if id(frame.f_code) == path.scope:
            value = variables(frame).get(path.variable)
            break
        if id(frame.f_globals) == path.scope:
            value = frame.f_globals.get(path.variable)
            break
    for is_attribute, key in path.keys[1:]:
        if _is(value, nn.Module):
            tables = (*private.members(value), vars(value))
            value = next((table[key] for table in tables if key in table), None)
        else:
            value = next((child for *step, child in _children(value) if step == [is_attribute, key]), None)
    return value if _is(value, Tensor) else None
