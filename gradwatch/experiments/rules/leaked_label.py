"""This module holds the rule `leaked-label`: a language model's prediction can see the token that it is to predict.

The experiment, in `experiments/observe/future.py`, back-propagates the prediction at one position, and sees whether
gradient reaches the embedding of its label. The engine calls `tested` with the result. This rule names the *crossing*,
the operation at which gradient passed to a later position, and notes the experiment's outcome for `gradwatch check`. Of
several crossings it blames the one nearest the input. An `Op` is a node of the autograd graph, and its `order` is
higher if it ran later. A *draft* is a finding in the making.
"""

from __future__ import annotations

from gradwatch.experiments.events import FutureTested, NotRun
from gradwatch.experiments.rules.outcomes import Outcomes
from gradwatch.ledger.view import LedgerView
from gradwatch.model.graph import Op, PassGraph
from gradwatch.rules.engine.rule import Outbox, Rule, TraceLine, on
from gradwatch.rules.objective.graph_findings import GraphFindings

_NEARBY = 24
"""At most this many operations lie between an attention's products and its softmax."""
_CAUSES = {
    "attention": (
        "attention reaches later positions",
        "give it a causal mask, or `is_causal=True`; check the mask's diagonal, and whether `True` hides or shows",
    ),
    "recurrent": (
        "a recurrent layer reads later positions first",
        "a model that predicts the next token cannot be `bidirectional`; check `batch_first` too",
    ),
    "convolution": (
        "a convolution reaches later positions",
        "pad only on the left, by `(kernel_size - 1) * dilation`",
    ),
    "other": ("later positions reach earlier ones", "make this operation causal, or shift the labels past its reach"),
}
"""For each kind of operation that can leak, this has the reason and the advice."""


class LeakedLabel(Rule):
    """This rule turns each test of a position into an outcome, and a leak into a finding."""

    name = "leaked-label"
    group = "Experiments"
    severity = "warning"
    summary = """
        A prediction depends on the very input token that it is to predict.
    """
    why = """
        A model that predicts the next token is given the whole sequence at once, and only a mask keeps each position
        from reading the answer. If that leaks, the loss looks better than it should, and the model is useless when it
        has to generate.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + embed, head = model = nn.ModuleList([nn.Embedding(20, 8), nn.Linear(8, 20)])
        + visible = torch.ones(10, 10, dtype=torch.bool).tril(diagonal=0)
        -     loss = …
        +     text = torch.randint(20, (4, 11))
        +     h = embed(text[:, :-1])
        +     h = h + nn.functional.scaled_dot_product_attention(h, h, h, attn_mask=visible)
        +     loss = nn.functional.cross_entropy(head(h).flatten(0, 1), text[:, 1:].flatten())
    """
    wrong_example_diff = """
        - visible = …
        + visible = torch.ones(10, 10, dtype=torch.bool).tril(diagonal=1)
    """
    limits = """
        It runs only with [experiments](check.md), at three positions, where integers near the loss equal later input
        tokens. Masked language models and taggers are left out. A label that passes only through a latent or a pooled
        vector is a note. A model that is meant to copy, and embeds both sides in one call, gets the warning.
    """
    evidence = """
        How many sequences leak, and the label's share of the gradient.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self.outcomes = Outcomes(self.name)
        self._findings = GraphFindings(self)

    @on(NotRun)
    def not_run(self, event: NotRun) -> None:
        self.outcomes.not_run(event)

    @on(FutureTested)
    def tested(self, event: FutureTested) -> None:
        """Judge one test. A leak through a pooled vector, or in under half of the sequences, may be meant and is a
        note.
        """
        graph = event.graph
        if not event.leaking:
            self._findings.mark_ok(graph)
            self.outcomes.add(graph.site, "passed", "no position sees its future")
            return
        if event.crossings:
            kind, op = _cause(graph, event.crossings[-1].op)
        else:
            kind, op = "other", Op("")  # it has no line, so the draft blames `backward()`
        cause, advice = _CAUSES[kind]
        message = "the prediction at a position depends on the token that it is to predict"
        if event.is_pooled:
            cause = "the label passes through a summary of the whole sequence, or a sampled latent"
            advice = "that is right for an autoencoder; in a language model, pool only over earlier positions"
        lines = [TraceLine("leak", cause, op.site)]
        draft = self._findings.draft(graph, op, f"{message}: {cause}", advice, lines)
        draft.evidence = (
            f"at position {event.position:,}, {event.leaking:,} of {event.sequences:,} sequences leak, "
            f"and the label gets {100 * event.share:.2g}% of the gradient"
        )
        if event.is_pooled or 2 * event.leaking < event.sequences:
            draft.severity = "note"
            self.outcomes.undecided(graph.site, "a label reaches its prediction in a way that may be meant")
        else:
            self.outcomes.add(graph.site, "failed", "a position sees its label")
        self._findings.add(graph, draft, kind=draft.severity)


def _cause(graph: PassGraph, op: Op) -> tuple[str, Op]:
    """Return the key of `_CAUSES` for the operation that leaks, and the operation to blame.

    For attention that is written out, that is the softmax, which is nearer to the mask than the matrix products are.
    """
    if op.is_recurrent:
        return "recurrent", op
    if op.name == "Attention" or op.module == "MultiheadAttention":
        return "attention", op
    if op.name in ("Convolution", "ConstantPadNd"):
        return "convolution", op
    if op.name in ("Bmm", "Baddbmm", "Linear"):
        nearby = [other for other in graph.named("Softmax", "SafeSoftmax") if abs(other.order - op.order) <= _NEARBY]
        if softmax := min(nearby, key=lambda other: abs(other.order - op.order), default=None):
            return "attention", softmax
    return "other", op
