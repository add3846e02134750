"""`--record`, `--seed` and `gradwatch compare`."""

import json
import subprocess
from pathlib import Path, PureWindowsPath

import pytest
import recorded as r
from recorded import MLP, edited
from samples import command, python, write

import gradwatch
from gradwatch.cli import main, revision
from gradwatch.cli.dry_run import DryRun

pytestmark = pytest.mark.slow

SAMPLE = str(Path(__file__).parents[1] / "record-v1")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_status_text_and_json(run, capsys):
    run(edited(MLP), record="good")
    run(edited(MLP, r.ACCUMULATED, {"b) / 4)": "b))"}), record="bad")
    assert main(["compare", "--json", "same.json", "good", "good"]) == 0
    assert capsys.readouterr().out.startswith("the runs are the same in steps 1 to 12\n")
    assert json.loads(Path("same.json").read_text())["first"] is None
    assert main(["compare", "good", "bad", "--json", "out.json"]) == 3
    assert capsys.readouterr().out.startswith("the runs part at step 1, in the loss\n")
    saved = json.loads(Path("out.json").read_text())
    assert (saved["version"], saved["same"], saved["first"]["step"], saved["first"]["stage"]) == (1, False, 1, "loss")
    assert saved["first"]["factor"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("compare a", "name two records"),
        ("compare a b c", "name two records"),
        ("compare a b", "cannot read the record a"),
        ("compare . .", "holds no record"),
        ("compare --steps 3 a b", "go with --rev"),
        ("compare train.py --rev HEAD", "--rev goes before the script"),
        ("compare a b --json a/rank0.gwrec", "would overwrite"),
        ("compare a b --json missing/out.json", "cannot write"),
        ("compare --rev HEAD", "nothing to run"),
        ("compare --rev HEAD other.py", "no such file"),
        ("run --seed -1 train.py", "whole number from 0"),
        ("check --record train.py train.py", "not a folder"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, capfd, words, complaint):
    write(tmp_path, "print('started')")
    assert main(words.split()) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err


def test_comparing_does_not_import_torch(tmp_path):
    code = f"import gradwatch, sys; assert gradwatch.compare({SAMPLE!r}, {SAMPLE!r}); print('torch' in sys.modules)"
    assert python(tmp_path, "-c", code).stdout == "False\n"


def test_the_seed_comes_first_and_reaches_spawned_children(tmp_path):
    text = """
        import sys
        early = {"numpy", "torch"} & set(sys.modules)
        import multiprocessing, random, numpy
        draws = random.random(), numpy.random.rand()
        if __name__ == "__main__":
            import torch
            print(early, torch.initial_seed(), flush=True)
            multiprocessing.get_context("spawn").Process(target=int).start()
        print(draws == (random.Random(7).random(), numpy.random.RandomState(7).rand()))
    """
    write(tmp_path, text)
    assert command(tmp_path, "run", "--seed", "7", "train.py").stdout == "set() 7\nTrue\nTrue\n"


def test_a_run_that_steps_ended_or_that_was_killed_is_judged_as_far_as_it_went(tmp_path, run):
    run(edited(MLP), record="whole")
    write(tmp_path, edited(MLP, r.at(6, "import os; os.kill(os.getpid(), 9)")))
    assert command(tmp_path, "run", "--record", "stopped", "--steps", "3", "train.py").returncode == 0
    assert command(tmp_path, "run", "--record", "killed", "train.py").returncode == -9
    results = [gradwatch.compare("whole", name) for name in ("stopped", "killed")]
    assert [(result.same, result.common, result.runs[1].ending) for result in results] == [
        (True, 3, "stopped"),
        (False, 4, "killed"),
    ]


def git(*words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    git("init", "-q")
    for name, text in files.items():
        write(folder, text, name)
    git("add", "-A")
    git("commit", "-qm", "change")


def test_rev_runs_a_commit_and_leaves_the_checkout_alone(tmp_path):
    layers = """\
        from torch import nn
        class Net(nn.Sequential):
            def forward(self, x):
                return self[1](self[0](x))
    """
    script = """
        import sys, torch
        from old.layers import Net
        model = Net(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4, eps=float(sys.argv[2])))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            print("training")
            optimizer.zero_grad()
            model(torch.randn(8, 4))[:, 0].mean().backward()
            optimizer.step()
    """
    commit(tmp_path, {"train.py": script, "old/__init__.py": "", "old/layers.py": layers, "a.yaml": "1", "b.txt": "1"})
    git("mv", "old", "new")
    write(tmp_path, script.replace("old.", "new.").replace("eps=", "eps=1000 * "))
    write(tmp_path, "2", "a.yaml"), write(tmp_path, "1", "b.txt")
    before = git("status", "--porcelain", "--ignored"), Path(".git/index").read_bytes()
    result = command(tmp_path, "compare", "--rev", "HEAD", "--steps", "3", "--seed", "1", "train.py", "--eps", "1e-5")
    assert result.returncode == 3, result.stderr
    assert result.stdout.startswith("the runs part at step 1, in the forward pass of `model.1`\n")
    assert "old/layers.py:4  return self[1](self[0](x))" in result.stdout
    assert "help: add `--bisect`" in result.stdout
    assert "1e-05 in `HEAD`, 0.01 in `working tree`" in result.stdout
    assert Path(".git/index").read_bytes() == before[1]
    assert git("status", "--porcelain", "--ignored") == before[0]
    assert main(["compare", "--rev=--nonsense", "train.py"]) == 2


def test_imports_find_what_the_commit_had(tmp_path, capfd):
    files = {"split.py": "x = 'module'", "space/deep/part.py": "x = 'namespace'", "plain/kept.py": "x = 'old'"}
    script = "import split, space.deep.part as part, plain.kept, importlib.util as u\n"
    commit(tmp_path, {**files, "train.py": script + "print(split.x, part.x, plain.kept.x, u.find_spec('added'))"})
    git("rm", "-rq", "split.py", "space")
    commit(tmp_path, {"split/__init__.py": "1 / 0", "plain/__init__.py": "1 / 0", "plain/kept.py": "", "added.py": ""})
    with DryRun(revision.read("HEAD~1", ".").files) as dry_run:
        assert dry_run.run(["run", "--quiet", "train.py"]) == 0
    assert capfd.readouterr().out == "module namespace old None\n"


def test_the_old_run_gets_every_kind_of_tracked_file(tmp_path, capfd):
    script = """
        import glob, os, subprocess, sys
        print(sorted(glob.glob("**", recursive=True)), os.readlink("current"), flush=True)
        print(*(open(name).read() for name in ("current", "conf/deep/a.yaml", "was_file", "was_folder/a", "local")))
        sys.stdout.flush()
        subprocess.run([sys.executable, "tools/prepare.py", "now"], env={})
    """
    Path("current").symlink_to("one")
    files = {"one": "1", "two": "2", "conf/deep/a.yaml": "lr", "was_file": "f", "was_folder/a": "a", "local": "old"}
    commit(tmp_path, {**files, "train.py": script, "tools/prepare.py": "import sys; print(sys.argv, __file__)"})
    expected = python(tmp_path, "train.py").stdout
    git("rm", "-rq", "current", "was_file", "was_folder")
    Path("current").symlink_to("two")
    added = {"was_file/a": "", "was_folder": "", "added/deep/b.yaml": ""}
    commit(tmp_path, {**added, "conf/deep/a.yaml": "LR", "tools/prepare.py": "1 / 0"})
    git("update-index", "--assume-unchanged", "local")
    Path("local").write_text("new")
    with DryRun(revision.read("HEAD~1", ".").files) as dry_run:
        dry_run.run(["run", "--quiet", "train.py"])
    assert tuple(capfd.readouterr()) == (expected, "") and dry_run.held_back() == ""


def test_a_path_from_git_gets_the_separators_of_windows():
    assert revision.path_in(PureWindowsPath("C:/repo"), "src/model.py") == r"C:\repo\src\model.py"


BY_HAND = """\
import os, torch
w = torch.load("model.pt") if os.path.exists("model.pt") else torch.ones(3, requires_grad=True)
for _ in range(3):
    w.grad = None
    w.square().sum().backward()
    with torch.no_grad():
        w -= lr * w.grad
torch.save(w, "model.pt")
"""


def test_rev_sees_a_changed_configuration(tmp_path):
    commit(tmp_path, {"train.py": "exec(open('conf/run.cfg').read())\n" + BY_HAND, "conf/run.cfg": "lr = 0.1"})
    write(tmp_path, "lr = 0.2", "conf/run.cfg")
    assert command(tmp_path, "compare", "--rev", "HEAD", "train.py").returncode == 3


def test_the_second_run_does_not_resume_from_the_first(tmp_path):
    commit(tmp_path, {"train.py": "lr = 0.1\n" + BY_HAND})
    result = command(tmp_path, "compare", "--rev", "HEAD", "train.py")
    assert result.returncode == 0 and result.stderr.count("held back the new model.pt") == 1
    assert git("status", "--porcelain", "--ignored") == ""


def test_a_change_that_cannot_be_served_is_not_the_same(tmp_path, tmp_path_factory, monkeypatch):
    installed = tmp_path_factory.mktemp("installed")
    write(installed, "lr = 0.1", "ours/__init__.py")
    (tmp_path / "vendor").mkdir()
    monkeypatch.chdir("vendor")
    commit(Path(), {"a.py": "1"})
    monkeypatch.chdir(tmp_path)
    script = "import os; os.system('cat a.txt')\nfrom ours import lr\n" + BY_HAND
    files = {"src/ours/__init__.py": "lr = 0.2", "a.txt": "1", "docs/torch/notes.md": "1", "lib/torch/ops.py": "1"}
    commit(tmp_path, {"train.py": script, "lib/__init__.py": "", **files})
    for name in (*files, "vendor/a.py"):
        write(tmp_path, "lr = 0.1", name)
    result = command(tmp_path, "compare", "--rev", "HEAD", "train.py", env={"PYTHONPATH": str(installed)})
    assert result.returncode == 4 and "the same" not in result.stdout.splitlines()[0]
    assert "own vendor: a submodule" in result.stdout and "own a.txt: native code" in result.stdout
    assert f"own src/ours/__init__.py: `ours` is imported from a copy in {installed}" in result.stdout
    assert "torch" not in result.stdout


def test_a_run_that_is_terminated_is_not_the_same(tmp_path):
    commit(tmp_path, {"train.py": "lr = 0.1\n" + BY_HAND + "os.kill(os.getpid(), 15)"})
    result = command(tmp_path, "compare", "--rev", "HEAD", "train.py")
    assert result.returncode == 4 and "killed" in result.stdout


def test_the_seed_fixes_the_hashes_of_strings(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    write(tmp_path, "print(hash('oak'))")
    expected = python(tmp_path, "train.py", env={"PYTHONHASHSEED": "7"}).stdout
    assert command(tmp_path, "run", "--seed", "7", "train.py").stdout == expected
