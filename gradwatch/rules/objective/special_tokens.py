"""This module holds the two tests of the rule `wrong-labels` that are about special tokens.

One finds CTC targets that contain the blank, in the autograd graph of a sampled backward pass. The other finds a
language model whose end token is never a trained label, from counts that only the experiments make, as in `gradwatch
check`. Both make *drafts*, which are findings in the making.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.model.data_events import EndTokenCounted
from gradwatch.model.graph import PassGraph
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, Draft, TraceLine
from gradwatch.rules.objective.graph_findings import GraphFindings

_FEWEST_SEQUENCES = 16


def blank_targets(findings: GraphFindings, graph: PassGraph) -> Iterator[Draft]:
    """Yield a draft for each CTC loss in the graph whose targets contain its blank class."""
    for loss in graph.named("CtcLoss"):
        if share := loss.attributes.get("blank_share"):
            blank = loss.attributes["blank"]
            message = f"{share:.0%} of a batch's CTC targets are {blank}, which the loss takes for its blank"
            advice = "set `blank` to a class that is no letter, and leave padding out of the targets' lengths"
            yield findings.draft(
                graph, loss, message, advice, [TraceLine("loss", "the loss takes the labels", loss.site)]
            )


def untrained_end_token(count: EndTokenCounted, step: int) -> Draft | None:
    """Return a draft if enough sequences were seen and none trained the end token.

    It warns if the token is masked because it is also the pad token. It is held back while the run goes on, since a
    later batch may still train the token.
    """
    if count.trained or count.sequences < _FEWEST_SEQUENCES:
        return None
    lines = [TraceLine("backward", "backward trains on these labels", count.site, step)]
    draft = Draft(count.site, "", "", step, lines, count=1, min_count_to_report_live=PROVISIONAL_AFTER)
    # `after_trained` counts the sequences in which the end token follows trained text, and is ignored as padding.
    if 2 * count.after_trained >= count.sequences:
        draft.message = f"the end token, {count.token}, is never a trained label, so the model does not learn to stop"
        draft.help = "give the tokenizer a pad token of its own, or mask the labels by `attention_mask`"
        draft.evidence = (
            f"it follows the text in {count.after_trained:,} of {count.sequences:,} sequences, and is ignored"
        )
    elif count.in_inputs:
        draft.message = f"the end token, {count.token}, is in the inputs, and is never a trained label"
        draft.help = "nothing, if the model need not stop at it; otherwise keep its label"
        draft.severity = "note"
    else:
        draft.message = f"the end token, {count.token}, is in none of {count.sequences:,} sequences"
        draft.help = "nothing, if the model need not learn to stop; otherwise append it to each text"
        draft.severity = "note"
    return draft
