"""This module keeps private data out of a record: the program's strings, its exception's text and small inputs.

A *record* is what `gradwatch run --record` writes, and users may share it. It holds a *sketch* of each tensor: signed
sums of its elements, from which a small tensor could be worked out. A *frame* is one entry in its file, for a step or
for the end of the run.

Recording uses this module before writing. Reading uses it on records of the old format 1, which held all that in the
clear, so that they compare with newer ones and nothing private is printed. `format.py` lists what a record keeps.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable

from msgspec.structs import replace

from gradwatch.records import format as fmt

FEWEST_TO_HIDE = 128
"""A module's input needs at least this many elements for its sketch not to give them away."""
FEWEST_IN_A_LEAF = 2 * FEWEST_TO_HIDE
"""The limit for a leaf tensor is twice as high, because its sketch has twice as many numbers."""
_DIGEST = re.compile(r"<string [0-9a-f]{8}>")


def digest(text: str) -> str:
    """Return a short hash that stands for a string, alike in every release. Given a digest, return it unchanged."""
    return text if is_digest(text) else f"<string {hashlib.sha256(text.encode()).hexdigest()[:8]}>"


def is_digest(value: object) -> bool:
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


def without_inputs(step: fmt.Step, infos: list[fmt.TensorInfo], trained: set[str]) -> fmt.Step:
    """Zero the weight sketches of the small leaves that no update has moved, such as batches that require a gradient.

    Their gradients' sketches stay. `infos` describes each of the step's tensors. `trained` has the names of those that
    have been updated so far, and this step's are added to it.
    """
    trained.update(infos[row].name for row in step.updated_rows)
    weights = bytearray(step.weights)
    width = fmt.SKETCH_BYTES
    for row, info in enumerate(infos):
        if info.kind == "leaf" and info.name not in trained and math.prod(info.shape) < FEWEST_IN_A_LEAF:
            weights[row * width : (row + 1) * width] = bytes(width)
    return replace(step, weights=bytes(weights))


def without_text(frame: fmt.Step | fmt.End) -> fmt.Step | fmt.End:
    """Return a frame of format 1 with digests in place of its strings, and without the exception's text."""
    if isinstance(frame, fmt.End):
        return fmt.End(frame.ending, frame.error.partition(":")[0], frame.line and replace(frame.line, source=""))
    modules = [replace(module, attributes=_digested(module.attributes)) for module in frame.new_modules]
    groups = [replace(group, options=dict(_digested(group.options.items()))) for group in frame.groups]
    return replace(frame, new_modules=modules, groups=groups)


def _digested(items: Iterable[tuple[str, fmt.Plain]]) -> tuple[tuple[str, fmt.Plain], ...]:
    return tuple((key, digest(value) if isinstance(value, str) else value) for key, value in items)
