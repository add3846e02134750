"""This module has the pieces of HTML that the pages of a report and of a comparison share.

Text from the user's program enters the HTML only through these functions, which escape it.
"""

from __future__ import annotations

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template

import msgspec

from gradwatch.model.report import Location
from gradwatch.report import wording

_SHARED_ASSETS = ("findings.css", "page.css", "axis.css", "basics.js", "query.js", "axis.js", "chart.js", "heat_map.js")


def asset(name: str) -> str:
    """Return the text of a file in `web/`."""
    return (files("gradwatch.report") / "web" / name).read_text(encoding="utf-8")


def document(title: str, body: str, data: object, assets: Sequence[str]) -> str:
    """Return a whole page that loads nothing from anywhere.

    `body` is finished HTML. `assets` names style sheets and scripts in `web/`. The scripts are joined in order into
    one, which can read `data`. Text in `data` must have gone through `wording.printable`, since a lone surrogate cannot
    be encoded.
    """
    names = (*_SHARED_ASSETS, *assets)
    style = "".join(asset(name) for name in names if name.endswith(".css"))
    script = "".join(asset(name) for name in names if name.endswith(".js"))
    data_json = msgspec.json.encode(data, enc_hook=float).decode()  # NumPy's numbers all become floats
    return Template(asset("document.html")).substitute(
        title=text(title),
        body=body,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Inside a script element only `<` can end the data early.
        data=data_json.replace("<", "\\u003c"),
    )


def text(words: str) -> str:
    """Escape plain text."""
    return html.escape(wording.printable(words))


def prose(words: str) -> str:
    """Escape a sentence, and set what it has in backticks as code."""
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", "<br>".join(map(text, words.split("\n"))))


def labelled(label: str, words: str) -> str:
    """Return a paragraph of prose. The label is not escaped, so it must be one of our own words."""
    return f"<p><b>{label}:</b> {prose(words)}</p>"


def place(location: Location, root: str) -> str:
    return f'<span class="gw-place">{text(wording.place(location, root))}</span>'


def source(location: Location, root: str) -> str:
    """Quote the source line of a location, and the library's line behind it if there is one."""
    quoted = f"<pre>{text(location.source)}</pre>" if location.source else ""
    if library := location.library:
        quoted += f'<div class="gw-library">in {place(library, root)}{source(library, root)}</div>'
    return quoted
