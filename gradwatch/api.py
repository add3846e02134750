"""This module defines the functions that `import gradwatch` offers, such as `watch`, `why`, `expect` and `compare`.

They leave the work to `gradwatch.run`, and `compare` to `gradwatch.records`. `Watch` and `Watched` decide how long a
watch lasts: for one `with` block, or from a decorated function's first call until it is closed.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

from gradwatch.model.errors import UsageError
from gradwatch.records.comparison import Comparison
from gradwatch.report.answers import Expectation, Terms, Why
from gradwatch.report.report import Report
from gradwatch.run import expecting, reasons, watcher
from gradwatch.run.coordinator import Callbacks
from gradwatch.run.flight_recorder import checked_folder
from gradwatch.run.recording import Recording, Records
from gradwatch.run.saving import writer_for
from gradwatch.run.settings import Settings, resolve
from gradwatch.run.trackers import Log, Tracker, tracker
from gradwatch.run.watcher import Watcher

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Watch:
    """`gradwatch.watch()` returns this context manager and decorator. Each `with` block starts a fresh report."""

    def __init__(
        self,
        settings: Settings,
        names: Mapping[str, object] | None,
        log: Log | Tracker | None = None,
        recording: Recording | None = None,
        log_every: int | None = None,
        save: Callable[[Report], None] | None = None,
    ) -> None:
        def make(is_scoped: bool = False) -> Watcher:
            """Return a new watcher. With `is_scoped` it observes only between its `enter()` and `leave()`."""
            extensions = list(watcher.extensions_for(settings))
            if recording:
                extensions.append(Records(recording))
            return Watcher(
                settings,
                names=names,
                callbacks=Callbacks(on_change=save, on_end=save),
                extensions=extensions,
                is_scoped=is_scoped,
                log=log,
                measure_every=log_every,
            )

        self._make = make
        self._open: list[Watcher] = []
        self._last = Report(complete=False)

    @property
    def report(self) -> Report:
        """This is what has been found so far, or in the block that ended last."""
        return self._open[-1].report if self._open else self._last

    def __enter__(self) -> Watch:
        self._open.append(self._make())
        self._open[-1].start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ending = self._open.pop()
        self._last = ending.stop(error)
        # With `strict`, an error that was found only as the watch ended has not been raised yet.
        if error is None and (failure := ending.coordinator.publisher.unraised_error(self._last)):
            raise failure

    def __call__(self, function: Callable[_P, _R]) -> Watched[_P, _R]:
        if not callable(function) or inspect.isclass(function):
            raise UsageError(
                f"`watch` decorates a function, not {function!r}; give a model as `names={{'model': model}}`"
            )
        return Watched(function, self._make)


class Watched(Generic[_P, _R]):
    """Decorating a function gives this wrapper. One watch lasts from its first call until `close` or Python's exit."""

    def __init__(self, function: Callable[_P, _R], make: Callable[..., Watcher]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._start = functools.partial(make, is_scoped=True)
        self._watcher: Watcher | None = None
        self._last = Report(complete=False)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)  # by name, like the function that it stands for

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Call the function under watch, starting the watch if this is the first call."""
        if self._watcher is None or not self._watcher.is_running:
            self._watcher = self._start()
            self._watcher.start()
            atexit.register(self._finish)
        current = self._watcher
        current.enter()
        try:
            result = self._function(*args, **kwargs)
        except Exception as error:
            current.explain(error)
            # Leave this wrapper's frame out of the traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            current.leave()
        return _stepwise(result, current) if isinstance(result, types.GeneratorType) else result  # type: ignore[return-value]

    @property
    def report(self) -> Report:
        """This is what has been found so far, or by the watch that was closed last."""
        return self._watcher.report if self._watcher else self._last

    def close(self) -> Report:
        """End the watch and print its report. A later call of the function starts a new one."""
        ending = self._watcher
        self._finish()
        if ending and (failure := ending.coordinator.publisher.unraised_error(self._last)):
            raise failure
        return self._last

    def _finish(self) -> None:
        atexit.unregister(self._finish)
        ending, self._watcher = self._watcher, None
        if ending:
            self._last = ending.stop()


def _stepwise(generator: Any, current: Watcher) -> Iterator[Any]:
    """Keep watching while a generator runs, since its body starts only after the call has returned."""
    current.enter()
    try:
        return (yield from generator)  # type: ignore[no-any-return]
    finally:
        current.leave()


@overload
def watch(function: Callable[_P, _R], /) -> Watched[_P, _R]: ...


@overload
def watch(
    *,
    strict: bool | None = None,
    quiet: bool | None = None,
    ignore: Iterable[str] | None = None,
    names: Mapping[str, object] | None = None,
    thorough: bool | None = None,
    experiments: bool | None = None,
    log: Log | Literal["wandb", "mlflow"] | None = None,
    log_every: int | None = None,
    record: str | os.PathLike[str] | None = None,
    save: str | os.PathLike[str] | None = None,
    pdb: bool = False,
    capture: str | os.PathLike[str] | None = None,
) -> Watch: ...


def watch(
    function: Callable[_P, _R] | None = None,
    /,
    *,
    strict: bool | None = None,
    quiet: bool | None = None,
    ignore: Iterable[str] | None = None,
    names: Mapping[str, object] | None = None,
    thorough: bool | None = None,
    experiments: bool | None = None,
    log: Log | Literal["wandb", "mlflow"] | None = None,
    log_every: int | None = None,
    record: str | os.PathLike[str] | None = None,
    save: str | os.PathLike[str] | None = None,
    pdb: bool = False,
    capture: str | os.PathLike[str] | None = None,
) -> Watch | Watched[_P, _R]:
    """Watch a `with` block or a function for stale, lost and corrupt gradients.

    `strict` raises `GradientError` as soon as an error is certain. `quiet` prints nothing. `ignore` drops rules, as
    `"rule"` or `"rule:tensor-glob"`. `names` gives modules and tensors other names than the program's variables do.
    `thorough` runs every check on every step, which is slower. `experiments` tests the first passes from each
    backward site for leaked labels, mixed or unused samples and wrong custom backwards.
    `None` leaves an option to the project's settings.
    `log` is called as `log(metrics, step)` with the loss, `lr` and the sizes of gradients and updates, at each
    sampled step or else every `log_every` updates. `"wandb"` and `"mlflow"` send those to the active run,
    and so do `wandb.log` and `mlflow.log_metrics`.
    `record` is a folder in which to keep a compact summary of every update, for `compare`.
    `save` is a file that is kept up to date with the report: a page if its name ends in `.html`, and otherwise JSON.
    `pdb` opens the debugger at the first error or incident. `capture` is a folder in which to save the first few
    incidents, so that they can be replayed.
    """
    if names is not None and not (isinstance(names, Mapping) and all(isinstance(name, str) for name in names)):
        raise UsageError(
            f"`names` maps names to modules or tensors, as in {{'policy': model}}, not {type(names).__name__}"
        )
    if hasattr(function, "named_parameters"):
        raise UsageError("`watch` needs no model, since it finds tensors by itself: write `gradwatch.watch()`")
    if log is not None and not callable(log) and not isinstance(log, str):
        raise UsageError(f'`log` is a function of `metrics` and `step`, "wandb" or "mlflow", not {type(log).__name__}')
    if log_every is not None and (type(log_every) is not int or log_every < 1):
        raise UsageError(f"`log_every` is a whole number of 1 or more, not {log_every!r}")
    if log_every is not None and log is None:
        raise UsageError('`log_every` needs somewhere to log: give `log` too, as in `log="wandb"`')
    if isinstance(ignore, str):
        ignore = (ignore,)
    rules = None if ignore is None else tuple(ignore)
    settings = resolve(strict=strict, quiet=quiet, ignore=rules, thorough=thorough, experiments=experiments)
    target = None if log is None else tracker(log)
    settings = replace(settings, pdb=bool(pdb), capture=None if capture is None else checked_folder(capture))
    recording = None if record is None else Recording.into(record)
    writer = None if save is None else writer_for(save)
    new_watch = Watch(settings, names, target, recording, log_every, writer)
    return new_watch if function is None else new_watch(function)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Suspend every watch inside a `with` block. Nothing is blamed afterwards on what happened there."""
    watchers = watcher.running()
    for active in watchers:
        active.pause()
    try:
        yield
    finally:
        for active in watchers:
            active.resume()


