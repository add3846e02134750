"""This module has the phrases that all views of a report share, so that the console, the page and SARIF agree.

It also escapes text for a terminal and shortens paths, which `compare` and the command line use too.

Some rules check only occasional steps. Their findings have a `last_well`, which is the last step at which the check
passed, or 0 if it never did. It is `None` for a rule that checks every step. An *incident* is a sudden spike or NaN.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TextIO

from gradwatch.model.labels import summarise
from gradwatch.model.report import Edit, Experiment, Finding, Location, Parameter, RelatedLine, ReportData
from gradwatch.model.values import Severity

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
PROVISIONAL = "provisional: withdrawn if the rest of the run proves it wrong"
_MOST_LISTED = 20
_WRONG_BACKWARD = "wrong-backward"

# Control characters could drive a terminal, direction overrides reorder a line, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]", re.DOTALL)


def printable(text: str) -> str:
    """Return `text` on one line, with whatever is not plain text spelt out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def encodable(text: str, stream: TextIO) -> str:
    """Return `text` with an escape for each character that `stream` cannot take."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def plural(count: int, noun: str, ending: str = "s") -> str:
    """Return a count with its noun, as in "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def relative(file: str, root: str) -> str:
    """Return the path from `root` if the file is under it, and otherwise as it stands."""
    if not root or not file:
        return file
    return os.path.normpath(file).removeprefix(root.rstrip(os.sep) + os.sep)


def place(location: Location, root: str, *, brief: bool = False) -> str:
    """Spell a location as `train.py:12`, or as `cell 3, line 2` in a notebook. `brief` leaves out the folders."""
    if not location.file:
        return "unknown line"
    if cell := _cell_number(location.file):
        return f"cell {cell}, line {location.line}"
    installed = _INSTALLED.match(location.file)
    file = location.file[installed.end() :] if installed else relative(location.file, root)
    if os.path.isabs(file) and root and os.path.splitdrive(file)[0] == os.path.splitdrive(root)[0]:
        file = min(file, os.path.relpath(file, root), key=len)
    return f"{os.path.basename(file) if brief else file}:{location.line}"


def _cell_number(file: str) -> str | None:
    """Return the number of the notebook cell that this file name stands for, if it is one of the running shell's."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    name_cell = getattr(getattr(get_shell and get_shell(), "compile", None), "format_code_name", None)
    label = name_cell and name_cell(file)  # ("Cell", "In[3]") for a cell of this shell
    return re.sub(r"\D", "", label[1]) if label else None


def tensor_label(finding: Finding) -> str:
    """Name a finding's tensors in brief, or return "-" if it has none."""
    return finding.label or summarise(finding.tensors).replace("`", "") or "-"


