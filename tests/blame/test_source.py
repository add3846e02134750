"""A file that is edited in mid-run is quoted as it was run, or not at all."""

import pytest
from samples import command, python, write

import gradwatch

BACKWARD = "w.square().sum().backward()"
LOOP = f"""\
import torch
def train():
    w = torch.ones(2, requires_grad=True)
    for _ in range(4):
        {BACKWARD}
        with torch.no_grad():
            w -= 0.1 * w.grad
"""
# File times come from a coarse clock, so the edit sets its own.
EDIT = """
import os, pathlib, time
def edit(name):
    path = pathlib.Path(name)
    path.write_text("edited = True\\n" + path.read_text())
    os.utime(path, (time.time(), time.time()))
"""


def quoted(folder):
    [finding] = gradwatch.load(folder / "out.json").findings
    assert finding.location.line == 5 and not finding.edits
    return finding.location.source


@pytest.mark.parametrize(
    ("script", "quote"),
    [
        (LOOP + EDIT + "edit('train.py')\ntrain()", BACKWARD),
        (EDIT + "from loop import train\nedit('loop.py')\ntrain()", ""),
        (EDIT + "from loop import train\ntrain()\nedit('loop.py')", BACKWARD),
        (EDIT + "os.utime('loop.py', (time.time(), time.time()))\nfrom loop import train\ntrain()", BACKWARD),
    ],
    ids=["the script", "a module, before its first pass", "a module, after it", "a module, before its import"],
)
def test_edit_during_the_watch(tmp_path, script, quote):
    write(tmp_path, LOOP, "loop.py")
    write(tmp_path, script)
    command(tmp_path, "run", "--json", "out.json", "train.py")
    assert quoted(tmp_path) == quote


def test_edit_before_the_watch_begins(tmp_path):
    watched = "with gradwatch.watch() as watch:\n    train()\nwatch.report.save('out.json')"
    write(tmp_path, f"{LOOP}{EDIT}import gradwatch\nedit('train.py')\n{watched}")
    python(tmp_path, "train.py")
    assert quoted(tmp_path) == ""
