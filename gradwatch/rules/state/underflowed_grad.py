"""This module holds the rule `underflowed-grad`."""

from __future__ import annotations

import math

from gradwatch.ledger.view import LedgerView
from gradwatch.model.state_events import Underflow
from gradwatch.model.subjects import Leaf, Leaves, Line
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSORS, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks

_HARMFUL = 0.1
_SOLVED = 1e-3
"""A loss that has fallen to this share of the first has little left to teach."""


class UnderflowedGrad(Rule):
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
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(64, 4), torch.randn(64, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, dtype=torch.float16):
                out = model(x)
            loss = 1e-6 * nn.functional.mse_loss(out.float(), y)
            loss.backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(64, 4), torch.randn(64, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(x.device.type)
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, dtype=torch.float16):
                out = model(x)
            loss = 1e-6 * nn.functional.mse_loss(out.float(), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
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
        self._worst: dict[Line, float] = {}
        self._passes = Streaks[Line]()
        """For each incident, this counts the passes that have been measured since its first."""
        self._harmed: dict[Line, tuple[set[Leaf] | None, set[Leaf]]] = {}
        """This holds the tensors that each of its earlier passes has harmed, and those that its latest has."""
        self._first_losses: dict[Line, float] = {}
        self._unsolved: set[Line] = set()

    def is_standing(self, draft: Draft) -> bool:
        """A weight that ramps up from zero, or down to it, is meant to be negligible for a while."""
        place = draft.site.place
        always, latest = self._harmed[place]
        takes_turns = always is not None and always.isdisjoint(latest)  # as experts do whose gates close
        draft.severity = None if place in self._unsolved and not takes_turns else "note"
        return 2 * draft.count > self._passes[place].checks

    def _note_harm(self, place: Line, leaves: Leaves, is_new_pass: bool) -> None:
        always, latest = self._harmed.get(place, (None, set()))
        if is_new_pass and latest:
            always, latest = latest if always is None else always & latest, set()
        self._harmed[place] = always, latest.union(leaves)

    @on(Underflow)
    def measured(self, event: Underflow) -> None:
        step, place, is_harmful = self.ledger.step, event.backward.place, event.share >= _HARMFUL and event.leaves
        loss = (
            math.inf
            if (latest_pass := self.ledger.latest) is None or latest_pass.loss is None
            else abs(latest_pass.loss)
        )
        is_solved = loss < _SOLVED * self._first_losses.setdefault(place, loss) < math.inf
        if not is_harmful:
            if place in self._passes:
                self._passes[place].mark_fine(step, self.ledger.backwards)
            return
        if not is_solved:
            self._unsolved.add(place)
        self._note_harm(place, event.leaves, self._passes[place].mark_seen(step, self.ledger.backwards))
        lines = [
            TraceLine("cast", "the output leaves float16 here, so its gradient enters it", event.cast),
            TraceLine("backward", "backward runs with no loss scaling, or too little", event.backward, step),
        ]
        message = f"much of the gradient of {TENSORS} underflows to zero in float16"
        advice = "scale the loss, as `torch.amp.GradScaler` does, or use bfloat16"
        fresh = Draft(event.backward, message, advice, step, lines, least=2, patience=2)
        draft = self.record(place, event.leaves, lambda: fresh)
        if place in self.incidents and event.share > self._worst.get(place, 0.0):
            self._worst[place] = event.share
            draft.evidence = (
                f"{percent(event.share)} of its size was lost at step {step}, "
                f"where the mean element was {event.typical:.1e}"
            )
