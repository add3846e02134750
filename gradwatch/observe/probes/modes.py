"""This probe finds modules that are trained in eval mode, and collects the facts that tell why, for `wrong-mode`.

A wrapper around `Module.train` tells it of each change of mode. After the first few calls of `eval()` from each line it
listens, through the line tracer, for the module's next forward pass, and notes whether that pass went to a
`backward()`. When a later backward pass reaches a module that is still in eval mode, it sends all that to the rules. If
that line runs again, it may ask for a forward trace of what follows.

Time is told by autograd's sequence numbers, which rise by one with each node that is made.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import nn

from gradwatch.model.bounded import BoundedDict
from gradwatch.model.state_events import EvalMode, EvalModesChecked, NextForward
from gradwatch.model.subjects import Site
from gradwatch.model.trace import EvalCalled, Purpose
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.probe import Probe, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import TrackedLeaf, leaves_of
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_MODULES = 256
_MOST_SITES = 64
_TRACES_PER_SITE = 2
_MOST_CALLS = 32
"""Of a longer validation or rollout, only this many calls are followed."""
_FIRST_CHECKS = 64
"""A program that changes modes around every pass is checked so often, and from then on only on sampled steps."""


@dataclass(eq=False, slots=True)
class _Module:
    """This is a module on which the program has called `train()` or `eval()`."""

    ref: weakref.ref[nn.Module]
    layers: tuple[str, ...] | None = None
    """These are the layers that its first change to eval mode affected."""
    has_trained: bool = False
    first_site: Site | None = None
    """This is the call that changed its mode, unless `train()` has followed."""
    site: Site | None = None
    """This is the latest call of `eval()` since."""
    number: int = 0
    """This is autograd's sequence number at the change."""
    since: int = 0
    """This is the sequence number before which no node can belong to its next backward pass, as it was updated then."""
    is_repeated: bool = False
    """This is true if another line has called `eval()` again before any forward pass ran."""
    forwards_since: set[NextForward] = field(default_factory=set)


@dataclass(slots=True)
class _Line:
    """This is a line that calls `eval()`."""

    traces: int = 0
    rounds: int = 0
    """It has run this often, counting once between two backward passes."""
    passes: int = -1
    """This many backward passes had begun when it last ran."""
    next_forward: NextForward | None = None
    first_call: tuple[int, int] | None = None
    """Where a forward pass with gradients followed, this holds the module's `since` and the sequence number at which
    that pass began, until the next `backward()` shows whether it goes through it."""


