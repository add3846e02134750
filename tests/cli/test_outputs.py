"""The files that are kept current while a run goes on, and the final ones that take their place."""

import os
import signal
import subprocess
import sys

import pytest
from samples import LOOP, environment, write

from gradwatch import load

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="passes descriptors and sends signals")]

PARENT = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "child.py", *sys.argv[1:]], stderr=subprocess.PIPE)
while child.stderr.readline() not in (b"held\\n", b""):
    pass
train(20, True)
"""
# The child is held just before it first makes or renames a file whose path has the given text, until its input ends.
CHILD = """
import os, sys
held_at = [tuple(sys.argv[1:])]
def hold(event, arguments):
    if held_at and event == held_at[0][0] and held_at[0][1] in str(arguments[:2]):
        held_at.clear()
        print(os.getpid(), flush=True)
        os.write(2, b"held\\n")
        sys.stdin.read()
sys.addaudithook(hold)
train(4, False)
"""


def outlive(folder, command, *held_at):
    """Run to the end a program whose child is held. Return the process, whose pipes the child shares, and its id."""
    write(folder, LOOP + PARENT)
    write(folder, LOOP + CHILD, "child.py")
    (folder / "out").mkdir()
    words = [command, "--steps", "50", "--json", "out/run.json", "--html", "out/run.html", "train.py", *held_at]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-m", "gradwatch", *words], cwd=folder, env=environment(), **pipes)
    child = int(process.stdout.readline())
    process.wait(timeout=120)
    return process, child


def files(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


@pytest.mark.parametrize(
    ("command", "event", "path"),
    [
        ("run", "os.rename", "run.json"),
        ("run", "os.rename", "run.html"),
        ("run", "open", "out/.gradwatch-"),
        ("check", "os.rename", "run.json"),
    ],
)
def test_a_child_that_outlives_the_run_leaves_the_final_files_alone(tmp_path, command, event, path):
    process, _ = outlive(tmp_path, command, event, path)
    final = files(tmp_path)
    process.communicate(timeout=120)  # this lets the child go on, and waits until it has closed its output
    assert load(tmp_path / "out/run.json").updates >= 20
    assert files(tmp_path) == final


def test_a_child_that_is_killed_while_it_saves_leaves_no_file_behind(tmp_path):
    process, child = outlive(tmp_path, "run", "os.rename", "run.json")
    os.kill(child, signal.SIGKILL)
    process.communicate(timeout=120)
    assert sorted(files(tmp_path)) == ["run.html", "run.json"]
