"""`nonfinite-grad`"""

from __future__ import annotations

from gradwatch.model import events as ev
from gradwatch.model.values import Value
from gradwatch.rules.common.queries import percent
from gradwatch.rules.engine.rule import TENSORS, Draft, Rule, TraceLine, on

_ADVICE = (
    (
        ("Softmax", "LogSoftmax", "Logsumexp"),
        "a row that is all `-inf` attends to nothing: mend the mask so that each row keeps a position, "
        "as a causal mask keeps the diagonal",
    ),
    (
        ("Div", "Reciprocal"),
        "keep the divisor away from zero, as with `count.clamp(min=1)` or by adding `1e-8`",
    ),
    (
        ("Sqrt", "Rsqrt", "Pow", "Std", "Norm", "LinalgVectorNorm", "Cdist", "Log"),
        "keep its input above zero: clamp it first, as with `.clamp(min=1e-8)`",
    ),
    (("Exp", "Sinh", "Cosh"), "clamp its input first, also in a branch that `torch.where` does not select"),
    (("Acos", "Asin", "Atanh"), "clamp its input to just inside its range, such as ±(1 - 1e-6)"),
)
_ADVICE_BY_PHASE = {
    "batch": "look for NaN or infinity in the batch where it is loaded, and repair or skip such samples",
    "constant": "check how the number that is used here is computed",
    "operand": "check what this line adds or subtracts: a target, a mask or a constant",
    "overflow": "the run has diverged: lower the learning rate, or warm it up",
    "weights": "the weights were not finite before this pass: check how they are initialised, loaded and changed",
}
_PHASES = {
    "forward": "turns finite values into NaN or infinity in the forward pass",
    "backward": "has a finite result, but its slope is NaN or infinite in the backward pass",
    "batch": "is given data that is already NaN or infinite in the batch",
    "constant": "is given a number that is already NaN or infinite",
    "operand": "gives NaN or infinity, perhaps from its operand that has no gradient",
    "overflow": "overflows, since the weights or activations have grown huge",
    "weights": "is given weights that are already NaN or infinite",
}


class NonfiniteGrad(Rule):
    name = "nonfinite-grad"
    group = "Corrupt"
    severity = "error"
    explains = ("dead-grad", "lost-update", "ghost-update", "discarded-grad", "nonfinite-buffer")
    summary = """
        A NaN or infinite gradient was applied.
    """
    why = """
        A finite loss can have an infinite slope, as `sqrt` has at zero. And backward multiplies through branches that
        `torch.where` did not select, so an infinity there becomes NaN. One step with such a gradient makes the
        weights NaN for good.
    """
    wrong = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            squared = (model(x) - model(x)).square().sum()
            squared.sqrt().backward()
            optimizer.step()
    """
    right = """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        x, y = torch.randn(16, 4), torch.randn(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            squared = (model(x) - model(x)).square().sum()
            (squared + 1e-9).sqrt().backward()
            optimizer.step()
    """
    limits = """
        Steps that a `GradScaler` or the program skips are fine. Every element of every update is checked. On an
        accelerator the answer is read a step or so later, unless the watch is strict or thorough, and outside the
        sampled steps the operation is then inferred from which tensors the NaN reached. A strict watch stops PyTorch's
        own optimizers before the update, and a hand-written one from its second step on. Other optimizers may repair
        the gradient, so they are judged by the weights afterwards.
    """
    evidence = """
        The share of the gradient's elements that were NaN or infinite.
    """

    @on(ev.NonfiniteUpdate)
    def applied(self, event: ev.NonfiniteUpdate) -> None:
        # Once the weights are NaN, every later pass is, so there is only ever one cause.
        first = self.incidents.get(None)
        if first and first.first_step == event.step and event.origin and first.site == event.backward:
            fresh = self._draft(event)  # the same update again, now that the operation's line is known
            first.site, first.lines = fresh.site, fresh.lines
        else:
            self.record(None, event.leaves, lambda: self._draft(event), moment=event.step)

    def _draft(self, event: ev.NonfiniteUpdate) -> Draft:
        step, cause = event.step, event.origin
        advice = "lower the learning rate" + " or clip the gradient" * (not self.ledger.clips)
        advice += ", and skip the step when it is not finite"
        carried = "`.grad` is not finite after this pass; the operation at fault is not known"
        lines, values = [], []
        if cause:
            origin = cause.origin
            text = f"`{origin.operation}` {_PHASES[cause.phase]}" + " (the likeliest operation)" * (
                not cause.is_certain
            )
            lines = [TraceLine("made", text, origin.site, step, origin.is_inferred)]
            carried = "backward carries that into `.grad`" if origin.site.line else f"{text}; its line is not known"
            by_operation = next((text for kinds, text in _ADVICE if origin.operation.startswith(kinds)), advice)
            advice = _ADVICE_BY_PHASE.get(cause.phase, by_operation)
            shapes = ", ".join(str(list(shape)) for shape in cause.shapes)
            values = [Value(name, text) for name, text in (("module", cause.module), ("input shapes", shapes)) if text]
        lines += [
            TraceLine("backward", carried, event.backward, step),
            TraceLine("update", "the update applies it", event.site, step),
        ]
        site = next((line.site for line in lines if line.site and line.site.line), event.site)
        share = event.share and f"{percent(event.share)} of the gradient's elements were NaN or infinite at step {step}"
        message = f"a NaN or infinite gradient is applied to {TENSORS}"
        return Draft(site, message, advice, step, lines, values=values, evidence=share or None)
