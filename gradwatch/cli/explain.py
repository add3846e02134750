"""This module implements `gradwatch explain`, which lists the rules, or prints one rule's explanation and examples.

The text comes from the attributes of the rule classes. `cli/__init__.py` calls `main`, and `docs/make_rules.py` uses
`grouped`.
"""

import argparse
import shutil
import sys
import textwrap
from itertools import groupby

from gradwatch.report.wording import encodable
from gradwatch.rules.engine.rule import Rule
from gradwatch.run.catalog import RULES
from gradwatch.run.settings import check_rule


def main(arguments: argparse.Namespace) -> int:
    """Print the list of rules, or the explanation of `arguments.rule`, and return the exit status."""
    width = max(40, min(shutil.get_terminal_size().columns, 100))
    if arguments.rule is None:
        text = _index(width)
    else:
        check_rule(arguments.rule)
        text = _explanation(RULES[arguments.rule], width)
    print(encodable(text, sys.stdout))
    return 0


def grouped() -> list[type[Rule]]:
    """Return all the rules sorted by group, with the groups in the order in which they first appear."""
    groups = [rule.group for rule in RULES.values()]
    return sorted(RULES.values(), key=lambda rule: groups.index(rule.group))


def _closing_sections(rule: type[Rule]) -> list[tuple[str, str]]:
    return [(title, text) for title, text in (("Evidence", rule.evidence), ("Limits", rule.limits)) if text]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _wrap(text: str, width: int, first: str = "", rest: str = "") -> str:
    """Wrap each paragraph to the width. `first` goes before its first line, and `rest` before the others."""
    wrapper = textwrap.TextWrapper(width, first, rest, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join(wrapper.fill(_one_line(paragraph)) for paragraph in text.split("\n\n"))


def _index(width: int) -> str:
    """Return the name and the summary of each rule, under the heading of its group."""
    column = max(map(len, RULES)) + 2
    blocks = []
    for group, rules in groupby(grouped(), lambda rule: rule.group):
        lines = [_wrap(rule.summary, width, f"  {rule.name:{column}}", " " * (column + 2)) for rule in rules]
        blocks.append("\n".join([group.capitalize(), *lines]))
    return "\n\n".join(blocks)


def _explanation(rule: type[Rule], width: int) -> str:
    """Return the rule's summary, its reason, a wrong and a right example, its evidence and its limits."""
    parts = [_wrap(f"{rule.severity}[{rule.name}]: {rule.summary}", width), _wrap(rule.why, width)]
    parts += ["Wrong:", textwrap.indent(rule.wrong, "    "), "Right:", textwrap.indent(rule.right, "    ")]
    parts += [_wrap(f"{title}: {text}", width) for title, text in _closing_sections(rule)]
    return "\n\n".join(parts)
