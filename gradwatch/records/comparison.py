"""This module holds the result that users get: the data, with its text and its JSON."""

from __future__ import annotations

import json

from gradwatch.records.result import ComparisonData
from gradwatch.records.text import describe


class Comparison(ComparisonData):
    """A comparison is true if the runs are the same. It prints as `gradwatch compare` does."""

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        return describe(self)


def as_json(comparison: ComparisonData) -> str:
    encode = json.JSONEncoder(default=vars, allow_nan=False).encode
    members = []
    for key, value in {"version": comparison.version, "same": comparison.same, **vars(comparison)}.items():
        if key in ("runs", "steps") and value:  # a line for each
            members.append(f'  "{key}": [\n' + ",\n".join(f"    {encode(item)}" for item in value) + "\n  ]")
        else:
            members.append(f'  "{key}": {encode(value)}')
    return "{\n" + ",\n".join(members) + "\n}\n"
