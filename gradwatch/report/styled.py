"""This module has the small pieces of rich text that the console's views are built from.

All text goes through `Text`, so that nothing from the user's program is read as markup.
"""

import re

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradwatch.report import wording

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
UNBREAKABLE_SPACE = "\N{BRAILLE PATTERN BLANK}"
"""This stands for a space inside backticks while rich wraps, so that code to be copied stays on one line.
`console.py` turns it back into a space afterwards."""
_LONGEST_UNBROKEN = 70
"""Longer code would not fit on an indented line of 80 columns, so it may wrap at its spaces."""
_CODE = r"`[^`]*`"


def plain(text: str, style: str = "") -> Text:
    """Return text in one style, with its unprintable characters escaped."""
    return Text(wording.printable(text).expandtabs(4), style, overflow="fold")


def prose(text: str, style: str = "") -> Text:
    """Return a sentence in which each piece of code is coloured, and kept on one line unless it is very long."""

    def unbroken(code: re.Match[str]) -> str:
        return code[0].replace(" ", UNBREAKABLE_SPACE) if len(code[0]) <= _LONGEST_UNBROKEN else code[0]

    styled = plain(re.sub(_CODE, unbroken, text), style)
    styled.highlight_regex(_CODE, "cyan")
    return styled


def hanging(head: Text, body: RenderableType, indent: int = 0) -> RenderableType:
    """Put `body` beside `head`, so that its further lines stay indented past the head."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(head, body)
    return Padding(grid, (0, 0, 0, indent))


def labelled(label: str, text: str, style: str) -> RenderableType:
    return hanging(Text(f"{label}:", style), prose(text))
