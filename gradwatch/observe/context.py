"""What the parts of one observer share, and what it needs of the run that it reports to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from gradwatch.model import events as ev
from gradwatch.model.errors import own_failure
from gradwatch.model.experiments import Rerun
from gradwatch.model.subjects import Optimizer
from gradwatch.observe import private
from gradwatch.observe.patching import unseen
from gradwatch.observe.schedule.sampling import Schedule
from gradwatch.observe.tracing.shapes import Shapes
from gradwatch.observe.tracking.leaves import Group
from gradwatch.observe.tracking.optimizers import Optimizers
from gradwatch.observe.tracking.registry import Registry

_T = TypeVar("_T")


class News(Protocol):
    has_news: bool


class Listener(Protocol):
    news: News
    """Without any, `publish` need not be called."""
    hears_of_steps: bool
    """Nor need `before_step` without this."""

    def record(self, event: ev.Event) -> None: ...

    def count_updates(self) -> int: ...

    def current_step(self) -> int:
        """The step that the latest pass or update belongs to."""

    def next_step(self) -> int:
        """The step that a pass which began now would belong to."""

    def publish(self) -> BaseException | None:
        """Make known what is new. Like the next two, it gives the exception, if any, that the program is to get now."""

    def before_backward(self, is_inside_step: bool, is_checked: bool) -> BaseException | None:
        """`is_checked` tells that the pass is sampled, or has its graph and its modules checked."""

    def before_step(self, optimizer: Optimizer) -> BaseException | None: ...

    def unchecked(self, what: str) -> None: ...

    def save_progress(self) -> None:
        """Hand over the report as it stands, since an experiment may be about to crash the process."""

    def lose(self, rules: Sequence[str], reason: str | Exception) -> None:
        """Stop running these rules, because something that they need is missing or has failed."""

    def failed(self, error: Exception, what: str) -> None: ...


class ForProgram(BaseException):
    """Carries an exception that is meant for the program past the handler of our own failures."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def raise_in_program(error: BaseException | None) -> None:
    if error is not None:
        raise ForProgram(error)


class Context:
    def __init__(self, listener: Listener, is_thorough: bool, is_strict: bool, is_scoped: bool) -> None:
        self.listener = listener
        self.emit, self.news = listener.record, listener.news
        self.is_strict = is_strict
        self.is_scoped = is_scoped
        self.waits_for_devices = is_thorough or is_strict
        self.measures_every_sample = is_thorough
        self.runs_experiments = False
        self.rerun = Rerun.NEVER
        self.failure: Exception | None = None
        """Of guarded code."""
        self.schedule = Schedule(is_thorough)
        self.registry = Registry(self.emit, self.schedule)
        self.optimizers = Optimizers(self.emit, self.registry)
        self.shapes = Shapes()
        self.passes: ev.PassNumber = 0
        self.scaled: list[int] = []
        """The sequence numbers of the latest losses that a `GradScaler` has multiplied."""
        self.scaler: Callable[[], Any] = lambda: None
        """Gives the `GradScaler` whose factor may be in the gradients, while it lives."""
        self.is_pass_compiled = False
        """Whether the latest ran inside compiled code, whose own fetches of `.grad` look like the program's."""

    def guard(self, function: Callable[..., _T]) -> Callable[..., _T | None]:
        """For code of ours that PyTorch calls back. Its failure gives `None`, and stops the watch at the next event."""

        @unseen
        def guarded(*args: Any, **kwargs: Any) -> _T | None:
            try:
                with private.without_torch_function():
                    return None if self.failure else function(*args, **kwargs)
            except own_failure() as error:
                self.failure = error
                return None

        return guarded

    def claim(self, group: Group) -> Group:
        """This thread is about to train these leaves. Gives those that no other is training."""
        if self.registry.claim(group):
            self.listener.unchecked("tensors that several threads train at once were not checked")
        return self.registry.reachable(group)
