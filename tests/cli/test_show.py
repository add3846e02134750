"""`gradwatch show`, `gradwatch explain`, and bad input to any command."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import samples
from samples import command

from gradwatch import load
from gradwatch.cli import main
from gradwatch.run.catalog import RULES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.report().save("out.json")
    samples.write(tmp_path, "print('started')")


@pytest.mark.parametrize(
    "words",
    ["--help", "explain stale-grad", "show out.json --tensors --html a.html --sarif a.sarif"],
)
def test_torch_is_not_imported(tmp_path, words):
    result = samples.python(tmp_path, "-X", "importtime", "-m", "gradwatch", *words.split())
    assert result.returncode == 0
    assert result.stdout
    assert "torch" not in [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]


def test_show_merges_ranks(capsys):
    for rank in (0, 1):
        samples.report(ranks=(rank,), world_size=3).save(f"out.rank{rank}.json")
    Path("out.rank2.json").write_text('{"version": 1, "find')
    assert main(["show", "out.rank0.json", "out.rank1.json", "out.rank2.json", "--json", "all.json"]) == 0
    text = capsys.readouterr().out
    assert text.count("error[stale-grad]") == 1
    assert "no report from rank 2" in text
    assert load("all.json").findings[0].ranks == (0, 1)


@pytest.mark.parametrize(
    ("severity", "level", "status"),
    [
        ("error", "error", 3),
        ("error", "warning", 3),
        ("warning", "warning", 3),
        ("warning", "error", 0),
        ("note", "warning", 0),
        ("note", "note", 3),
        ("warning", "note", 3),
    ],
)
def test_fail_on(severity, level, status):
    samples.report(findings=[samples.finding(severity=severity)]).save("out.json")
    assert main(["show", "out.json", "--fail-on", level]) == status


def test_show_into_a_closed_pipe_is_silent(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert command(tmp_path, "show", "out.json", stdout=writer).stderr == ""
    os.close(writer)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "required: COMMAND"),
        ("run", "nothing to run"),
        ("run absent.py", "cannot run absent.py: there is no such file"),
        ("run .", "no __main__.py"),
        ("run -m absent", "no module named 'absent'"),
        ("run -m json.absent", "No module named json.absent"),
        ("run --steps 0 train.py", "'0' is not a whole number"),
        ("run --ignore stale-grads train.py", "did you mean 'stale-grad'?"),
        ("run --json absent/out.json train.py", "cannot write absent/out.json"),
        ("run --html . train.py", "it is a folder"),
        ("run --json train.py train.py", "would overwrite train.py"),
        ("run --json a --sarif a train.py", "would overwrite a"),
        ("show absent.json", "cannot read absent.json"),
        ("show train.py", "not JSON"),
        ("show out.json --html out.json", "would overwrite out.json"),
        ("explain stalegrad", "did you mean 'stale-grad'?"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, words, complaint):
    result = command(tmp_path, *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert complaint in line


@pytest.mark.parametrize("name", RULES)
def test_explain_gives_both_examples(capsys, name):
    assert main(["explain", name]) == 0
    text = "".join(capsys.readouterr().out.split())
    assert all("".join(getattr(RULES[name], part).split()) in text for part in ("why", "wrong", "right", "limits"))


def test_explain_alone_lists_the_rules(capsys):
    assert main(["explain"]) == 0
    assert set(RULES) <= set(capsys.readouterr().out.split())


def test_the_page_of_rules_is_current():
    docs = Path(__file__).parents[2] / "docs"
    current = runpy.run_path(str(docs / "make_rules.py"))["markdown"]()
    assert (docs / "rules.md").read_text(encoding="utf-8") == current, "run `python docs/make_rules.py`"


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--fail-on", "error"], 4)])
def test_a_failed_watch_does_not_pass(tmp_path, flags, status):
    samples.write(tmp_path, samples.BREAK_THE_WATCH + samples.LOOP + "train(3, True)\nprint('done')")
    result = command(tmp_path, "run", *flags, "--json", "out.json", "--sarif", "out.sarif", "train.py")
    assert (result.returncode, result.stdout) == (status, "done\n")
    assert '"executionSuccessful": false' in Path("out.sarif").read_text()
    assert main(["show", "out.json", *flags]) == status


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("words", ["show out.json", "explain"])
def test_output_that_runs_out_gets_one_line_and_status_2(tmp_path, words, unbuffered):
    code = f"""
import resource, sys, gradwatch.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
sys.exit(gradwatch.cli.main({words.split()}))
"""
    with open("out.txt", "w") as file:
        result = samples.python(tmp_path, "-B", "-c", code, stdout=file, env={"PYTHONUNBUFFERED": unbuffered})
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "File too large" in line


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_runs_out_gets_one_line_and_status_2(tmp_path):
    samples.report(unchecked=("a" * 60_000_000,)).save("large.json")
    code = """
import resource, sys, gradwatch.cli
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (size, size))
print(gradwatch.cli.main(["show", "out.json"]), gradwatch.cli.main(["show", "out.json", "large.json"]))
"""
    result = samples.python(tmp_path, "-c", code)
    assert result.stdout.endswith("0 2\n") and result.stderr == "gradwatch: cannot read large.json: out of memory\n"


def test_show_says_when_it_merges_different_scripts(capfd):
    for name, root, script in (("a", "/one", "train.py"), ("b", "/two", "train.py"), ("c", "/one", "tune.py")):
        samples.report(root=root, script=f"{root}/{script}").save(f"{name}.json")
    assert main(["show", "a.json", "b.json"]) == 0
    assert capfd.readouterr().err == ""
    assert main(["show", "a.json", "c.json"]) == 0
    out, err = capfd.readouterr()
    assert "error[stale-grad]" in out
    assert err == "gradwatch: these reports are of different scripts, and are merged as one run: train.py, tune.py\n"


@pytest.mark.parametrize(("other", "status"), [("whole.json", 0), ("incomplete.json", 4), ("damaged.json", 4)])
def test_fail_on_does_not_pass_what_was_not_read_in_full(other, status):
    for name, rank, complete in (("out", 0, True), ("whole", 1, True), ("incomplete", 1, False)):
        samples.report(findings=[], ranks=(rank,), world_size=2, complete=complete).save(f"{name}.json")
    Path("damaged.json").write_text('{"version": 1, "find')
    assert main(["show", "out.json", other, "--fail-on", "error"]) == status
    assert main(["show", "out.json", other]) == 0
