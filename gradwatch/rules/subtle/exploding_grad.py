"""This module holds the rule `exploding-grad`: gradients grow from layer to layer on their way back.

It has only the rule's text. On a few sampled steps the observer sends `UpdateMeasured`, with each parameter's gradient
norm. `common/layer_trend.py` compares those across the layers, and makes the *drafts*, or findings in the making. The
engine calls `verdicts` whenever it collects them.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.measures import UpdateMeasured
from gradwatch.rules.common.layer_trend import LayerTrend
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, on

_ADVICE = "initialise with smaller weights, as `nn.init.kaiming_normal_` does, or add normalisation"


class ExplodingGrad(Rule):
    """This rule passes each measured update to a `LayerTrend`."""

    name = "exploding-grad"
    group = "Subtle"
    severity = "note"
    summary = """
        Gradients grow from layer to layer on their way back, by a factor of 100,000 or more in all.
    """
    why = """
        Each layer multiplies the gradient on its way back. With large weights the factors are above one, and no
        learning rate suits both the first layers and the last.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        - optimizer = …
        + model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(16)))
        + for block in model:
        +     nn.init.kaiming_normal_(block[0].weight)
        + x, y = torch.randn(16, 16), torch.randn(16, 16)
        + optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """
    wrong_example_diff = """
        -     nn.init.kaiming_normal_(…
        +     nn.init.normal_(block[0].weight)
    """
    limits = """
        It compares the same tensor in four or more numbered children of one module, such as `layers.3` or `fc3`, and
        takes their numbers for their depth. The trend must be steady, and still there at the latest sampled step.
    """
    evidence = """
        The gradient's norm in the last layer and in the first.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._trend = LayerTrend(ledger, "explode", _ADVICE)

    @on(UpdateMeasured)
    def measured(self, event: UpdateMeasured) -> None:
        self._trend.measured(event)

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        return self._trend.drafts()
