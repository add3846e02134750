"""This module defines the results of `gradwatch.why`, `gradwatch.terms` and `gradwatch.expect`.

Each is plain data that prints as text, and shows as HTML in a notebook. `run/reasons.py` and `run/expecting.py` make
them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradwatch.model.report import Location
from gradwatch.model.subjects import Reason
from gradwatch.report import wording
from gradwatch.report.tree import figure

Table = Sequence[Sequence[str]]
"""A table is a list of rows, of which the first is the header."""
_DOMINANT = 10
"""A term dominates if its gradient is this many times larger than the next largest."""
_OPPOSED = -0.5
"""Two terms are opposed if the cosine of their gradients is at most this."""


class Answer:
    """A subclass yields its content from `_parts`, and gets both its text and its HTML from that."""

    def _parts(self) -> Iterator[str | Table]:
        """Return sentences, with identifiers in backticks, and tables."""
        raise NotImplementedError

    def __repr__(self) -> str:
        lines = ([wording.printable(part)] if isinstance(part, str) else _aligned(part) for part in self._parts())
        return "\n".join(itertools.chain.from_iterable(lines)).strip("\n")

    def _repr_html_(self) -> str:
        from gradwatch.report.page import answer

        return answer(self._parts())


def _aligned(table: Table) -> list[str]:
    """Return a table's lines, with its first column aligned left and the others right, and then an empty line."""
    rows = [list(map(wording.printable, row)) for row in table]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
    return [*lines, ""]


@dataclass(frozen=True, repr=False)
class Why(Answer):
    """The answer of `why` says whether a tensor gets a gradient from a loss, and if not, why and at which line."""

    reason: Reason
    """This is one word: `reached` if all is in order, or else such as `frozen`, `unused`, `cut` or `zero`."""
    message: str
    location: Location | None = None
    help: str = ""
    root: str = ""
    """The location's path is shown relative to this folder."""

    def _parts(self) -> Iterator[str]:
        yield f"{self.reason}: {self.message}"
        if self.location:
            yield f"  {wording.place(self.location, self.root)}  {self.location.source}"
        if self.help:
            yield f"help: {self.help}"


@dataclass(frozen=True, repr=False)
class Terms(Answer):
    """The answer of `terms` has the norm of each loss term's gradient, and the cosines between those gradients."""

    norms: dict[str, dict[str, float]]
    """The norms are listed by term, and then by submodule."""
    totals: dict[str, float]
    """This is each term's norm over the whole model."""
    cosines: dict[str, dict[str, float | None]]
    """A cosine is `None` where one of the two gradients is zero or not finite."""

    def _parts(self) -> Iterator[str | Table]:
        terms, totals = list(self.norms), self.totals
        rows = [[part, *(figure(self.norms[term][part]) for term in terms)] for part in self.norms[terms[0]]]
        yield [["gradient norm", *terms], *rows, ["whole model", *map(figure, totals.values())]]
        if len(terms) > 1:
            cosines = ([self.cosines[a][b] for b in terms] for a in terms)
            cells = (["-" if cosine is None else f"{cosine:.2f}" for cosine in row] for row in cosines)
            yield [["cosine", *terms], *([term, *row] for term, row in zip(terms, cells))]
        yield from (f"`{term}` is absent: it gives the model no gradient" for term in terms if totals[term] == 0)
        if len(terms) > 1:
            largest, second, *_ = sorted(terms, key=totals.__getitem__, reverse=True)
            if totals[second] > 0 and totals[largest] >= _DOMINANT * totals[second]:
                ratio = totals[largest] / totals[second]
                yield f"`{largest}` dominates: its gradient is {ratio:,.0f} times that of `{second}`"
        for a, b in itertools.combinations(terms, 2):
            if (self.cosines[a][b] or 0.0) <= _OPPOSED:
                yield f"`{a}` and `{b}` are opposed"


@dataclass(repr=False)
class Expectation(Answer):
    """The answer of `expect` names the tensors that should change or stay. The rest is filled in as the block ends."""

    trains: tuple[str, ...]
    frozen: tuple[str, ...]
    offenders: dict[str, str] = field(default_factory=dict)
    """This has each offender's name, with what is wrong."""
    is_checked: bool = False
    """This is false until the block has ended without an exception."""

    def _parts(self) -> Iterator[str]:
        trains, frozen = wording.plural(len(self.trains), "tensor"), f"{len(self.frozen):,}"
        if self.is_checked and not self.offenders:
            yield f"as expected, {trains} changed and {frozen} stayed the same"
        else:
            outcome = f"but {len(self.offenders):,} did not:" if self.is_checked else "which is not checked yet"
            yield f"expected {trains} to change and {frozen} to stay the same, {outcome}"
        yield from (f"  `{name}` {what}" for name, what in self.offenders.items())
