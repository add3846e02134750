"""Rewrites each console sample of the manual with what its command prints.

A sample is a `text` block below a comment that holds its command. Its first and last lines say which part to keep.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"<!-- ((?:gradwatch|python) [^\n]*) -->\n```text\n(.*?)```", re.DOTALL)


def printed(command: str) -> list[str]:
    """Give the lines that the command writes to stderr."""
    program, *words = command.split()
    words = ["-m", "gradwatch", *words] if program == "gradwatch" else words
    return subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, encoding="utf-8").stderr.splitlines()


def current(command: str, sample: str) -> str:
    """Give the printed lines from the one that begins like the sample's first to the one that begins like its last."""
    lines, old = printed(command), sample.splitlines()
    first = next(at for at, line in enumerate(lines) if line[:12] == old[0][:12])
    last = next(at for at, line in enumerate(lines) if at >= first and line[:12] == old[-1][:12])
    return "\n".join(lines[first : last + 1]) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        text = page.read_text("utf-8")
        for command, sample in SAMPLE.findall(text):
            text = text.replace(sample, current(command, sample))
        page.write_text(text, "utf-8")
