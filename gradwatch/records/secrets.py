"""This module keeps private data out of a record: the program's strings, its exception's text and small inputs.

Recording uses it before writing. Reading uses it on records of format 1, which held all that in the clear, so that they
compare with newer ones and nothing private is printed. `format.py` lists what a record keeps.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable

from msgspec.structs import replace

from gradwatch.records import format as fmt

FEWEST_TO_HIDE = 128
"""With fewer elements than this, the numbers of a sketch come close to giving each of them away."""
FEWEST_IN_A_LEAF = 2 * FEWEST_TO_HIDE
"""The limit for a leaf tensor is twice as high, because its sketch has twice as many numbers."""
_DIGEST = re.compile(r"<string [0-9a-f]{8}>")


def digest(text: str) -> str:
    """Return a short hash that stands for a string, alike in every release. Given a digest, return it unchanged."""
    return text if is_digest(text) else f"<string {hashlib.sha256(text.encode()).hexdigest()[:8]}>"


def is_digest(value: object) -> bool:
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


def without_inputs(step: fmt.Step, infos: list[fmt.TensorInfo], trained: set[str]) -> fmt.Step:
    """Blank the values of the small leaves that no update has moved: batches that require a gradient.

    `infos` has an entry for each of the step's rows. `trained` names what has been updated so far, and is added to.
    """
    trained.update(infos[row].name for row in step.updated_rows)
    weights, width = bytearray(step.weights), 4 * fmt.BUCKETS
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
