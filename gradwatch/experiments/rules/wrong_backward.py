"""This module holds the rule `wrong-backward`: a custom `autograd.Function`'s backward is not the derivative of its
forward.

The experiment runs the function on copies of real inputs, and the engine calls `tested` with the result. For some
elements that has a `Derivative`: the value that backward claims, and the finite differences to the left and to the
right. Many functions differ on purpose, as a straight-through estimate does, so `_judge` excuses those before it
reports a mismatch. The engine calls `verdicts` whenever it collects the *drafts*, or findings in the making.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from gradwatch.experiments.events import BackwardTested, Derivative, InputTested, NotRun
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.ledger.view import LedgerView
from gradwatch.model.subjects import Site
from gradwatch.rules.engine.rule import Draft, Outbox, Rule, TraceLine, on

_TOLERANCE = 0.05
"""A claimed derivative may differ from the measured one by this share."""
_FACTOR_TOLERANCE = 0.02
"""Ratios that differ by at most this share count as one common factor."""
_AGREES = "agrees"


class _Comparison(NamedTuple):
    """This sorts one input's derivatives by whether the claimed derivative matches the measured one."""

    correct: list[Derivative]
    wrong: list[Derivative]
    invented: list[Derivative]
    """At these elements the forward pass is flat, and backward gives a gradient all the same."""
    total: int
    """This also counts the derivatives that are in none of the lists, since they could not be compared."""


class _Input(NamedTuple):
    """This is one argument of the function in one test."""

    test: BackwardTested
    tested: InputTested
    compared: _Comparison

    @property
    def is_faulty(self) -> bool:
        """Return whether at least a quarter of the derivatives that could be compared are wrong."""
        wrong = len(self.compared.wrong)
        return 4 * wrong >= max(wrong + len(self.compared.correct), 1)

    @property
    def is_only_damped(self) -> bool:
        """Return whether each wrong derivative has the right sign, and is too small."""
        return all(
            0 < derivative.claimed / (_measured(derivative) or math.inf) < 1 for derivative in self.compared.wrong
        )


class WrongBackward(Rule):
    """This rule judges all the tests of each custom function together, and notes the outcome for `gradwatch check`."""

    name = "wrong-backward"
    group = "Experiments"
    severity = "warning"
    summary = """
        A custom `autograd.Function`'s backward is not the derivative of its forward.
    """
    why = """
        Autograd believes whatever a custom backward returns. With a lost sign, factor or transpose, the layers before
        it follow a gradient that is not the loss's, while those after it learn well enough to hide that.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
          from torch import nn
        +
        + class Cube(torch.autograd.Function):
        +     @staticmethod
        +     def forward(ctx, x):
        +         ctx.save_for_backward(x)
        +         return x**3
        +
        +     @staticmethod
        +     def backward(ctx, grad):
        +         return grad * 3 * ctx.saved_tensors[0] ** 2
        -     loss = …
        +     loss = nn.functional.mse_loss(Cube.apply(model(x)), y)
    """
    wrong_example_diff = """
        -         return grad * 3 …
        +         return grad * 2 * ctx.saved_tensors[0] ** 2
    """
    limits = """
        It runs only with [experiments](check.md), on copies of real inputs. Straight-through estimates, gradient
        reversal and clipping are silent, and a gradient that is withheld or passed on unchanged is a note. Any other
        deliberate stand-in for a smooth derivative, such as feedback alignment, gets the warning.
    """
    evidence = """
        The claimed and the measured slope at one element, or the factor between them.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self.outcomes = Outcomes(self.name)
        self._tests: dict[Site, list[BackwardTested]] = {}
        """The key here and in `_drafts` is the site of the function's `backward` method."""
        self._drafts: dict[Site, Draft] = {}

    @on(NotRun)
    def not_run(self, event: NotRun) -> None:
        """Note a function that could not be tested, unless an earlier test at that line has run."""
        if all(tests[0].site.file_line != event.site.file_line for tests in self._tests.values()):
            self.outcomes.not_run(event)

    @on(BackwardTested)
    def tested(self, event: BackwardTested) -> None:
        """Add a test, and replace the function's draft and outcome by what all its tests now show."""
        tests = self._tests.setdefault(event.backward, [])
        tests.append(event)
        for key in (event.backward, event.site.file_line):
            self.outcomes.withdraw(key)
        self._drafts.pop(event.backward, None)
        verdict = _judge(tests)
        if isinstance(verdict, Draft):
            self._drafts[event.backward] = verdict
        if verdict == _AGREES:
            self.outcomes.add(event.site, "passed", f"the backward of `{event.name}` agrees", event.backward)
        elif isinstance(verdict, str) or verdict.severity == "note":
            reason = verdict if isinstance(verdict, str) else "has a backward that differs in a way that may be meant"
            self.outcomes.add(event.site, "skipped", f"`{event.name}` {reason}", event.backward)
        else:
            self.outcomes.add(event.site, "failed", f"the backward of `{event.name}` disagrees", event.backward)

    def verdicts(self, is_cut_short: bool) -> Iterable[Draft]:
        return self._drafts.values()


def _measured(derivative: Derivative) -> float:
    return (derivative.left + derivative.right) / 2


