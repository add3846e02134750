"""This module words the answers of `gradwatch.why` and `%gradwatch why`, and passes on the figures of
`gradwatch.terms`.

`observe/questions/` examines the tensors, and is imported late because it needs torch. What it leaves unexplained goes
to the analyses of `missing-grad` and `dead-grad`. A *cut* is an operation, such as `detach`, that breaks the graph
between a tensor and the loss.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import FrameType

from gradwatch.blame import inference
from gradwatch.ledger.ledger import Ledger
from gradwatch.model.subjects import Cause
from gradwatch.report.answers import Terms, Why
from gradwatch.rules.common.cuts import describe_cut, mend_cut
from gradwatch.rules.lost.find_cuts import why_unreached
from gradwatch.rules.lost.find_zeros import find_zeroings
from gradwatch.run.compose import locate

_ASK_AGAIN = "to find the line of a cut, give the loss as a function: `gradwatch.why(tensor, lambda: …)`"
_UNUSED = {
    None: ("is not in the loss's graph: it is unused, or the graph is cut", _ASK_AGAIN),
    False: ("is never used by the forward pass", "use it, or freeze it with `requires_grad_(False)`"),
    True: ("is used, but the loss's graph does not lead to the result", "add the result to the loss as it is"),
}
"""The wording for a tensor outside the loss's graph depends on whether the forward pass used it, if that is known."""


def for_loss(tensor: object, loss: object, frame: FrameType) -> Why:
    """Say why a tensor gets no gradient from a loss. Its name is looked for among the variables of `frame`."""
    from gradwatch.observe.questions import why

    name = why.name_of(tensor, frame)
    evidence = why.cause_of(tensor, loss, frame)
    if isinstance(evidence, Cause):
        return _worded(name, evidence)
    if evidence.loss:  # the loss's graph does not reach the tensor, and the forward pass was traced
        cause = why_unreached(evidence.leaf, evidence.operations, evidence.loss, evidence.has_hidden_leaves)
        return _worded(name, cause)
    zeroing = evidence.zeros and find_zeroings(evidence.zeros).get(evidence.leaf)
    return _worded(name, Cause("zero", zeroing.origin if zeroing else None))


def for_terms(terms: Mapping[str, object], model: object, depth: int) -> Terms:
    """Measure the gradient that each term of a loss gives to the model's submodules."""
    from gradwatch.observe.questions import models

    return Terms(*models.compare_terms(terms, model, depth))


def for_latest_pass(tensor: object, name: str, ledger: Ledger | None) -> Why:
    """Say why a tensor got no gradient from the latest backward pass, for `%gradwatch why`.

    That pass's graph is gone, so this goes by the `ledger`, a running watch's record of passes. Without one it goes by
    `.grad`.
    """
    from gradwatch.observe.questions import why

    cause = why.by_its_grad(tensor)
    if cause.reason in ("frozen", "non-leaf") or ledger is None or (latest := ledger.latest) is None:
        return _worded(name, cause)
    leaf = next((leaf for leaf in ledger.cohorts.of_leaf if leaf.id == id(tensor)), None)
    if leaf and (cohort := ledger.cohorts.of_leaf[leaf]).latest.backward is latest:
        if cohort.grad.depth == 0:  # the pass reached it, but `.grad` has been cleared since
            figures = ledger.parameters.figures.get(leaf)
            if figures and figures.is_nonfinite:
                cause = Cause("nonfinite")
            elif figures and figures.points and not figures.has_gradient:
                cause = Cause("zero")
            else:
                cause = Cause("reached")
    elif leaf and (trace := ledger.parameters.cuts.get(leaf)):
        cause = Cause("cut", trace.cut) if trace.cut else Cause("unused", is_used=trace.is_used)
    elif not why.is_retaining(tensor):
        cause = Cause("unused", inference.likely_cut(latest.site, {latest.site.file}))
    return _worded(name, cause)


def _worded(name: str, cause: Cause) -> Why:
    """Turn a cause into the answer, with its sentence, its line and its advice."""
    origin, advice = cause.origin, ""
    operation = origin.operation if origin else ""
    if cause.reason == "reached":
        text = "gets a gradient from the loss"
    elif cause.reason == "frozen":
        text, advice = "has `requires_grad=False`", "to train it, call `requires_grad_(True)` before the forward pass"
    elif cause.reason == "non-leaf":
        text = f"is the result of `{operation}`, and only a leaf gets a `.grad`"
        advice = "make the leaf last, as with `.detach().requires_grad_()`, or call `retain_grad()` to see its gradient"
    elif cause.reason == "zero":
        text = "gets a gradient that is exactly zero" + (f", from the backward of `{operation}`" if operation else "")
    elif cause.reason == "nonfinite":
        text = "gets a gradient that is NaN or infinite" + (f", from `{operation}`" if operation else "")
    elif cause.reason == "unused":
        text, advice = _UNUSED[cause.is_used]
        text += f", perhaps where {describe_cut(operation)}" if origin else ""
    elif origin:
        text, advice = f"gets no gradient, because {describe_cut(operation)}", mend_cut(operation)
    else:
        text, advice = "gets no gradient, because the graph is cut", _ASK_AGAIN
    location = locate(origin.site) if origin and origin.site.line else None
    inferred = " (inferred)" if origin and origin.is_inferred else ""
    return Why(cause.reason, f"`{name}` {text}{inferred}", location, advice, os.getcwd())