def why(tensor: object, loss: object) -> Why:
    """Say why `tensor` gets no gradient from `loss`, leaving `.grad` and the graph as they are.

    `.reason` is `reached`, `frozen`, `non-leaf`, `unused`, `cut`, `zero` or `nonfinite`. `loss` is a tensor, or a
    function of no arguments that computes one. The function is run once, which tells a cut from an unused tensor and
    gives its line.
    """
    return reasons.for_loss(tensor, loss, sys._getframe(1))


def expect(
    model: object, trains: Iterable[str] = (), frozen: Iterable[str] = ()
) -> contextlib.AbstractContextManager[Expectation]:
    """Raise `GradientError` unless the block changes all that `trains` matches, and nothing else that `frozen` does.

    A tensor that an optimizer steps must get a finite gradient that is not zero: weight decay alone does not count.
    The globs match the names of `model.named_parameters()`, and those of `frozen` match buffers too.
    """
    return expecting.expect(model, trains, frozen)


def terms(terms: Mapping[str, object], model: object, *, depth: int = 1) -> Terms:
    """Compare the gradients of a loss's terms in the submodules `depth` levels down. Call it before backward."""
    if not (isinstance(terms, Mapping) and terms and all(isinstance(name, str) for name in terms)):
        raise UsageError("`terms` takes the terms by name, as in `gradwatch.terms({'rec': rec, 'kl': kl}, model)`")
    if not isinstance(depth, int) or depth < 1:
        raise UsageError(f"`depth` is a whole number of 1 or more, not {depth!r}")
    return reasons.for_terms(terms, model, depth)


def compare(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Comparison:
    """Compare two records, made by `watch(record=…)` or `gradwatch run --record`. It does not import torch.

    The result is true if the runs are the same; otherwise its `first` says where they differ, or its `unjudged` why
    that is not known. Raises `ReportError` for a record that cannot be read, and `UsageError` for runs that have no
    step in common.
    """
    from gradwatch.records import compare as comparing  # late, since it imports NumPy

    for folder in (a, b):
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"`compare` takes the folders of two records, not {type(folder).__name__}")
    return comparing.compare(os.fspath(a), os.fspath(b))


def last_report() -> Report:
    """Return the report of the watch that started or ended last."""
    if (report := watcher.latest_report()) is None:
        raise UsageError("nothing has been watched yet: run the code under `with gradwatch.watch():` first")
    return report