def _compare(tested: InputTested) -> _Comparison:
    """Sort one input's derivatives, allowing for the rounding noise of the finite differences."""
    derivatives = [derivative for derivative in tested.derivatives if all(map(math.isfinite, derivative))]
    typical = statistics.median(
        [abs(_measured(derivative)) for derivative in derivatives if _measured(derivative)] or [0.0]
    )
    comparison = _Comparison(correct=[], wrong=[], invented=[], total=len(derivatives))
    for derivative in derivatives:
        margin = _TOLERANCE * max(abs(_measured(derivative)), typical) + tested.noise
        if derivative.left == derivative.right == 0 and abs(derivative.claimed) > margin:
            comparison.invented.append(derivative)
        elif (
            abs(derivative.left - derivative.right) > margin
            or max(abs(derivative.claimed), abs(_measured(derivative))) <= margin
        ):
            continue  # a kink or a jump, or nothing to compare
        elif (error := abs(derivative.claimed - _measured(derivative))) > margin:
            comparison.wrong.append(derivative)
        elif error <= _TOLERANCE * abs(_measured(derivative)):  # a small one is within the margin whatever is claimed
            comparison.correct.append(derivative)
    return comparison


def _judge(tests: list[BackwardTested]) -> Draft | str:
    """Return a draft for one function, or else the reason why there is none, which is `_AGREES` if it is right."""
    if all(test.is_identity for test in tests):
        return "is the identity, so its backward is taken as meant"
    tests = [test for test in tests if not test.is_identity]
    inputs = [_Input(test, tested, _compare(tested)) for test in tests for tested in test.inputs]
    faulty = [entry for entry in inputs if entry.is_faulty]
    is_flat = any(_is_flat(entry.test, entry.compared) for entry in inputs)
    if is_flat or (faulty and any(test.has_few_levels for test in tests)):
        return "is flat, so its backward is taken as a stand-in"
    if test_ignoring_gradient := next((test for test in tests if not test.keeps_zero), None):
        draft = _draft(test_ignoring_gradient, "gives a gradient when it is given none")
        draft.evidence = "a derivative turns an incoming gradient of zero into zero"
        draft.help = "multiply each slope by the incoming gradient"
        draft.severity = None if faulty else "note"
        return draft
    if not all(test.is_linear for test in tests):
        return "clips or rounds its gradient, which is taken as meant"
    # An argument that is right in places, and elsewhere only too small, has its derivative capped on purpose.
    partly_correct = {entry.tested.position for entry in inputs if entry.compared.correct}
    wrong = [entry for entry in faulty if not (entry.tested.position in partly_correct and entry.is_only_damped)]
    if not wrong:
        if faulty:
            return "caps its slope, which is taken as meant"
        return _AGREES if partly_correct else "has no slope to measure"
    drafts = [_mismatch(*entry, has_correct_input=bool(partly_correct - {entry.tested.position})) for entry in wrong]
    draft = min(drafts, key=lambda draft: draft.severity == "note")  # the first warning, or else the first note
    draft.count = len({id(entry.test) for entry in wrong})
    return draft


def _is_flat(test: BackwardTested, compared: _Comparison) -> bool:
    """Return whether the forward pass is a step function, such as a quantiser, for which any backward is a stand-in.

    The signs are that a third of the derivatives are invented, or that half measure under a tenth of what is claimed.
    """
    if 3 * len(compared.invented) >= max(compared.total, 1):
        # A mask that is the wrong way round invents derivatives too, but it also claims zero for the true ones.
        return all(derivative.claimed for derivative in compared.wrong) or test.has_few_levels
    # All that is left of the derivative of a quantiser is that of its scale.
    tiny = [derivative for derivative in compared.wrong if 10 * abs(_measured(derivative)) < abs(derivative.claimed)]
    return test.keeps_zero and 2 * len(tiny) >= max(compared.total, 1) and _factor(compared) is None


def _factor(compared: _Comparison) -> float | None:
    """Return the one factor by which every claimed derivative differs from the measured one, or `None`."""
    ratios = [derivative.claimed / (_measured(derivative) or math.inf) for derivative in compared.wrong]
    factor = statistics.median(ratios)
    is_common = not compared.correct and all(abs(ratio - factor) <= _FACTOR_TOLERANCE * abs(factor) for ratio in ratios)
    return factor if is_common and factor else None


def _mismatch(test: BackwardTested, tested: InputTested, compared: _Comparison, has_correct_input: bool) -> Draft:
    """Describe one argument's wrong derivative.

    It is a note if backward gives `None`, passes the gradient on unchanged, or looks like gradient reversal: a negative
    factor on the first argument, where another argument's derivative is right.
    """
    worst = max(compared.wrong, key=lambda derivative: abs(derivative.claimed - _measured(derivative)))
    factor = _factor(compared)
    argument = f"argument {tested.position + 1}"
    if tested.is_withheld:
        problem = f"gives {argument} no gradient"
    elif factor:
        problem = f"gives {argument} {factor:.3g} times its gradient"
    else:
        problem = f"is not the derivative of its forward, for {argument}"
    draft = _draft(test, problem)
    draft.evidence = f"at one element it claims {worst.claimed:.4g}, and finite differences give {_measured(worst):.4g}"
    is_reversal = factor is not None and factor < 0 and has_correct_input and tested is test.inputs[0]
    draft.severity = "note" if tested.is_withheld or tested.is_passed_on or is_reversal else None
    return draft


def _draft(test: BackwardTested, problem: str) -> Draft:
    lines = [TraceLine("applied", f"`{test.name}` is applied", test.site, test.step)]
    lines.append(TraceLine("made", "its backward returns the gradients", test.backward))
    advice = "derive it again, and confirm it with `torch.autograd.gradcheck`"
    return Draft(
        test.site, f"the backward of `{test.name}` {problem}", advice, test.step, lines, count=1, last_ok_step=0
    )
