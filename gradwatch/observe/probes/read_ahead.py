"""This *probe*, a check that runs on only some steps, finds out whether a loop that seems to fetch its batches ahead of
time really does.

To name the samples behind a spike or a NaN, `loaders.py` has to know which batch a backward pass was made on. From the
order of the fetches alone, a loop that reads one batch ahead cannot be told from one that peeks at its first batch and
drops it. So for a few passes, the data that the graph has saved, such as the labels, is compared with each batch that
comes into question. No event is sent: the result is written to the `read_ahead` of the `Stream`, which stands for one
iteration over a `DataLoader`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch.observe import private, reading, values
from gradwatch.observe.graph import saved_data
from gradwatch.observe.loaders import Batch, ReadAhead, Stream
from gradwatch.observe.probes.probe import Probe
from gradwatch.observe.reading import Pending
from gradwatch.observe.tracking.running import RunningPass

if TYPE_CHECKING:
    from gradwatch.observe.observer import Observer

_MOST_TRIES = 4
_MOST_NODES = 32
"""Data is looked for in this many of a pass's first operations, and as many of its last."""
_Fingerprint = tuple[float, ...]
"""This is a sample of a tensor's elements, which stays the same under a cast or a move to a device."""


class ReadAheadCheck(Probe):
    """This probe runs only for the first few passes after a loop has seemed to read ahead."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._tries_left: dict[Stream, int] = {}
        observer.loaders.on_read_ahead = self._suspect

    def _suspect(self, stream: Stream) -> None:
        self._tries_left[stream] = _MOST_TRIES
        self.keep_active()

    def before_backward(self, running: RunningPass) -> None:
        for stream, tries in list(self._tries_left.items()):
            if tries and not stream.read_ahead.is_confirmed and not private.is_intercepted():
                self._tries_left[stream] -= 1
                self._compare(stream, running)
            else:
                del self._tries_left[stream]
        if not self._tries_left:
            self.stop_keeping_active()

    def _compare(self, stream: Stream, running: RunningPass) -> None:
        """Start comparing the pass's data with the batches that it would have used for each possible read-ahead
        count."""
        loaders, nodes = self.observer.loaders, sorted(running.graph.operation_nodes(), key=private.sequence_number)
        guesses = [
            {batch for batch in loaders.used_by([running.number], {stream: count}) if batch.stream is stream}
            for count in range(stream.read_ahead.count + 1)
        ]
        batches = {batch: _fingerprints([tensor for _, tensor in batch.tensors]) for batch in set().union(*guesses)}
        outer_nodes = dict.fromkeys(nodes[:_MOST_NODES] + nodes[-_MOST_NODES:])
        used = _fingerprints(saved_data(outer_nodes))
        self.observer.queue.later([*batches.values(), used], _settle, stream.read_ahead, guesses, batches, used)


def _settle(
    read_ahead: ReadAhead,
    guesses: list[set[Batch]],
    batches: dict[Batch, Pending[set[_Fingerprint]]],
    used: Pending[set[_Fingerprint]],
) -> None:
    """Confirm the read-ahead count if exactly one fits. `guesses[count]` holds the batches that this count implies.

    A batch counts as used if the pass has a fingerprint that is in that batch and no other.
    """
    batch_counts = Counter(fingerprint for pending in batches.values() for fingerprint in pending.value())
    distinctive = {fingerprint for fingerprint in used.value() if batch_counts[fingerprint] == 1}
    matched = {batch for batch, pending in batches.items() if not distinctive.isdisjoint(pending.value())}
    counts = [count for count, guess in enumerate(guesses) if matched and matched <= guess]
    if len(counts) == 1 and not read_ahead.is_confirmed:
        read_ahead.count, read_ahead.is_confirmed = counts[0], True


def _fingerprints(tensors: Sequence[Tensor]) -> Pending[set[_Fingerprint]]:
    def convert(samples: list[Any]) -> set[_Fingerprint]:
        return {tuple(reading.listed(sample)) for sample in samples}

    plain = (x for x in tensors if values.is_ordinary(x) and not x.is_quantized and x.numel() > 1)
    readable = filter(values.has_elements, plain)
    return reading.read([values.sample(x, values.SAMPLE_SIZE) for x in readable]).then(convert)
