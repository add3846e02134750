"""`gradwatch compare --bisect`, on real repositories."""

import json
import math
import subprocess
from functools import cache
from pathlib import Path

import psutil
import pytest
from samples import command, write

from gradwatch.cli import main, revision
from gradwatch.cli.history import History, Patch
from gradwatch.cli.narrowing import Interval, smallest

pytestmark = pytest.mark.slow

SCRIPT = """\
import json, torch
from parts import target
torch.manual_seed(0)
lr = json.load(open("run.json"))["lr"]
w = torch.randn(3, requires_grad=True)
for step in range(1, 5):
    w.grad = None
    (w - target(step)).square().sum().backward()
    with torch.no_grad():
        w -= lr * w.grad
torch.save(w, "model.pt")
"""
PARTS = "base = 1\n# a\n# b\ndef target(step):\n    value = base\n    # c\n    return value\n# d\n"
LATE = "return value * (2 if step > 2 else 1)  # <b>"


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    commit("Begin", {"train.py": SCRIPT, "parts.py": PARTS, "run.json": '{"lr": 0.1}'})
    git("tag", "v1")


def git(*words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()


def commit(message, files):
    for name, text in files.items():
        write(Path(), text, name)
    git("add", "-A")
    git("commit", "-qm", message)
    return git("rev-parse", "HEAD")


def bisect(*options):
    result = command(Path.cwd(), "compare", "--rev", "v1", "--bisect", "--json", "out.json", *options, "train.py")
    return result, json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("culprit", [0, 17, 99])
def test_one_among_many_takes_about_log_n_trials(culprit):
    is_enough = cache(lambda chosen: culprit in chosen)
    assert smallest(range(100), is_enough) == [culprit]
    assert is_enough.cache_info().misses <= math.ceil(math.log2(100)) + 1


def test_two_neighbours_that_need_each_other_take_only_one_search():
    is_enough = cache(lambda chosen: {40, 41} <= chosen)
    assert smallest(range(100), is_enough) == [40, 41]
    assert is_enough.cache_info().misses <= math.ceil(math.log2(100)) + 3


def test_what_the_cause_needs_is_kept_and_what_only_needs_itself_is_not():
    assert smallest(range(20), lambda chosen: {4, 11} <= chosen and (1 in chosen) == (18 in chosen)) == [4, 11]


def test_versions_that_cannot_run_are_skipped():
    interval = Interval(10)
    interval.narrow(lambda index: None if index in (5, 6) else index > 5)
    assert (interval.good, interval.bad) == (4, 7)


def test_hunks_of_every_kind_of_file_apply_alone(tmp_path, tmp_path_factory):
    Path("parts.py").write_bytes(b"first\r\n" + PARTS.replace("# c\n", "").encode() + b"no end")
    Path("table.bin").write_bytes(b"\0\1")
    git("add", "table.bin"), git("rm", "-q", "run.json")
    old = revision.read("v1", ".")
    patch = Patch(History(old, None, str(tmp_path_factory.mktemp("work"))), old.commit, None)
    assert patch.applied([]) == old.changed and patch.applied(patch.hunks) == {}
    assert patch.applied(patch.hunks[:1])[patch.hunks[0].path] == b"first\r\n" + PARTS.encode()
    assert [patch.describe(hunk).diff for hunk in patch.hunks[-2:]] == ['-{"lr": 0.1}', "+(a binary file of 2 bytes)"]


def test_bisect_needs_a_commit(capsys):
    assert main(["compare", "--bisect", "a", "b"]) == 2
    assert "go with --rev" in capsys.readouterr().err


def test_the_commit_and_its_hunk_are_found_behind_a_merge():
    commit("Write notes", {"notes.md": "1"})
    git("checkout", "-qb", "side")
    tidied = PARTS.replace("base", "start").replace("return value", LATE)
    culprit = commit("Tidy the target", {"parts.py": tidied})
    git("checkout", "-q", "-"), git("merge", "-q", "--no-ff", "-m", "Merge", "side")
    write(Path(), "# top\n" + tidied, "parts.py")
    before = Path(".git/index").read_bytes(), git("--no-optional-locks", "diff-files"), git("stash", "list")
    result, saved = bisect("--html", "out.html")
    assert result.returncode == 3, result.stderr
    [change] = saved["changes"]
    assert (change["commit"], change["file"], change["line"]) == (culprit, "parts.py", 7)
    assert f"  {culprit[:7]} Tidy the target\n  parts.py:7\n  -    return value\n  +    {LATE}\n" in result.stdout
    assert "\nwithout it the runs are the same\n" in result.stdout
    assert "# &lt;b&gt;</ins>" in Path("out.html").read_text("utf-8")
    assert before == (Path(".git/index").read_bytes(), git("--no-optional-locks", "diff-files"), git("stash", "list"))
    assert not Path("model.pt").exists()


def test_an_edited_configuration_is_blamed_and_the_next_difference_is_told():
    write(Path(), '{"lr": 0.2}', "run.json"), write(Path(), PARTS.replace("return value", LATE), "parts.py")
    result, saved = bisect()
    assert [(change["commit"], change["file"]) for change in saved["changes"]] == [(None, "run.json")]
    assert saved["search"]["remains"] and "another difference remains: the runs part at step 3" in result.stdout


def test_half_of_a_harmless_edit_is_not_blamed():
    text = PARTS.replace("base = 1", "base = 2").replace("value = base", "value = base / 2")
    write(Path(), text.replace("return value", "return -value"), "parts.py")
    assert [change["line"] for change in bisect()[1]["changes"]] == [7]


def test_a_mixture_that_hangs_is_stopped_with_its_children_and_counts_as_one_that_cannot_run():
    sleeper = f"import time; time.sleep(600)  # {Path.cwd()}"
    hang = f"import subprocess, sys\nif (left, right) == (1, 0): subprocess.run([sys.executable, '-c', {sleeper!r}])\n"
    commit("Pair", {"parts.py": "left = 0\n# x\nright = 0\n" + hang + PARTS})
    git("tag", "-f", "v1")
    write(Path(), "left = 1\n# x\nright = 1\n" + hang + PARTS.replace("return value", "return -value"), "parts.py")
    result, saved = bisect()
    assert "and counts as one that cannot run" in result.stderr
    assert [change["diff"] for change in saved["changes"]] == ["-    return value\n+    return -value"]
    assert not any(sleeper in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def test_a_version_that_does_not_repeat_gets_no_blame():
    commit("Unseed", {"train.py": SCRIPT.replace("torch.manual_seed(0)", "torch.seed()")})
    git("tag", "-f", "v1"), write(Path(), PARTS + "# e\n", "parts.py")
    result, saved = bisect()
    assert (result.returncode, saved["changes"]) == (3, []) and "`v1` does not repeat itself" in result.stdout


def test_ctrl_c_prints_what_is_known():
    commit("Interrupt", {"parts.py": "import os, signal\nos.kill(os.getppid(), signal.SIGINT)\n" + PARTS})
    last = commit("Speed up", {"parts.py": PARTS, "run.json": '{"lr": 0.2}'})
    result, saved = bisect()
    assert (result.returncode, saved["changes"]) == (130, [])
    assert f"the runs are the same at {git('rev-parse', 'v1')[:7]}, and part at {last[:7]}" in result.stdout
