"""This module renders a report's findings as SARIF 2.1.0, which code hosts show on a pull request.

It serves `--sarif`. Text from the report goes through `wording.printable` or is percent-encoded, so the log holds no
control character or lone surrogate.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from gradwatch.model.report import Finding, Location, ReportData
from gradwatch.report import wording

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"

_Object = dict[str, Any]


def sarif(report: ReportData, rule_texts: Mapping[str, Any], version: str) -> str:
    """Return the log's text. `rule_texts` has the class of each rule by its name, and `version` is gradwatch's."""
    paths = _Paths(report.root, report.script)
    rules = list(dict.fromkeys(finding.rule for finding in report.findings))
    indexes = {rule: index for index, rule in enumerate(rules)}
    repeats: Counter[str] = Counter()
    results = []
    for finding in report.findings:
        digest = _fingerprint(finding, paths)
        repeats[digest] += 1
        results.append(_result(finding, indexes[finding.rule], f"{digest}:{repeats[digest]}", paths))
    notices = [{"level": "warning", "message": _message(f"{label}: {text}")} for label, text in wording.caveats(report)]
    notices += [
        {"level": "note", "message": _message(f"{label}: {text}")} for label, text in wording.experiments(report)
    ]
    if not report.backwards:
        notices.append({"level": "warning", "message": _message(wording.verdict(report))})
    described = [_rule(name, rule_texts.get(name)) for name in rules]
    run = {
        "tool": {"driver": {"name": "gradwatch", "version": version, "rules": described}},
        "invocations": [
            {"executionSuccessful": report.complete and not report.failed, "toolExecutionNotifications": notices}
        ],
        "results": results,
    }
    log = msgspec.json.encode({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})
    return msgspec.json.format(log, indent=2).decode() + "\n"


class _Paths:
    """Paths are made relative to the git repository that holds the run's folder, or else to that folder."""

    def __init__(self, root: str, script: str) -> None:
        self._script = script
        self._root = Path(root).absolute()
        folders = (self._root, *self._root.parents)
        self._repository = next((folder for folder in folders if os.path.exists(folder / ".git")), self._root)

    def artifact(self, file: str) -> _Object:
        """Return SARIF's reference to a file."""
        path = Path(os.path.normpath(self._root / file))
        is_inside = path.is_relative_to(self._repository)
        shown = path.relative_to(self._repository) if is_inside else path
        uri = quote(shown.as_posix().lstrip("/"), safe="/" if is_inside else "/:", errors="backslashreplace")
        return {"uri": uri, "uriBaseId": "%SRCROOT%"} if is_inside else {"uri": f"file:///{uri}"}

    def location(self, location: Location) -> _Object:
        """Return a SARIF location, which is empty where the file is unknown."""
        if not location.file:
            return {}
        physical: _Object = {"artifactLocation": self.artifact(location.file)}
        if location.line > 0:
            physical["region"] = {"startLine": location.line}
            if location.source:
                physical["region"]["snippet"] = {"text": wording.printable(location.source)}
        return {"physicalLocation": physical}

    def headline(self, finding: Finding) -> _Object:
        """Return a finding's location, or else that of a related line, of the script or of the folder.

        GitHub rejects a whole log for a result without any.
        """
        locations = (finding.location, *(event.location for event in finding.events), Location(self._script or "."))
        return self.location(next(location for location in locations if location.file))


def _message(*lines: str, links: Sequence[str] = ()) -> _Object:
    """Return a SARIF message, in which the nth of `links` leads to the nth related location.

    Braces are placeholders there and `[text](1)` is a link, so braces are always escaped in our text, and brackets
    wherever the message has a link or something that looks like one.
    """
    texts = [wording.printable(line).replace("{", "{{").replace("}", "}}") for line in (*lines, *links)]
    if links or any("](" in text for text in texts):
        texts = [re.sub(r"[\[\]\\]", r"\\\g<0>", text) for text in texts]
    linked = (f"[{text}]({number})" for number, text in enumerate(texts[len(lines) :], 1))
    return {"text": "\n".join([*texts[: len(lines)], *linked])}


def _fingerprint(finding: Finding, paths: _Paths) -> str:
    """Return a hash of the rule, the file and the line's text, which stays the same after an edit above the line."""
    parts = (finding.rule, paths.artifact(finding.location.file)["uri"], "".join(finding.location.source.split()))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _rule(name: str, rule: Any) -> _Object:
    """Return SARIF's description of a rule."""
    if rule is None:  # from a later version of gradwatch
        return {"id": wording.printable(name)}
    examples = f"Wrong:\n\n```python\n{rule.wrong}\n```\n\nRight:\n\n```python\n{rule.right}\n```"
    return {
        "id": name,
        "shortDescription": {"text": " ".join(rule.summary.split())},
        "fullDescription": {"text": " ".join(rule.why.split("\n\n")[0].split())},
        "help": {"text": f"{rule.why}\n\n{rule.limits}", "markdown": f"{rule.why}\n\n{examples}\n\n{rule.limits}"},
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": ["correctness", rule.group.lower()]},
    }


def _result(finding: Finding, rule_index: int, fingerprint: str, paths: _Paths) -> _Object:
    """Return one finding as a SARIF result."""
    related = []
    for event in (event for event in finding.events if event.location.file):
        related.append((event.location, wording.caption(event)))
        if library := event.location.library:
            related.append((library, "the library's line that did it"))
    when = ""
    steps: _Object = {"firstStep": finding.first_step}
    if finding.last_well is not None:  # the check ran only on some steps, and last passed at this one
        when = wording.occurrence(finding)
        steps = {"noticedAtStep": finding.first_step, "lastWellStep": finding.last_well}
    asides = (("when", when), ("evidence", finding.evidence), ("help", finding.help))
    lines = [f"{label}: {text}" for label, text in asides if text]
    return {
        "ruleId": wording.printable(finding.rule),
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message(finding.message, *lines, links=[text for _, text in related]),
        "locations": [paths.headline(finding)],
        "relatedLocations": [
            {"id": number, **paths.location(location), "message": _message(text)}
            for number, (location, text) in enumerate(related, 1)
        ],
        "partialFingerprints": {"gradwatch/v1": fingerprint},
        "occurrenceCount": max(1, finding.count),
        "properties": {
            "tensors": [wording.printable(name) for name in finding.tensors],
            **steps,
            "ranks": finding.ranks,
            "provisional": finding.provisional,
        },
    }