class Modes(Probe):
    active_on = (Trigger.EVAL_MODE,)
    needed_by_rules = ("wrong-mode",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._modules = BoundedDict[int, _Module](_MOST_MODULES)
        self._lines: dict[Site, _Line] = {}
        self._waiting: dict[_Module, _Line] = {}
        """These are the modules whose next forward pass is being listened for."""
        self._has_started_tracer = False
        self._is_changed = False
        """This is true if a mode has been set since the rules were last told."""
        self._has_found = False
        """This is true if the rules were last told of some module in eval mode."""
        self._checks = 0
        self._is_following = False
        """This is true if a forward trace is running for this probe."""
        self._calls = 0
        """This counts the calls of outermost modules in that trace."""

    def setting(self, module: nn.Module, is_training: bool, frame: FrameType) -> None:
        """Note that the program is about to call `module.train(is_training)`."""
        if (known := self._modules.get(id(module))) is None or known.ref() is not module:
            known = self._modules[id(module)] = _Module(weakref.ref(module))
        if is_training:
            known.has_trained, known.site, known.first_site, self._is_changed = True, None, None, True
            return
        is_change = vars(module).get("training")
        if is_change and known.layers is None:
            known.layers = _affected_layers(module)
        if not known.layers or not (is_change or known.site):
            return
        site, self._is_changed = site_of(frame), True
        if is_change:
            known.first_site, known.number = site, private.next_sequence_number()
            known.is_repeated, known.forwards_since = False, set()
            stepped = self._first_stepped(module)
            known.has_trained, known.since = known.has_trained or stepped is not None, self._updated_at(stepped)
        elif known in self._waiting and site != known.site:
            known.is_repeated = True
        known.site = site
        self._listen(known, site, frame)

    def _first_stepped(self, module: nn.Module) -> TrackedLeaf | None:
        tensors = (tensor for part in private.submodules(module) for tensor in private.own_parameters(part).values())
        found = map(self.observer.registry.leaves.get, map(id, tensors))
        return next((tracked for tracked in found if tracked and tracked.is_stepped), None)

    def _updated_at(self, tracked: TrackedLeaf | None) -> int:
        """Return the sequence number of the latest backward pass if the leaf's optimizer has stepped since, or else
        0."""
        observer = self.observer
        if tracked and observer.shapes.pass_starts:
            for record in observer.optimizers.by_id.values():
                if record.subject is tracked.owner and record.passes == observer.pass_count:
                    return observer.shapes.pass_starts[-1]
        return 0

    def _listen(self, known: _Module, site: Site, frame: FrameType) -> None:
        """Count a call of `eval()`, and for the first few from its line, listen for the module's next forward pass."""
        if site not in self._lines and len(self._lines) >= _MOST_SITES:
            return
        line, was_on = self._lines.setdefault(site, _Line()), tracer().is_listening
        line.rounds, line.passes = line.rounds + (line.passes != self.observer.pass_count), self.observer.pass_count
        if line.traces < _TRACES_PER_SITE and not private.is_in_backward():
            line.traces += 1
            if not tracer().has_met_compiled_code and tracer().start(frame):
                self._waiting[known] = line
                self._has_started_tracer |= not was_on
                tracer().on_outermost[self] = self._called
                self.keep_active()
                if self._has_found and _has_spare_work(line.next_forward) and not self._is_following:
                    self._follow(site, frame)

    def _follow(self, site: Site, frame: FrameType) -> None:
        """Training went on in the mode that this line last set, so trace what becomes of the passes that follow it."""
        self._is_following, self._calls = True, 0
        self._tracing.ask(Purpose.EVAL_MODE, self.observer.pass_count)
        self._tracing.start_or_stop(frame)
        if self._tracing.recorder:
            self._tracing.recorder.add(EvalCalled(site))

    def _called(self, module: nn.Module, frame: FrameType) -> None:
        """Note the first forward pass of a module that was put in eval mode. This runs inside the trace function."""
        for known, line in list(self._waiting.items()):
            own = known.ref()
            if own is None or _holds(own, module) or _holds(module, own):
                del self._waiting[known]
                if vars(module).get("training"):
                    line.next_forward = NextForward(is_in_train_mode=True)
                elif torch.is_grad_enabled():
                    line.first_call = known.since, private.next_sequence_number()
                else:
                    line.next_forward = NextForward(is_grad_enabled=False)
        self._calls += 1
        if self._is_following and self._calls > _MOST_CALLS:
            tracer().drop_follower()
        if not self._waiting and (not self._is_following or self._calls > _MOST_CALLS):
            tracer().on_outermost.pop(self, None)
            if self._has_started_tracer and self.observer.pass_count and not self._tracing.is_kept_active:
                tracer().stop()

    def finish(self) -> None:
        if self._is_following:
            self._is_following = False
            self._tracing.deliver(Purpose.EVAL_MODE)
        self._waiting.clear()
        tracer().on_outermost.pop(self, None)
        if self._has_started_tracer:
            self._tracing.keep_active()  # so that it stops the tracer after this pass
        self._has_started_tracer = False
        self.stop_keeping_active()

    def before_backward(self, running: RunningPass) -> None:
        if self.is_kept_active:
            self.finish()
            for line in self._lines.values():
                if line.first_call is not None:
                    (since, called_at), line.first_call = line.first_call, None
                    unreached = _first_number(running, since) - called_at
                    line.next_forward = NextForward(
                        nodes_before_training=unreached, leaf_count=len(running.graph.leaves)
                    )
        if not running.modes or not self._is_changed:
            return
        self._checks += 1
        found: tuple[EvalMode, ...] = ()
        if self._checks <= _FIRST_CHECKS or self.observer.schedule.sampled:
            self._is_changed = False
            found = tuple(mode for known in list(self._modules.values()) if (mode := self._describe(known, running)))
        if found or self._has_found:
            self._has_found = bool(found)
            self.observer.emit(EvalModesChecked(found))

    def _describe(self, known: _Module, running: RunningPass) -> EvalMode | None:
        """Describe the module if the pass's forward part ran after it was put in eval mode."""
        module = known.ref()
        if module is None or not (known.site and known.first_site and known.layers) or vars(module).get("training"):
            return None
        if _first_number(running, known.since) < known.number:  # the forward pass came first
            self._is_changed = True
            return None
        reached = dict(zip(map(id, running.group.tensors), running.group.tracked))
        tracked: dict[TrackedLeaf, None] = {}
        layers: dict[str, None] = {}
        for part in _in_order(module):
            tracked |= {reached[key]: None for key in map(id, private.own_parameters(part).values()) if key in reached}
            if tracked and not vars(part).get("training") and _has_modes(part):
                layers[type(part).__name__] = None
        first, latest = (self._lines.get(site, _Line()) for site in (known.first_site, known.site))
        if latest.next_forward:
            known.forwards_since.add(latest.next_forward)
        return EvalMode(
            leaves_of(tracked),
            self.observer.names.of_module(module),
            known.first_site,
            known.site,
            tuple(layers),
            (first.next_forward, latest.next_forward),
            frozenset(known.forwards_since),
            max(first.rounds, latest.rounds + (latest is not first)),
            known.has_trained,
            known.is_repeated,
        )


def _has_spare_work(forward: NextForward | None) -> bool:
    """Return whether anything was computed there that no backward pass went through, and so is worth a trace."""
    return forward is not None and (not forward.is_grad_enabled or forward.nodes_before_training > 0)


def _first_number(running: RunningPass, since: int) -> int:
    """Return the sequence number of the pass's earliest operation on this thread.

    Each thread counts for itself. A node with a number below `since` was made by another, such as a device's thread
    under `create_graph=True` or a worker of `nn.DataParallel`, and its number says nothing about time.
    """
    numbers = list(running.shape.numbers)
    return min(numbers[:1] + [number for number in numbers if number >= since], default=0)  # the loss comes first


def _in_order(module: nn.Module) -> list[nn.Module]:
    """List the modules as `modules()` does, which is mostly the order in which they run."""
    found: dict[int, nn.Module] = {}
    waiting = [module]
    while waiting:
        if (current := waiting.pop()) is not None and id(current) not in found:
            found[id(current)] = current
            waiting += reversed(private.own_children(current).values())
    return list(found.values())


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return outer is inner or any(child is inner for child in private.submodules(outer))


def _affected_layers(module: nn.Module) -> tuple[str, ...]:
    """Name the layers that eval mode changes, or none where the module is such a layer itself, which is how one is
    frozen on purpose."""
    layers = (child for child in private.submodules(module) if vars(child).get("training") and _has_modes(child))
    is_layer = not private.own_children(module) and type(module).__module__.startswith("torch.")
    return () if is_layer else tuple(dict.fromkeys(type(layer).__name__ for layer in layers))


def _has_modes(module: nn.Module) -> bool:
    """Return whether this layer itself behaves differently in eval mode, as dropout and BatchNorm do."""
    state = vars(module)
    if isinstance(module, private.DROPOUT):
        return bool(state.get("p"))
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return bool(state.get("dropout")) and state.get("num_layers") != 1
    if private.batch_counter(module) is not None:
        return True
    code = getattr(vars(type(module)).get("forward"), "__code__", None)
    is_users = not type(module).__module__.startswith(("torch.", "transformers."))
    return is_users and code is not None and {"dropout", "training"} <= set(code.co_names)
