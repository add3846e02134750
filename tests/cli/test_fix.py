"""`gradwatch fix`, which runs real programs in processes of their own."""

import os
import re
import signal
import subprocess
import sys

import pytest
import samples

from gradwatch.cli import main

pytestmark = pytest.mark.slow

# Updates by hand spare each run the seconds that `torch.optim` takes to load.
TRAIN = """\
import torch
def train(steps=5):
    w = torch.zeros(1, requires_grad=True)
    for _ in range(steps):
        (w - 1).square().sum().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
    return w
"""
PATCHED = TRAIN.replace("        (w - 1)", "        w.grad = None\n        (w - 1)")


@pytest.fixture
def fix(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(*words):
        return main(["fix", *words]), *capfd.readouterr()

    return run


def test_patch_in_an_imported_module_is_tried_aside(fix, tmp_path):
    (tmp_path / "src").mkdir()
    module = tmp_path / "src" / "loop.py"
    module.write_text(TRAIN)
    (tmp_path / "src" / "main.py").write_text(
        "import os, sys, loop\nprint('SEEN', __file__, loop.__file__, sys.argv, sys.path, os.getcwd())\nloop.train()\n"
    )
    status, diff, said = fix("src/main.py", "--write", "a b")
    assert status == 0 and module.read_text() == TRAIN
    first, second = re.findall("SEEN.*", said)
    assert first == second and f"{module} ['src/main.py', '--write', 'a b']" in first
    assert "gone: stale-grad at src/loop.py:5" in said and "no new finding" in said
    assert f"loss after the patch:  1 at first, {0.8**8:.6g} after 5 backward passes" in said

    assert sorted(os.listdir(module.parent)) == ["loop.py", "main.py"]
    subprocess.run(["git", "apply"], input=diff, text=True, check=True)
    assert module.read_text() == PATCHED


def test_write_with_steps(fix, tmp_path):
    script = tmp_path / "endless.py"
    script.symlink_to("real.py")
    script.write_text(TRAIN + "train(10**9)\n")
    script.chmod(0o754)
    status, _, said = fix("--write", "--steps", "4", "-m", "endless")
    assert status == 0 and "written to real.py" in said and script.is_symlink()
    assert script.read_text() == PATCHED + "train(10**9)\n"
    assert script.stat().st_mode & 0o777 == 0o754


def test_spawned_child_runs_the_patch(fix, tmp_path):
    start = "child = multiprocessing.get_context('spawn').Process(target=train); child.start(); child.join()"
    (tmp_path / "train.py").write_text(f"{TRAIN}import multiprocessing\nif __name__ == '__main__':\n    {start}\n")
    status, _, said = fix("train.py")
    assert status == 0 and "gone: stale-grad" in said


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (TRAIN + "assert train().item() > 1\n", "did not run to its end (status 1)"),
        (
            TRAIN + "if (w := train()).item() < 1:\n    w -= 0.1 * w.grad\n",
            "new: modified-in-place at train.py:11",
        ),
    ],
)
def test_patch_that_fails_is_not_written(fix, tmp_path, text, complaint):
    script = tmp_path / "train.py"
    script.write_text(text)
    status, _, said = fix("--write", "train.py")
    assert status == 3 and complaint in said and "did not pass" in said
    assert script.read_text() == text


def test_file_edited_during_the_second_run_is_not_overwritten(fix, tmp_path):
    text = TRAIN + "import os\nif train().item() < 1:\n    os.system('printf \"# mine\" >> train.py')\n"
    (tmp_path / "train.py").write_text(text)
    status, _, said = fix("--write", "train.py")
    assert status == 2 and "has changed since the run" in said
    assert (tmp_path / "train.py").read_text() == text + "# mine"


@pytest.mark.parametrize(
    ("text", "status", "sentence"),
    [
        (PATCHED + "train()\n", 0, "nothing to fix"),
        ("raise KeyError\n", 1, "ended with status 1"),
        (
            TRAIN.replace("backward()", "backward(); pass").replace("():\n            w", "(): w") + "train()\n",
            3,
            "no safe",
        ),
    ],
)
def test_without_a_patch_the_script_runs_once(fix, tmp_path, text, status, sentence):
    (tmp_path / "train.py").write_text("print('STARTED')\n" + text)
    ended, diff, said = fix("--write", "train.py")
    assert (ended, diff, said.count("STARTED")) == (status, "", 1)
    assert sentence in said


@pytest.mark.parametrize("words", [(), ("absent.py",), ("-m", "absent"), ("--steps", "0", "train.py")])
def test_bad_input(fix, words):
    status, diff, said = fix(*words)
    assert (status, diff, len(said.splitlines())) == (2, "", 1)
    assert os.listdir() == []


def test_help_says_that_the_script_runs_twice(capsys):
    with pytest.raises(SystemExit):
        main(["fix", "--help"])
    assert "The script runs twice" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("when", "status"), [("True", 4), ("train().item() < 1", 3)])
def test_a_failed_watch_proves_nothing(fix, tmp_path, when, status):
    text = f"{TRAIN}if {when}:\n    exec({samples.BREAK_THE_WATCH!r})\n"
    (tmp_path / "train.py").write_text(text)
    ended, _, said = fix("--write", "train.py")
    assert ended == status and "the watch failed" in said
    assert (tmp_path / "train.py").read_text() == text


def test_both_runs_are_thorough(fix, tmp_path):
    tell = "from gradwatch.run import watcher\nprint('THOROUGH', watcher.running()[0].settings.thorough)\n"
    (tmp_path / "train.py").write_text(f"{tell}{TRAIN}train()\n")
    assert re.findall("THOROUGH (.*)", fix("--thorough", "train.py")[2]) == ["True", "True"]


def test_a_full_disk_leaves_the_script_whole(tmp_path):
    # The patched run takes away the room of `fix` itself, which is its parent.
    fill = "resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (50, 50))"
    text = f"{TRAIN}import os, resource\nif train().item() < 1:\n    {fill}\n"
    script = samples.write(tmp_path, text)
    result = samples.python(tmp_path, "-B", "-m", "gradwatch", "fix", "--write", "train.py")
    assert result.returncode == 2 and result.stderr.endswith(f"cannot write {script}: File too large\n")
    assert script.read_text() == text and os.listdir(tmp_path) == ["train.py"]


def test_neither_run_replaces_a_checkpoint(fix, tmp_path):
    (tmp_path / "model.pt").write_text("trained")
    saves = "assert open('model.pt').read() == 'trained'\ntorch.save(train(), 'model.pt')\nopen('train.log', 'x')\n"
    (tmp_path / "train.py").write_text(TRAIN + saves)
    status, _, said = fix("train.py")
    assert status == 0 and said.count("held back changes to model.pt, and the new train.log") == 1
    assert (tmp_path / "model.pt").read_text() == "trained" and sorted(os.listdir()) == ["model.pt", "train.py"]


def test_a_signal_ends_the_child(tmp_path):
    samples.write(tmp_path, "import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(100)")
    command = [sys.executable, "-m", "gradwatch", "fix", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        child = int(process.stderr.readline())
        process.terminate()
        assert process.communicate(timeout=30)[1].endswith("stopped by SIGTERM\n")
    assert process.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
