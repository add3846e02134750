"""This module holds the rule `nonfinite-buffer`: a buffer, such as BatchNorm's running mean, has turned NaN.

The observer checks the modules' buffers now and then, and after a loss that is not finite. Each `BuffersChecked` lists
all that are broken at the time. So each replaces the earlier *drafts*, or findings in the making, and a buffer that the
program has mended is no longer reported. The engine calls `verdicts` whenever it collects the findings.

If a buffer was found right after a loss that was not finite, the batch which broke it is known. Otherwise it broke
between two `BuffersRead` events, which are dated by the steps of its own model.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradwatch.ledger.view import LedgerView
from gradwatch.model.state_events import BrokenBuffer, BuffersChecked, BuffersRead
from gradwatch.rules.common.queries import grouped, percent, steps_done
from gradwatch.rules.engine.rule import TENSOR_NAMES, Draft, Outbox, Rule, TraceLine, on
from gradwatch.rules.engine.streaks import Streaks

_MOST_BUFFERS = 8192


class NonfiniteBuffer(Rule):
    """This rule gives one finding for the broken buffers near each `backward()` line."""

    name = "nonfinite-buffer"
    group = "State"
    severity = "warning"
    summary = """
        A buffer of a module in training, such as a running mean, has turned NaN or infinite.
    """
    why = """
        BatchNorm writes its statistics in the forward pass. Skipping the update of a bad batch, as a `GradScaler` does,
        protects the weights and not the buffers. A running average never recovers from NaN, and training does not use
        it, so the damage shows only in eval mode.
    """
    # `gradwatch explain` shows the program in `rules/engine/examples.py` after the first diff, and after both.
    right_example_diff = """
        - model = …
        - x, y = …
        + model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        + batches = [(torch.randn(16, 4), torch.randn(16, 1)) for _ in range(6)]
        + batches[3][0][0, 0] = torch.inf
        - for step in …
        + for x, y in batches:
        +     if not x.isfinite().all():
        +         continue
    """
    wrong_example_diff = """
        -     if not …
        -         continue
              loss = …
        +     if not loss.isfinite():
        +         continue
    """
    limits = """
        Buffers are checked on sampled steps, after a loss that is not finite, and at the end. One that was not finite
        from the start is taken for a mask. A buffer other than a norm layer's statistics is a note, unless it broke
        with a loss that was not finite, or has no finite element and stays broken when the program writes to it.
    """
    evidence = """
        The share of the buffer's elements that are not finite.
    """

    def __init__(self, ledger: LedgerView, outbox: Outbox) -> None:
        super().__init__(ledger, outbox)
        self._drafts: list[Draft] = []
        self._streaks = Streaks[int](_MOST_BUFFERS)
        """For each buffer's serial number, this says when it was last finite, and by which step it was not."""

    @on(BuffersRead)
    def read(self, event: BuffersRead) -> None:
        """Date the reading. The next step may have written to the buffers already, and may yet do so again."""
        done = steps_done(self.ledger, event.leaves)
        for serial, is_finite in event.is_finite.items():
            streak = self._streaks[serial]
            if is_finite:
                streak.mark_ok(done)
            else:
                streak.mark_seen(max(done if event.is_at_end else done + 1, streak.last_ok_step + 1))

    @on(BuffersChecked)
    def checked(self, event: BuffersChecked) -> None:
        """Rebuild the drafts. Infinity counts only in a norm layer's statistics, since elsewhere it may be a mask."""
        self.outbox.should_publish |= not self._drafts  # a first finding is not to wait for the periodic review
        broken = (buffer for buffer in event.broken if buffer.is_statistic or buffer.has_nan)
        groups = grouped(broken, lambda buffer: buffer.backward.file_line).values()
        self._drafts = [_draft(alike, self._streaks) for alike in groups]

    def verdicts(self, is_cut_short: bool) -> Iterator[Draft]:
        yield from self._drafts


def _draft(broken: list[BrokenBuffer], streaks: Streaks[int]) -> Draft:
    """Describe broken buffers by the first of them to break."""

    def step_of(buffer: BrokenBuffer) -> int:
        return buffer.bad_loss_step or streaks[buffer.serial].first_step

    first = min(broken, key=step_of)
    is_after_bad_loss = first.bad_loss_step is not None
    is_by_batch = first.is_statistic or is_after_bad_loss
    if first.forward == first.backward:  # no trace shows the call of its module
        written = "it is found near this pass; the line that writes it was not seen"
    elif is_by_batch:
        written = "the forward pass writes the buffer"
    else:
        written = "its module runs here, and may write it"
    if is_by_batch:
        advice = "keep the bad batch out of the forward pass, or put the buffers back when its update is skipped"
    else:
        advice = "write only finite values to it; a mean of no elements is NaN"
    message = f"{TENSOR_NAMES} turned NaN or infinite"
    if first.is_statistic:
        message += ", which spoils the model in eval mode"
    lines = [TraceLine("forward", written, first.forward, is_inferred=first.is_inferred)]
    if is_after_bad_loss:
        lines.append(TraceLine("backward", "the loss of that batch is not finite", first.backward, step_of(first)))
    return Draft(
        first.forward,
        message,
        advice,
        step_of(first),
        lines,
        names=tuple(buffer.name for buffer in broken),
        related=set(first.leaves),
        count=1,
        evidence=f"{percent(first.share)} of the elements of `{first.name}` are not finite",
        last_ok_step=None if is_after_bad_loss else streaks[first.serial].last_ok_step,
        severity=None if any(map(_is_harmful, broken)) else "note",
    )


def _is_harmful(buffer: BrokenBuffer) -> bool:
    """Return whether the buffer deserves a warning. A program may use NaN for "no value yet", or for an empty class."""
    is_after_bad_loss = buffer.bad_loss_step is not None
    is_stuck = buffer.is_rewritten and buffer.share == 1 and not buffer.was_mended
    return buffer.is_statistic or is_after_bad_loss or is_stuck
