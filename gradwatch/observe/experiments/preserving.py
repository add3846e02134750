"""Runs the program's own code once more, and undoes what that code changes and prints."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import random
import sys
import threading
import types
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.observe import private, values
from gradwatch.observe.naming.sites import Author, author
from gradwatch.observe.random_state import same_random_state

_MOST_OBJECTS = 200_000
_LONGEST_FOLLOWED = 256
"""A longer list or dictionary is put back, but what it holds is data and is not looked into."""
_LARGEST_TENSOR = 1 << 24
_DICTIONARIES = (dict, OrderedDict, defaultdict, Counter)
_ABSENT = object()


class CannotRun(Exception):
    """An experiment is given up. The text says why, for the report."""


class Snapshot:
    """Of all that some code can reach: closures, the program's globals, attributes, containers, tensors, generators."""

    def __init__(self, roots: Iterable[object], tensors: Iterable[Tensor] = ()) -> None:
        """`tensors` are kept whatever their size, even if they are parameters."""
        self._undo: list[Callable[[], object]] = []
        waiting = list(roots)
        for tensor in tensors:
            self._keep_tensor(tensor)
            self._keep_gradients(tensor)
        seen: set[int] = set()
        for one in waiting:
            if id(one) not in seen:
                seen.add(id(one))
                waiting += self._keep(one)
            if len(waiting) > _MOST_OBJECTS:
                raise CannotRun("the code that would run again can reach too much to put back")

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, one: Any) -> Iterable[object]:
        """Gives what it leads to. Only types are asked, since an attribute of the program's may run its code."""
        kind = type(one)
        if issubclass(kind, Tensor):
            if not issubclass(kind, nn.Parameter) and one.numel() <= _LARGEST_TENSOR:
                self._keep_tensor(one)
            self._keep_gradients(one)
        elif kind in _DICTIONARIES:
            self._undo.append(functools.partial(_restore_dictionary, one, dict(one)))
            return list(one.values()) if len(one) <= 16 * _LONGEST_FOLLOWED else ()
        elif kind in (list, deque, set, tuple):
            if kind is not tuple:
                self._undo.append(functools.partial(_restore_items, one, list(one)))
            return list(one) if len(one) <= _LONGEST_FOLLOWED else ()
        elif kind is types.FunctionType:
            return self._keep_function(one)
        elif kind in (types.MethodType, staticmethod, classmethod):
            return one.__func__, getattr(one, "__self__", None)
        elif kind is functools.partial:
            return one.func, one.args, one.keywords
        elif issubclass(kind, type):
            return [member for base in one.__mro__ if _is_users(base) for member in self._keep_class(base)]
        elif issubclass(kind, nn.Module) or kind is types.SimpleNamespace or _is_users(kind):
            return getattr(one, "__dict__", None) if kind.__dictoffset__ else None, kind
        else:
            self._undo += _keep_state(one)
        return ()

    def _keep_tensor(self, tensor: Tensor) -> None:
        if values.is_ordinary(tensor) and not tensor.is_inference() and not tensor.is_meta and tensor.data_ptr():
            data = private.DATA.__get__(tensor)
            self._undo.append(functools.partial(_restore_tensor, tensor, data, data.clone(), private.version(tensor)))

    def _keep_gradients(self, tensor: Tensor) -> None:
        """A fused backward may add to a weight's `.grad` itself, or to a buffer that the weight carries."""
        if tensor.is_leaf and tensor.requires_grad:
            grad, attributes = private.get_grad(tensor), vars(tensor)
            self._undo.append(functools.partial(private.GRAD.__set__, tensor, grad))
            self._undo.append(functools.partial(_restore_dictionary, attributes, dict(attributes)))
            for one in (grad, *attributes.values()):
                if isinstance(one, Tensor):
                    self._keep_tensor(one)

    def _keep_function(self, function: types.FunctionType) -> list[object]:
        found: list[object] = [function.__defaults__, function.__dict__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                found.append(cell.cell_contents)
                self._undo.append(functools.partial(setattr, cell, "cell_contents", found[-1]))
        if author(function.__code__.co_filename) is Author.USER:
            codes, scope = [function.__code__], function.__globals__
            for code in codes:
                codes += (one for one in code.co_consts if isinstance(one, types.CodeType))
            known = {name: scope[name] for code in codes for name in code.co_names if name in scope}
            self._undo.append(functools.partial(scope.update, known))
            found += known.values()
        return found

    def _keep_class(self, kind: type) -> list[object]:
        before = dict(vars(kind))

        def restore() -> None:
            for name, value in before.items():
                if vars(kind).get(name, _ABSENT) is not value:
                    type.__setattr__(kind, name, value)

        self._undo.append(restore)
        return [value for name, value in before.items() if name not in ("__init__", "__annotations__")]


def _is_users(kind: type) -> bool:
    members = (getattr(one, "__func__", one) if type(one) is staticmethod else one for one in vars(kind).values())
    files = [one.__code__.co_filename for one in members if type(one) is types.FunctionType]
    return kind.__module__ == "__main__" or any(author(file) is Author.USER and file[:1] != "<" for file in files)


def _restore_dictionary(now: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in now.keys() - before.keys():
        del now[key]
    for key, value in before.items():
        if now.get(key, _ABSENT) is not value:
            now[key] = value


def _restore_items(now: Any, before: list[Any]) -> None:
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        now.clear()
        (now.update if type(now) is set else now.extend)(before)


def _restore_tensor(tensor: Tensor, data: Tensor, before: Tensor, version: int) -> None:
    if tensor.data_ptr() != data.data_ptr():
        private.DATA.__set__(tensor, data)
    if 0 not in data.stride() and not torch.equal(data, before):
        data.copy_(before)
    if private.version(tensor) != version:
        private.set_version(tensor, version)


def _keep_state(one: Any) -> list[Callable[[], object]]:
    """Of a random generator or an array."""
    kind, numpy = type(one), sys.modules.get("numpy")
    if kind is torch.Generator or (numpy and kind.__name__ == "RandomState"):
        return [functools.partial(one.set_state, one.get_state())]
    if kind is random.Random:
        return [functools.partial(one.setstate, one.getstate())]
    if numpy and kind.__name__ == "Generator" and kind.__module__.startswith("numpy."):
        return [functools.partial(setattr, one.bit_generator, "state", one.bit_generator.state)]
    if numpy and kind is numpy.ndarray and one.flags.writeable and one.size <= _LARGEST_TENSOR:
        return [functools.partial(numpy.copyto, one, one.copy())]
    return []


class _Muted(io.TextIOBase):
    """Drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Nothing is printed, and the global random generators end as they began."""
    out, err = contextlib.redirect_stdout(_Muted(sys.stdout)), contextlib.redirect_stderr(_Muted(sys.stderr))
    with same_random_state(), out, err, warnings.catch_warnings(), torch.autograd.set_detect_anomaly(False):
        warnings.simplefilter("ignore")
        yield


def is_distributed() -> bool:
    """Could the program's code wait for another process, which does not run the same experiment?"""
    api = torch.distributed
    return api.is_available() and api.is_initialized() and api.get_world_size() > 1


def runs_a_pass(function: Any) -> bool:
    """Might this Function's backward call `backward()` itself, and so add to gradients?"""
    code = getattr(getattr(function.backward, "__wrapped__", function.backward), "__code__", None)
    return code is None or "backward" in code.co_names