def spans(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive numbers."""
    return joined_spans((number, number) for number in numbers)


def joined_spans(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sort the ranges, each a first and a last number, and join those that touch or overlap."""
    runs: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if runs:
            previous_first, previous_last = runs[-1]
            if first <= previous_last + 1:
                runs[-1] = previous_first, max(last, previous_last)
                continue
        runs.append((first, last))
    return runs


def rank_phrase(runs: list[tuple[int, int]]) -> str:
    """Spell ranges of ranks as `rank 3`, `ranks 0, 1` or `ranks 0-7, 9`."""
    parts = []
    for first, last in runs:
        if first == last:
            parts.append(str(first))
        elif last == first + 1:
            parts.append(f"{first}, {last}")
        else:
            parts.append(f"{first}-{last}")
    is_single = len(runs) == 1 and all(first == last for first, last in runs)
    return f"{'rank' if is_single else 'ranks'} {', '.join(parts)}"


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings with the most severe first, and then by their first step."""
    return sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), finding.first_step))


def onset(finding: Finding) -> str:
    """Say when the finding began, as far as that is known."""
    step, last_ok = finding.first_step, finding.last_well
    if last_ok is None or last_ok + 1 == step:
        return f"first at step {step:,}"
    if last_ok:
        return f"began between steps {min(last_ok + 1, step):,} and {step:,}"
    return f"already there when first checked, at step {step:,}"


def occurrence(finding: Finding) -> str:
    """Say when, how often and on which ranks the finding happened."""
    times = "once" if finding.count == 1 else f"{finding.count:,} times"
    parts = [onset(finding), times if finding.last_well is None else f"seen {times} in spot checks"]
    return ", ".join([*parts, f"on {rank_phrase(spans(finding.ranks))}"] if finding.ranks else parts)


def caption(event: RelatedLine) -> str:
    """Return the event's text, with its step unless the text gives one."""
    if event.step is None or re.search(r"\bstep \d", event.text):
        return event.text
    return f"step {event.step:,}: {event.text}"


def diff(edit: Edit) -> list[str]:
    """Return the edit's lines, each behind `-` or `+`."""
    signed = (("-", edit.removed), ("+", edit.added))
    return [f"{sign} " + line.rstrip("\r\n") for sign, lines in signed for line in lines]


def diff_in_context(edit: Edit) -> list[str]:
    """Return the lines of `diff` between the unchanged lines above and below, each of which is behind a space."""
    return [*(f"  {line}" for line in edit.above), *diff(edit), *(f"  {line}" for line in edit.below)]


def matched_nothing(entries: Sequence[str]) -> str:
    """Name the ignore and baseline entries that dropped no finding."""
    more = f" and {len(entries) - _MOST_LISTED:,} more" if len(entries) > _MOST_LISTED else ""
    return f"nothing matched {', '.join(f'`{entry}`' for entry in entries[:_MOST_LISTED])}{more}"


def is_clean(report: ReportData) -> bool:
    """Was some training checked, with no finding, incident, crash or failure?"""
    return report.backwards > 0 and not (report.failed or report.crashed or report.findings or report.incidents)


def coverage(parameters: Sequence[Parameter]) -> list[str]:
    """Return phrases such as `16 of 16 optimized tensors changed` and `101 frozen`."""
    tally: Counter[str] = Counter()
    for row in parameters:
        if row.status == "trained" and row.change is None:
            tally["unmeasured"] += row.count
        elif row.status == "no-gradient" and not row.optimizer:  # in a loop by hand, nothing says that it is to train
            tally["unreached"] += row.count
        else:
            tally[row.status] += row.count
    optimized = tally.total() - tally["frozen"] - tally["not-optimized"] - tally["unreached"]
    changed = f"{tally['trained']:,} of {plural(optimized, 'optimized tensor')} changed"
    others = {
        "turned NaN or infinite": tally["nonfinite"],
        "updated but not measured": tally["unmeasured"],
        "got no gradient": tally["unreached"],
        "frozen": tally["frozen"],
        "not optimized": tally["not-optimized"],
    }
    return ([changed] if optimized else []) + [f"{count:,} {what}" for what, count in others.items() if count]


def verdict(report: ReportData) -> str:
    """Return one line: how the program ended if it crashed, what was found, in how much, and what trained."""
    tally: Counter[str] = Counter(finding.severity for finding in report.findings)
    found = ", ".join(plural(tally[severity], severity) for severity in SEVERITIES if tally[severity])
    parts = [printable(report.exception) or "the program raised an exception"] if report.crashed else []
    if report.failed:
        parts.append("the watch failed")
    if found or report.backwards or report.failed:
        amounts = [plural(report.tensor_count, "tensor")]
        if report.backwards != report.updates:
            amounts.append(plural(report.backwards, "backward pass", "es"))
        if not found:
            found = "no findings" if report.complete else "no findings so far"
        line = f"{found} in {', '.join(amounts)} and {plural(report.updates, 'update')}"
    else:
        line = "no backward pass was seen, so nothing was checked"
    if report.ranks:
        is_partial = (report.world_size or 0) > len(report.ranks)
        covered = f"{rank_phrase(spans(report.ranks))} of {report.world_size:,}" if is_partial else None
        line += f" on {covered or plural(len(report.ranks), 'rank')}"
    if report.too_short and not (tally["error"] or tally["warning"]):
        line += f", but the run was too short to judge {printable(' or '.join(report.too_short))}"
    if count := len(report.incidents) + report.incidents_omitted:
        line += f"; {plural(count, 'incident')}"
    parts.append(line)
    if report.backwards or report.updates:
        parts.append(", ".join(coverage(report.parameters)))
    if report.ignored:
        parts.append(f"{plural(report.ignored, 'finding')} ignored")
    return "; ".join(filter(None, parts))


def experiments(report: ReportData) -> list[tuple[str, str]]:
    """Say what came of the extra tests of `gradwatch check`, as labels ("passed", "failed", "skipped") and sentences.

    All that passed share one sentence. A source line is named where one experiment had several outcomes, except for
    `wrong-backward`, whose outcomes name their custom Function.
    """
    details: dict[str, dict[str, None]] = {}
    for experiment in report.experiments:
        details.setdefault(experiment.rule, {})[experiment.detail] = None

    def phrase(experiment: Experiment) -> str:
        has_several_outcomes = len(details[experiment.rule]) > 1
        if has_several_outcomes and experiment.rule != _WRONG_BACKWARD and experiment.location.file:
            return f"{experiment.detail} ({place(experiment.location, report.root, brief=True)})"
        return experiment.detail

    passed = [experiment for experiment in report.experiments if experiment.outcome == "passed"]
    backwards = [experiment for experiment in passed if experiment.rule == _WRONG_BACKWARD]
    if len(backwards) > 1:
        shown = list(dict.fromkeys(phrase(experiment) for experiment in passed if experiment not in backwards))
        shown.append(f"{len(backwards):,} custom backwards agree")
    else:
        shown = list(dict.fromkeys(map(phrase, passed)))
    others: dict[tuple[str, str], dict[str, None]] = {}
    for experiment in sorted(report.experiments, key=lambda experiment: experiment.outcome):
        if experiment.outcome != "passed":
            others.setdefault((experiment.outcome, phrase(experiment)), {})[experiment.rule] = None
    lines = [(outcome, f"{', '.join(rules)}: {detail}") for (outcome, detail), rules in others.items()]
    return ([("passed", "; ".join(shown))] if shown else []) + lines


def caveats(report: ReportData) -> list[tuple[str, str]]:
    """Return what limits the verdict, as labels and sentences."""
    lines = []
    if not report.complete:
        if when := report.written_at.replace("T", " "):
            lines.append(("incomplete", f"the job was still running when it last wrote this report, at {when}"))
        else:
            lines.append(("incomplete", "the run had not ended when this report was taken"))
    lines += [("unchecked", sentence) for sentence in report.unchecked]
    # A run that was not seen to its end says nothing about whether an ignore entry is still needed.
    is_whole = report.complete and report.backwards and not report.failed
    if report.unmatched and is_whole:
        lines.append(("ignores", matched_nothing(report.unmatched)))
    return lines
