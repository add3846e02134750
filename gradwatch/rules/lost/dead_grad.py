"""`dead-grad`"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.accounts import Applied, Closed
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model.labels import counted
from gradwatch.model.subjects import NOWHERE, Leaf, Origin
from gradwatch.rules.common.queries import grouped
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, on

_GATES = (
    *("Where", "Masked", "Index", "Select", "Slice", "Cat", "Stack", "Unbind", "Split", "Gather", "Scatter", "Copy"),
    *("Max", "Min", "Amax", "Amin", "Topk", "Sort", "Relu", "Clamp", "Threshold", "Hardtanh", "Embedding", "Dropout"),
    *("MultiMargin", "Margin", "Hinge", "Triplet", "NativeDropout", "Abs", "Pow"),
)
"""Operations that pass gradient for some inputs and not for others, so that a zero may be the right answer for now."""
_ADVICE = (
    ((), "this operation is flat where it is used: replace it with a smooth one, or rescale its input"),
    (
        ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn"),
        "pass the gradient straight through: `x + (f(x) - x).detach()`",
    ),
    (("Relu",), "a ReLU passes no gradient at or below zero: start above zero, or use `softplus` or `leaky_relu`"),
    (("Softmax", "LogSoftmax"), "check `dim`: a softmax over an axis of length one is always 1"),
    (
        ("Mm", "Addmm", "Bmm", "Mul", "Convolution"),
        "the other factor is all zeros: start at least one of the two from random values",
    ),
)


class DeadGrad(Rule):
    name = "dead-grad"
    group = "Lost"
    severity = "warning"
    explains = ("lost-update", "ghost-update")
    summary = """
        A tensor's gradient is exactly zero every time.
    """
    why = """
        `round`, `sign` and a softmax over one element are flat, so their slope is zero, and so is the gradient of
        everything before them. Two factors that both start at zero hold each other there. Autograd reports no error,
        since zero is the right answer.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            hidden = model[:2](x)
            hidden = hidden.round()
            nn.functional.mse_loss(model[2](hidden), y).backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            hidden = model[:2](x)
            hidden = hidden + (hidden.round() - hidden).detach()
            nn.functional.mse_loss(model[2](hidden), y).backward()
            optimizer.step()
    """
    limits = """
        It needs six updates. It stays silent where the zero comes from a mask, a selection, a weight of zero, a
        satisfied margin or terms that cancel in a bias, and it does not run under `torch.compile`.
    """
    evidence = """
        The number of passes whose gradient was checked and found zero, and the share of the weights concerned.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._zeros: dict[Leaf, int] = {}
        self._alive: set[Leaf] = set()
        self._causes: dict[Leaf, Origin] = {}
        self._probed: list[Leaf] = []
        self._is_all_zero = False

    @on(ev.Deposited)
    def deposited(self, event: ev.Deposited) -> None:
        if not event.is_checked:
            return
        self._probed += self.feedback.zeros.intersection(event.leaves)
        self._is_all_zero = len(event.zero) == len(event.leaves)
        for leaf in event.leaves:
            if leaf not in event.zero:
                self._alive.add(leaf)
                self._zeros.pop(leaf, None)
            elif leaf not in self._alive:
                self._zeros[leaf] = self._zeros.get(leaf, 0) + 1

    @on(ev.Ended)
    def ended(self, event: ev.Ended) -> None:
        is_stuck = self._is_all_zero and bool(self.ledger.last_loss)
        for leaf in self._probed:
            cause, is_direct = event.zeroed_by.get(leaf, (None, False))
            if cause and (
                not cause.operation.startswith(_GATES) or ((is_stuck or is_direct) and cause.operation == "Relu")
            ):
                self._causes[leaf] = cause
        self.feedback.zeros.difference_update(self._probed)
        self._probed = []

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        self.feedback.zeros.update(a.leaf for a in fact.accounts if a.updates == 3 and a.leaf in self._zeros)

    @on(Closed)
    def closed(self, fact: Closed) -> None:
        leaf = fact.account.leaf
        self._alive.discard(leaf)
        if leaf not in self._causes or len(self._causes) > 10_000:
            self._zeros.pop(leaf, None)
            self._causes.pop(leaf, None)

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        dead = (
            a
            for a in self.ledger.all_accounts()
            if a.leaf in self._causes and a.leaf in self._zeros and a.writes <= a.clears
        )
        for accounts in grouped(dead, lambda account: self._causes[account.leaf].site.place).values():
            first, cause = accounts[0], self._causes[accounts[0].leaf]
            backward = first.last_pass.site if first.last_pass else NOWHERE
            story = [
                TraceLine("made", f"the backward of `{cause.operation}` turns the gradient into zeros", cause.site),
                TraceLine("backward", "so this pass leaves zeros in `.grad`", backward, first.first_step),
            ]
            weights = counted(sum(account.leaf.size for account in accounts), "weight")
            yield Case(
                cause.site if cause.site.line else backward,
                f"the gradient of {TENSORS} is exactly zero every time",
                next((text for kinds, text in _ADVICE if cause.operation in kinds), _ADVICE[0][1]),
                first.first_step,
                story,
                dict.fromkeys(account.leaf for account in accounts),
                count=first.updates,
                evidence=f"{weights} had a zero gradient in all {counted(self._zeros[first.leaf], 'checked pass')}",
                least=6,
                patience=PATIENCE,
            )
