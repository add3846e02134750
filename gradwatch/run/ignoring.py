"""This module applies the `ignore` setting and the baseline to findings, and advises how to ignore a warning.

`compose.py` calls it for each finding of a report. The *baseline* is a file of findings that the user has accepted; see
`baseline.py`. An entry of the setting or of the baseline may cover only some of a finding's tensors. The finding then
stays, for the others. The `# gradwatch: ignore` comments are applied in `compose.py`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from types import MappingProxyType

from gradwatch.model.labels import pattern
from gradwatch.model.values import Severity
from gradwatch.report.wording import SEVERITIES
from gradwatch.run.baseline import Accepted, portable
from gradwatch.run.settings import Settings, entry_covers

_MOST_ADVISED = 3
_INDEX = re.compile(r"\b\d+\b")


class Filter:
    """One filter sees all findings of one report, and remembers which entries dropped something."""

    def __init__(self, settings: Settings, aliases: Mapping[str, str] = MappingProxyType({})) -> None:
        self.aliases = aliases
        """This maps a tensor's name through a container, such as `models[0].bias`, to its name through a loop's
        variable, such as `model.bias`. An entry may use either."""
        self._settings = settings
        self._matched: set[str] = set()

    def kept(self, rule: str, severity: Severity, tensors: Iterable[str], source: str, file: str) -> list[str] | None:
        """Return the finding's tensors that are still to be reported, or `None` if the whole finding is dropped.

        `source` is the text of the finding's line. A finding that names no tensors gives an empty list if it is kept.
        """
        # A baseline entry whose file is "" holds for every file.
        files = ("", portable(file, self._settings.baseline_folder)) if self._settings.accepted else ()
        if names := dict.fromkeys(tensors):
            return [name for name in names if not self._drops(rule, severity, name, "", files)] or None
        return None if self._drops(rule, severity, "", source, files) else []

    def unmatched(self) -> tuple[str, ...]:
        """Return the entries that have dropped nothing."""
        return tuple(label for label in labels(self._settings) if label not in self._matched)

    def _drops(self, rule: str, severity: Severity, tensor: str, source: str, files: Sequence[str]) -> bool:
        """Tell whether any entry covers this tensor, or else this source line, and remember the entries that do.

        A baseline entry covers findings of its own severity and of milder ones.
        """
        names = {tensor, self.aliases.get(tensor, tensor)}
        matches = [
            entry for name in names for entry in self._settings.ignore if entry_covers(entry, rule, name or None)
        ]
        at_least_as_severe = SEVERITIES[: SEVERITIES.index(severity) + 1]
        for level, name, file in product(at_least_as_severe, names, files):
            if (accepted := Accepted(rule, level, name, source, file)) in self._settings.accepted:
                matches.append(_label(accepted))
        self._matched.update(matches)
        return bool(matches)


def labels(settings: Settings) -> list[str]:
    """Return every ignore and baseline entry, as `Report.unmatched` spells it."""
    return [*settings.ignore, *sorted(map(_label, settings.accepted))]


def advice(rule: str, line: int, tensors: Sequence[str], all_tensors: Iterable[str]) -> str:
    """Say how to silence a finding without silencing the rule for other tensors.

    The advice is a comment on the line, a few `ignore` entries, or a baseline if more entries would be needed.
    `all_tensors` names all the tensors that gradwatch has seen in this run.
    """
    others = set(all_tensors).difference(tensors)
    if not tensors or not others:  # a pattern would then drop the rule altogether
        return f"if this is meant, add `# gradwatch: ignore[{rule}]` to line {line}"
    entries: list[str] = []
    for name in tensors:
        if any(entry_covers(entry, rule, name) for entry in entries):
            continue
        if len(entries) == _MOST_ADVISED:
            return "if this is meant, accept it with `gradwatch run --write-baseline FILE`"
        entries.append(_widest_entry(rule, name, tensors, others))
    return f"if this is meant, add `{', '.join(entries)}` to gradwatch's `ignore` option"


def _widest_entry(rule: str, name: str, tensors: Sequence[str], others: set[str]) -> str:
    """Return an entry for `name` that covers as many of `tensors` as it can, and none of `others`."""
    layer = name.rpartition(".")[0] + ".*" if "." in name else name
    globs = (name, layer, pattern(tensors), _INDEX.sub("*", name), _INDEX.sub("*", layer))
    exact, *wider = (f"{rule}:{glob.replace(',', '?')}" for glob in globs if glob != "*")  # a comma ends an entry
    safe = [entry for entry in wider if not any(entry_covers(entry, rule, other) for other in others)]
    return max([exact, *safe], key=lambda entry: sum(entry_covers(entry, rule, tensor) for tensor in tensors))


def _label(entry: Accepted) -> str:
    return f"{entry} (baseline)"
