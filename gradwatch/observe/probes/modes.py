"""Remembers which line put a module in eval mode, and whether it did so for a pass that had no backward."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

from gradwatch.model.state_events import EvalMode, EvalModesChecked
from gradwatch.model.subjects import Site
from gradwatch.observe import private
from gradwatch.observe.naming.sites import site_of
from gradwatch.observe.probes.probe import Probe, ProbeContext, Trigger
from gradwatch.observe.probes.tracing import Tracing
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.leaves import leaves_of
from gradwatch.observe.tracking.running import Running

_MOST_MODULES = 256
_MOST_SITES = 64
_TRACES_PER_SITE = 2
_FIRST_CHECKS = 64
"""A program that changes modes round every pass is checked so often, and from then on only on sampled steps."""


@dataclass(eq=False, slots=True)
class _Module:
    ref: weakref.ref[nn.Module]
    layers: tuple[str, ...] | None = None
    """Those that its first change to eval mode affected."""
    was_training: bool = False
    site: Site | None = None
    """The latest call of `eval()`, unless `train()` has followed."""
    first_site: Site | None = None
    """The call that changed its mode."""
    number: int = 0
    """Autograd's sequence number at that call."""
    checked_site: Site | None = None
    """The call that the latest backward pass followed."""
    is_deliberate: bool = False


@dataclass(slots=True)
class _Purpose:
    """What a line that calls `eval()` is for."""

    traces: int = 0
    is_validation: bool | None = None
    first_call: int | None = None
    """The sequence number at which a pass with gradients followed, until the next backward shows whether it was its."""


class Modes(Probe):
    triggers = (Trigger.EVAL_MODE,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._tracing = context.probes.get(Tracing)
        self._modules: dict[int, _Module] = {}
        self._purposes: dict[Site, _Purpose] = {}
        self._waiting: dict[_Module, _Purpose] = {}
        """Those whose next forward pass is being listened for."""
        self._has_started_tracer = False
        self._is_changed = False
        self._has_found = False
        self._checks = 0

    def setting(self, module: nn.Module, is_training: bool, frame: FrameType) -> None:
        """The mode is about to be set."""
        if (known := self._modules.get(id(module))) is None or known.ref() is not module:
            if len(self._modules) >= _MOST_MODULES:
                del self._modules[next(iter(self._modules))]
            known = self._modules[id(module)] = _Module(weakref.ref(module))
        if is_training:
            known.was_training, known.site = True, None
            self._is_changed = True
            return
        is_change = vars(module).get("training")
        if is_change and known.layers is None:
            known.layers = _affected_layers(module)
        if not known.layers or not (is_change or known.site):
            return
        site, self._is_changed = site_of(frame), True
        if is_change:
            known.first_site, known.number, known.is_deliberate = site, private.next_sequence_number(), False
            known.checked_site = None
        elif site == known.checked_site:
            known.was_training = True
        elif known in self._waiting and site != known.site:
            known.is_deliberate = True  # nothing ran after the earlier call, so it was not for a validation
        known.site = site
        self._listen(known, site, frame)

    def _listen(self, known: _Module, site: Site, frame: FrameType) -> None:
        if site not in self._purposes and len(self._purposes) >= _MOST_SITES:
            return
        purpose, was_on = self._purposes.setdefault(site, _Purpose()), tracer().is_listening
        if purpose.traces < _TRACES_PER_SITE and not private.is_in_backward():
            purpose.traces += 1
            if not tracer().has_met_compiled_code and tracer().start(frame):
                self._waiting[known] = purpose
                self.stay()
                self._has_started_tracer |= not was_on
                tracer().on_outermost[self] = self._called

    def _called(self, module: nn.Module, frame: FrameType) -> None:
        """It runs inside the trace function."""
        for known, purpose in list(self._waiting.items()):
            own = known.ref()
            if own is None or _holds(own, module) or _holds(module, own):
                del self._waiting[known]
                if vars(module).get("training"):  # only a part of the model is frozen
                    purpose.is_validation = False
                elif torch.is_grad_enabled():
                    purpose.first_call = private.next_sequence_number()
                else:
                    purpose.is_validation = True
        if not self._waiting:
            tracer().on_outermost.pop(self, None)
            if self._has_started_tracer and self.context.passes and not self._tracing.is_staying:
                tracer().stop()

    def finish(self) -> None:
        self._waiting.clear()
        tracer().on_outermost.pop(self, None)
        if self._has_started_tracer:
            self._tracing.stay()  # so that it stops the tracer after this pass
        self._has_started_tracer = False
        self.leave()

    def before_backward(self, running: Running) -> None:
        """A pass reaches a module in eval mode, or is the first since a call of `eval()` that was traced."""
        if self.is_staying:
            self.finish()
            for purpose in self._purposes.values():
                if purpose.first_call is not None:
                    unreached = _first_number(running) - purpose.first_call
                    purpose.is_validation, purpose.first_call = (
                        unreached >= max(2, len(running.graph.leaves) // 2),
                        None,
                    )
        if not running.modes or not self._is_changed:
            return
        self._checks += 1
        found: tuple[EvalMode, ...] = ()
        if self._checks <= _FIRST_CHECKS or self.context.schedule.sampled:
            self._is_changed, first = False, _first_number(running)
            found = tuple(mode for known in list(self._modules.values()) if (mode := self._describe(known, first)))
        if found or self._has_found:
            self._has_found = bool(found)
            self.context.emit(EvalModesChecked(found))

    def _describe(self, known: _Module, first_number: int) -> EvalMode | None:
        module = known.ref()
        if module is None or not (known.site and known.first_site and known.layers) or vars(module).get("training"):
            return None
        if first_number < known.number:  # the forward pass came first
            self._is_changed = True
            return None
        first, latest = (self._purposes.get(site, _Purpose()).is_validation for site in (known.first_site, known.site))
        is_by_library = known.first_site.library is not None and not first
        is_first_check, known.checked_site = known.checked_site is None, known.site
        known.is_deliberate |= not first or not latest
        if known.is_deliberate and not (is_by_library and (latest or known.site == known.first_site)):
            return None
        parts = private.submodules(module)
        if not any(_has_modes(one) for one in parts if not vars(one).get("training")):
            return None
        tensors = [x for one in parts for x in private.members(one)[0].values() if x is not None]
        tracked = self.context.registry.find_all(list({id(x): x for x in tensors}.values())).tracked
        known.was_training |= is_first_check and any(one.is_stepped for one in tracked)
        name = self.context.names.of_module(module)
        return EvalMode(leaves_of(tracked), name, known.first_site, known.layers, not is_by_library, known.was_training)


def _first_number(running: Running) -> int:
    """That of the pass's earliest operation."""
    pairs = zip(running.shape.numbers, running.shape.kinds)
    return min((number for number, kind in pairs if kind is not private.AccumulateGrad), default=0)


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return outer is inner or any(one is inner for one in private.submodules(outer))


def _affected_layers(module: nn.Module) -> tuple[str, ...]:
    """Nothing where the module is such a layer itself, which is how one is frozen on purpose."""
    layers = (one for one in private.submodules(module) if vars(one).get("training") and _has_modes(one))
    is_layer = not private.members(module)[1] and type(module).__module__.startswith("torch.")
    return () if is_layer else tuple(dict.fromkeys(type(one).__name__ for one in layers))


def _has_modes(module: nn.Module) -> bool:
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
