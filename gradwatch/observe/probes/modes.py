"""This *probe*, a check that runs on only some steps, finds modules that are trained in eval mode. It sends the rule
`wrong-mode` the facts that show whether a `train()` was forgotten, or the mode was meant.

A wrapper around `Module.train` calls `before_train_call` for each `train()` and `eval()`. After the first few calls of
`eval()` from each line, the probe waits for the module's next forward pass. It sees that through the *line tracer*, a
`sys.settrace` function, and notes whether the pass had gradients, and went to a `backward()`. If not, it was probably a
validation. When a backward pass then reaches a module that is still in eval mode, the probe sends `EvalModesChecked`.
If that line runs again, it may ask for a *forward trace*, a list of all the operations that follow.

Time is told by autograd's *sequence numbers*, which rise by one with each node that is made. A *site* is a line of the
program.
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
from gradwatch.model.trace import EvalCalled, OtherModelCalled, Purpose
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
"""Of a longer validation or rollout, only this many calls of the model are traced."""
_FIRST_CHECKS = 64
"""Modes are checked after this many changes, and from then on only on the few steps that are sampled for slow
checks."""


@dataclass(eq=False, slots=True)
class _Module:
    """This is a module on which the program has called `train()` or `eval()`."""

    ref: weakref.ref[nn.Module]
    layers: tuple[str, ...] | None = None
    """These are the class names of the layers, such as `Dropout`, that its first change to eval mode affected. It is
    `None` before that, and if it is empty the module is ignored."""
    has_trained: bool = False
    """This is true if the program has called `train()` on it, or an optimizer had stepped it before an `eval()`."""
    first_site: Site | None = None
    """This is the call that put it in eval mode, or `None` if `train()` has followed."""
    site: Site | None = None
    """This is the latest call of `eval()` since."""
    changed_at: int = 0
    """This is the sequence number at the call `first_site`."""
    updated_at: int = 0
    """This is the sequence number of the backward pass before that call, if the module was updated after that pass, and
    otherwise 0. No earlier node can belong to its next backward pass."""
    is_repeated: bool = False
    """This is true if another line has called `eval()` again before any forward pass ran."""
    forwards_since: set[NextForward] = field(default_factory=set)
    """These describe the forward passes that followed each line that has been `site` since the change."""


@dataclass(slots=True)
class _Line:
    """This is a line that calls `eval()`."""

    traces: int = 0
    """This counts the calls after which the next forward pass was waited for."""
    rounds: int = 0
    """It has run this often, counting once between two backward passes."""
    passes: int = -1
    """This many backward passes had begun when it last ran."""
    next_forward: NextForward | None = None
    """This describes the latest such forward pass, or is `None` if none has been seen."""
    first_call: tuple[int, int] | None = None
    """Where a forward pass with gradients followed, this holds the module's `updated_at` and the sequence number at
    which that pass began, until the next `backward()` shows whether it goes through that pass."""


class Modes(Probe):
    active_on = (Trigger.EVAL_MODE,)
    needed_by_rules = ("wrong-mode",)

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tracing = observer.probes.get(Tracing)
        self._modules = BoundedDict[int, _Module](_MOST_MODULES)
        self._lines: dict[Site, _Line] = {}
        self._awaiting_forward: dict[_Module, _Line] = {}
        """These are the modules whose next forward pass is waited for, each with the line that called `eval()`."""
        self._has_started_tracer = False
        self._needs_check = False
        """This is true if a mode has been set since the last check, or that check came too early to tell."""
        self._has_reported = False
        """This is true if the latest event had some module in eval mode."""
        self._checks = 0
        self._traced: _Module | None = None
        """This is the module for which a forward trace is running, if one is."""
        self._calls = 0
        """This counts the calls of outermost modules in that trace."""

    def before_train_call(self, module: nn.Module, is_training: bool, frame: FrameType) -> None:
        """Note that the program is about to call `module.train(is_training)`."""
        if (entry := self._modules.get(id(module))) is None or entry.ref() is not module:
            entry = self._modules[id(module)] = _Module(weakref.ref(module))
        if is_training:
            entry.has_trained = True
            entry.site = entry.first_site = None
            self._needs_check = True
            return
        is_change = vars(module).get("training")
        if is_change and entry.layers is None:
            entry.layers = _affected_layers(module)
        if not entry.layers or not (is_change or entry.site):
            return
        site = site_of(frame)
        self._needs_check = True
        if is_change:
            entry.first_site = site
            entry.changed_at = private.next_sequence_number()
            entry.is_repeated = False
            entry.forwards_since = set()
            stepped = self._first_stepped(module)
            entry.has_trained = entry.has_trained or stepped is not None
            entry.updated_at = self._updated_at(stepped)
        elif entry in self._awaiting_forward and site != entry.site:
            entry.is_repeated = True
        entry.site = site
        self._await_forward(entry, site, frame)

    def _first_stepped(self, module: nn.Module) -> TrackedLeaf | None:
        """Return the record of the module's first parameter that an optimizer has stepped, if there is one."""
        tensors = (tensor for part in private.submodules(module) for tensor in private.own_parameters(part).values())
        records = map(self.observer.registry.leaves.get, map(id, tensors))
        return next((tracked for tracked in records if tracked and tracked.is_stepped), None)

    def _updated_at(self, tracked: TrackedLeaf | None) -> int:
        """Return the sequence number of the latest backward pass if the leaf's optimizer has stepped since, or else
        0."""
        observer = self.observer
        if tracked and observer.shapes.pass_starts:
            for record in observer.optimizers.by_id.values():
                if record.subject is tracked.owner and record.passes == observer.pass_count:
                    return observer.shapes.pass_starts[-1].number
        return 0

    def _await_forward(self, entry: _Module, site: Site, frame: FrameType) -> None:
        """Count a call of `eval()`, and for the first few from its line, wait for the module's next forward pass."""
        if site not in self._lines and len(self._lines) >= _MOST_SITES:
            return
        line = self._lines.setdefault(site, _Line())
        if line.passes != self.observer.pass_count:
            line.rounds += 1
            line.passes = self.observer.pass_count
        was_on = tracer().is_installed
        if line.traces < _TRACES_PER_SITE and not private.is_in_backward():
            line.traces += 1
            if not tracer().has_met_compiled_code and tracer().start(frame):
                self._awaiting_forward[entry] = line
                self._has_started_tracer |= not was_on
                tracer().on_outermost[self] = self._module_called
                self.keep_active()
                if self._has_reported and _has_untrained_work(line.next_forward) and not self._traced:
                    self._start_trace(entry, site, frame)

    def _start_trace(self, entry: _Module, site: Site, frame: FrameType) -> None:
        """Trace the operations from here to the next backward pass, since training went on in eval mode the last
        time."""
        self._traced = entry
        self._calls = 0
        self._tracing.ask(Purpose.EVAL_MODE, self.observer.pass_count)
        self._tracing.start_or_stop(frame)
        if self._tracing.recorder:
            self._tracing.recorder.add(EvalCalled(site))

    def _module_called(self, module: nn.Module, frame: FrameType) -> None:
        """Handle the call of an outermost module, which is the awaited forward pass of any module that it holds or is
        part of. This runs inside the line tracer, and stops it if it was started only for this."""
        for entry, line in list(self._awaiting_forward.items()):
            if _is_call_of(entry, module):
                del self._awaiting_forward[entry]
                if vars(module).get("training"):
                    line.next_forward = NextForward(is_in_train_mode=True)
                elif torch.is_grad_enabled():
                    line.first_call = entry.updated_at, private.next_sequence_number()
                else:
                    line.next_forward = NextForward(is_grad_enabled=False)
        if self._traced and self._tracing.recorder and not _is_call_of(self._traced, module):
            self._tracing.recorder.add(OtherModelCalled())
        self._calls += 1
        if self._traced and self._calls > _MOST_CALLS:
            tracer().mode_slot.drop()
        if not self._awaiting_forward and (not self._traced or self._calls > _MOST_CALLS):
            tracer().on_outermost.pop(self, None)
            if self._has_started_tracer and self.observer.pass_count and not self._tracing.is_kept_active:
                tracer().stop()

    def finish(self) -> None:
        """Stop waiting for forward passes, and send the forward trace if there is one."""
        if self._traced:
            self._traced = None
            self._tracing.deliver(Purpose.EVAL_MODE)
        self._awaiting_forward.clear()
        tracer().on_outermost.pop(self, None)
        if self._has_started_tracer:
            self._tracing.keep_active()  # so that it stops the tracer after this pass
        self._has_started_tracer = False
        self.stop_keeping_active()

    def before_backward(self, running: RunningPass) -> None:
        """Settle what the awaited forward passes were for, and report the modules that this pass reaches in eval
        mode."""
        if self.is_kept_active:
            self.finish()
            for line in self._lines.values():
                if line.first_call is not None:
                    since, called_at = line.first_call
                    line.first_call = None
                    unreached = _first_number(running, since) - called_at  # nodes that the pass does not go through
                    line.next_forward = NextForward(
                        nodes_before_training=unreached, leaf_count=len(running.graph.leaves)
                    )
        if not running.modes or not self._needs_check:  # `modes` is `None` unless some module is in eval mode
            return
        self._checks += 1
        modes: tuple[EvalMode, ...] = ()
        if self._checks <= _FIRST_CHECKS or self.observer.schedule.sampled:
            self._needs_check = False
            modes = tuple(mode for entry in list(self._modules.values()) if (mode := self._describe(entry, running)))
        if modes or self._has_reported:
            self._has_reported = bool(modes)
            self.observer.emit(EvalModesChecked(modes))

    def _describe(self, entry: _Module, running: RunningPass) -> EvalMode | None:
        """Describe the module if it is in eval mode, and was so before this pass's forward part began."""
        module = entry.ref()
        if module is None or not (entry.site and entry.first_site and entry.layers) or vars(module).get("training"):
            return None
        if _first_number(running, entry.updated_at) < entry.changed_at:  # the forward pass came first
            self._needs_check = True
            return None
        reached = dict(zip(map(id, running.group.tensors), running.group.tracked))
        tracked: dict[TrackedLeaf, None] = {}
        layers: dict[str, None] = {}
        for part in _in_order(module):
            tracked |= {reached[key]: None for key in map(id, private.own_parameters(part).values()) if key in reached}
            # Layers before the first trained parameter are left out, as they may belong to a frozen backbone.
            if tracked and not vars(part).get("training") and _has_modes(part):
                layers[type(part).__name__] = None
        first, latest = (self._lines.get(site, _Line()) for site in (entry.first_site, entry.site))
        if latest.next_forward:
            entry.forwards_since.add(latest.next_forward)
        return EvalMode(
            leaves=leaves_of(tracked),
            module=self.observer.names.of_module(module),
            site=entry.first_site,
            latest_site=entry.site,
            layers=tuple(layers),
            next_forwards=(first.next_forward, latest.next_forward),
            forwards_since=frozenset(entry.forwards_since),
            rounds=max(first.rounds, latest.rounds + (latest is not first)),
            has_trained=entry.has_trained,
            is_repeated=entry.is_repeated,
        )


def _has_untrained_work(forward: NextForward | None) -> bool:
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
    by_id: dict[int, nn.Module] = {}
    stack = [module]
    while stack:
        if (current := stack.pop()) is not None and id(current) not in by_id:
            by_id[id(current)] = current
            stack += reversed(private.own_children(current).values())
    return list(by_id.values())


def _is_call_of(entry: _Module, called: nn.Module) -> bool:
    """Return whether the called module holds that of `entry` or is part of it. Any call counts once that is freed."""
    module = entry.ref()
    return module is None or _holds(module, called) or _holds(called, module)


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
