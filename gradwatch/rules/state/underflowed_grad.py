"""This module holds the rule `underflowed-grad`: without loss scaling, much of a float16 gradient rounds to zero.

On a few sampled backward passes the observer measures what each cast to float16 near the loss does to the gradient, and
sends an `Underflow`. This rule counts those for each model. The engine calls `is_standing` whenever it collects the
findings, which keeps only those with a model that is harmed on most of its measured passes. A *draft* is a finding in
the making, and a *leaf* stands for a parameter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gradwatch.ledger.view import LedgerView
from gradwatch.model.bounded import BoundedDict
from gradwatch.model.state_events import Underflow
from gradwatch.model.subjects import Leaf, Leaves, Line
from gradwatch.model.weak import WeakTable
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streak

_MOST_MODELS = 512
_HARMFUL_SHARE = 0.1
"""A cast does harm if it turns this share of the gradient's summed magnitudes into zeros."""
_SOLVED_SHARE = 1e-3
"""A loss that has fallen to this share of the first has little left to teach."""
_MIN_COUNT = 2
"""A line is reported once this many of its passes have been harmed."""


@dataclass(eq=False)
class _ModelUnderflow:
    """This holds what the sampled passes of one model, at one `backward()` line, have shown."""

    first_loss: float
    passes: Streak = field(default_factory=Streak)
    """This counts the measured passes with and without harm, from the first harmful one on."""
    last_ok_step: int = 0
    """This is the step of the latest cast that did no harm."""
    always_harmed: set[Leaf] | None = None
    """Every harmful pass before the latest has harmed these tensors. It is `None` until the second."""
    lately_harmed: set[Leaf] = field(default_factory=set)
    """The latest harmful pass has harmed these tensors."""
    has_more_to_learn: bool = False
    """This tells whether any harm came while the loss was still large."""

    def note_harm(self, leaves: Leaves, step: int, number: int) -> None:
        """Count a harmful cast in the pass with this number. One pass may have several."""
        if self.passes.mark_seen(step, number) and self.lately_harmed:
            before = self.lately_harmed if self.always_harmed is None else self.always_harmed
            self.always_harmed = before & self.lately_harmed
            self.lately_harmed = set()
        self.lately_harmed.update(leaves)

    @property
    def is_frequent(self) -> bool:
        """Return whether most passes are harmed. A loss weight that ramps up from zero is tiny only for a while."""
        return self.passes.share > 0.5

    @property
    def deserves_warning(self) -> bool:
        """Return whether the harm came while the loss was large, and keeps coming to the same tensors.

        Tensors that take turns are likely the experts of a mixture, whose gradient is rightly tiny while their gate is
        closed.
        """
        takes_turns = self.always_harmed is not None and self.always_harmed.isdisjoint(self.lately_harmed)
        return self.has_more_to_learn and not takes_turns


class UnderflowedGrad(Rule):
    """This rule reports each `backward()` line at which some model keeps losing gradient to underflow."""

    name = "underflowed-grad"
    group = "State"
    severity = "warning"
    summary = """
        float16 gradients flush to zero for want of loss scaling.
    """
    why = """
        float16 has nothing between zero and 6e-8. A loss that is a mean over many elements, or has a small weight,
        gives each element a gradient below that. A `GradScaler` multiplies the loss so that they survive, and bfloat16
        has the range of float32.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          optimizer = …
        + scaler = torch.amp.GradScaler(x.device.type)
        -     loss = …
        -     loss.backward()
        -     optimizer.step()
        +     with torch.autocast(x.device.type, dtype=torch.float16):
        +         out = model(x)
        +     loss = 1e-7 * nn.functional.mse_loss(out.float(), y)
        +     scaler.scale(loss).backward()
        +     scaler.step(optimizer)
        +     scaler.update()
    """
    wrong_example_diff = """
        - scaler = …
        -     scaler.scale(…
        -     scaler.step(optimizer)
        -     scaler.update()
        +     loss.backward()
        +     optimizer.step()
    """
    limits = """
        It measures sampled passes without a `GradScaler`, at the casts to float16 nearest the loss. It misses underflow
        further down, and a loss that is itself in float16. It is a note if it begins only when the loss is tiny.
    """
    evidence = """
        The share of the gradient's size that the cast turns into zeros.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._models = BoundedDict[tuple[Line, Leaf | None], _ModelUnderflow](_MOST_MODELS)
        """The key is a `backward()` line, and a leaf that identifies the model."""
        self._models_of = WeakTable[Draft, set[_ModelUnderflow]]()
        self._worst_share = WeakTable[Draft, float]()

    def is_standing(self, draft: Draft) -> bool:
        """Keep a finding while any of its models is harmed on most passes, and set its severity from those."""
        harmed = [model for model in self._models_of[draft] if model.is_frequent]
        draft.severity = None if any(model.deserves_warning for model in harmed) else "note"
        return bool(harmed)

    @on(Underflow)
    def measured(self, event: Underflow) -> None:
        """Count one measurement of the latest pass for its model, and report it if much of the gradient was lost."""
        step = self.ledger.step
        line = event.backward.file_line
        latest = self.ledger.latest
        loss = math.inf if latest is None or latest.loss is None else abs(latest.loss)
        key = line, self.ledger.latest_model_id()
        if (model := self._models.get(key)) is None:
            model = self._models[key] = _ModelUnderflow(loss)
        if event.share < _HARMFUL_SHARE or not event.leaves:
            model.last_ok_step = step
            if model.passes.times_seen:
                model.passes.mark_ok(step, self.ledger.backwards)
            return
        is_solved = loss < _SOLVED_SHARE * model.first_loss < math.inf
        model.has_more_to_learn |= not is_solved
        model.note_harm(event.leaves, step, self.ledger.backwards)
        draft = self.count_fault(line, event.leaves, lambda: _draft(event, step, model.last_ok_step))
        models = self._models_of.setdefault(draft, set())
        if len(models) < _MOST_MODELS:
            models.add(model)
        if event.share > self._worst_share.get(draft, 0.0):
            self._worst_share[draft] = event.share
            draft.evidence = (
                f"{percent(event.share)} of its size was lost at step {step}, "
                f"where the mean element was {event.typical:.1e}"
            )


def _draft(event: Underflow, step: int, last_ok_step: int) -> Draft:
    lines = [
        TraceLine("cast", "the output leaves float16 here, so its gradient enters it", event.cast),
        TraceLine("backward", "backward runs with no loss scaling, or too little", event.backward, step),
    ]
    message = f"much of the gradient of {TENSOR_NAMES} underflows to zero in float16"
    advice = "scale the loss, as `torch.amp.GradScaler` does, or use bfloat16"
    return Draft(
        event.backward,
        message,
        advice,
        step,
        lines,
        min_count_to_report_at_end=_MIN_COUNT,
        min_count_to_report_live=_MIN_COUNT,
        last_ok_step=min(last_ok_step, step - 1),  # another cast of this very pass may have been harmless
    )
