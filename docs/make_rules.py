"""This script writes docs/rules.md from the text that lives beside each rule."""

import difflib
from itertools import groupby
from pathlib import Path

from gradwatch.cli.explain import grouped
from gradwatch.rules.engine.examples import SHARED_PROGRAM


def repair(wrong: str, right: str) -> str:
    """Give the lines that differ between the two examples."""
    lines = list(difflib.unified_diff(wrong.splitlines(), right.splitlines(), n=0, lineterm=""))[2:]
    return "\n".join("  …" if line.startswith("@@") else line for line in lines[1:])


def markdown() -> str:
    """Give the text of docs/rules.md."""
    parts = [
        "# Rules",
        "<!-- Made by `python docs/make_rules.py` from the text beside each rule. Edit it there. -->",
        "The [guide](guide.md#read-a-finding) explains the severities. Each rule is shown with the repair of a small\n"
        "variation on this program. `gradwatch explain RULE` prints it whole, and says what the finding measures.",
        f"```python\n{SHARED_PROGRAM}\n```",
    ]
    for group, rules in groupby(grouped(), lambda rule: rule.group):
        parts.append(f"## {group.capitalize()}")
        for rule in rules:
            parts += [f"### {rule.name}", f"**{rule.severity.capitalize()}:** {rule.summary} {rule.why}"]
            parts += [f"```diff\n{repair(rule.wrong, rule.right)}\n```", *filter(None, [rule.limits])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(markdown(), encoding="utf-8")
