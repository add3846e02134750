"""Writes docs/rules.md from the text that lives beside each rule."""

from itertools import groupby
from pathlib import Path

from gradwatch.cli.explain import closing_sections, grouped, one_line


def markdown() -> str:
    """The text of docs/rules.md."""
    parts = [
        "# Rules",
        "<!-- Made by `python docs/make_rules.py` from the text in gradwatch/rules/. Edit it there. -->",
        "An **error** is wrong whatever the author meant. A **warning** is a bug unless it was meant, and can be\n"
        "[silenced](guide.md#silence-it). A **note** is context. `gradwatch explain RULE` prints the same text.",
    ]
    rows = [f"| [`{r.name}`](#{r.name}) | {r.severity} | {one_line(r.summary)} |" for r in grouped()]
    parts.append("\n".join(["| rule | severity | what happened |", "|---|---|---|", *rows]))
    for group, rules in groupby(grouped(), lambda rule: rule.group):
        parts.append(f"## {group.capitalize()}")
        for rule in rules:
            parts += [f"### {rule.name}", f"{rule.severity.capitalize()}: {rule.summary}", rule.why]
            parts += ["Wrong:", f"```python\n{rule.wrong}\n```", "Right:", f"```python\n{rule.right}\n```"]
            parts += [f"**{title}:** {text}" for title, text in closing_sections(rule)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(markdown(), encoding="utf-8")
