"""Baselines, and the command's flags for them."""

import shutil
from pathlib import Path

import programs
import pytest
import samples
from samples import command, write

from gradwatch import UsageError, load
from gradwatch.cli import main
from gradwatch.run import baseline
from gradwatch.run.baseline import Accepted
from gradwatch.run.settings import resolve


def program(*names):
    """Each of these tensors is updated without a clear."""
    lines = ["import torch", *(f"{name} = torch.ones(2, requires_grad=True)" for name in names), "for _ in range(4):"]
    lines += [f"    ({' + '.join(names)}).square().sum().backward()", "    with torch.no_grad():"]
    return "\n".join([*lines, *(f"        {name} -= 0.1 * {name}.grad" for name in names)])


def test_accepted_findings_outlast_edits_and_hide_nothing_new(tmp_path):
    write(tmp_path, '[tool.gradwatch]\nbaseline = "ok.json"\nfail-on = "error"\nstrict = true', "pyproject.toml")
    write(tmp_path, program("w", "gone"))
    assert command(tmp_path, "run", "--write-baseline", "ok.json", "train.py").returncode == 0

    write(tmp_path, "# moved down\n\n" + program("w"))
    write(tmp_path, program("w"), "src/other.py")
    assert command(tmp_path / "src", "run", "other.py").returncode != 0
    result = command(tmp_path / "src", "run", "../train.py")
    assert result.returncode == 0 and "1 finding ignored" in " ".join(result.stderr.split())
    assert "nothing matched `stale-grad:gone in train.py (baseline)`\n" in result.stderr

    (tmp_path / "pyproject.toml").unlink()
    write(tmp_path, program("w", "new"))
    result = command(tmp_path, "run", "--baseline", "ok.json", "--fail-on", "error", "--json", "out.json", "train.py")
    assert result.returncode == 3
    assert [finding.tensors for finding in load(tmp_path / "out.json").findings] == [("new",)]


@pytest.mark.parametrize(("text", "status"), [("pass", 2), (program("w") + "\nraise SystemExit(7)", 7)])
def test_a_run_that_proves_nothing_keeps_the_old_baseline(tmp_path, text, status):
    old = write(tmp_path, kept := '{"version": 1, "accepted": []}', "ok.json")
    write(tmp_path, text)
    result = command(tmp_path, "run", "--write-baseline", "ok.json", "train.py")
    assert (result.returncode, old.read_text()) == (status, kept) and "was not written" in result.stderr


@pytest.mark.parametrize(("version", "elsewhere"), [(1, []), (2, ["stale-grad"])])
def test_a_stored_baseline_holds_in_any_checkout(tmp_path, monkeypatch, version, elsewhere):
    """Format 1 names no file, and so holds for all."""
    shutil.copy(Path(__file__).parents[1] / f"baseline-v{version}.json", tmp_path / "ok.json")
    write(tmp_path, '[tool.gradwatch]\nbaseline = "ok.json"', "pyproject.toml")
    monkeypatch.chdir(tmp_path)
    found = [programs.run(write(tmp_path, program("w"), name)).rules for name in ("src/train.py", "other/train.py")]
    assert found == [[], elsewhere]


def test_no_output_overwrites_the_baseline(tmp_path):
    baseline.write(tmp_path / "ok.json", [])
    write(tmp_path, "pass")
    result = command(tmp_path, "run", "--baseline", "ok.json", "--json", "ok.json", "train.py")
    assert "would overwrite ok.json" in result.stderr and baseline.read(tmp_path / "ok.json") == frozenset()


def test_show_writes_a_line_for_each_rule_and_tensor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "")  # the report has it as /project/train.py
    found = [samples.finding(), samples.finding(severity="note"), samples.finding(rule="freed-graph", tensors=())]
    samples.report(findings=found).save("out.json")
    assert main(["show", "out.json", "--fail-on", "error", "--write-baseline", "ok.json"]) == 0
    assert (tmp_path / "ok.json").read_text().splitlines() == [
        '{"version": 2, "accepted": [',
        '  {"rule": "freed-graph", "severity": "error", "source": "loss.backward()", "file": "train.py"},',
        '  {"rule": "stale-grad", "severity": "error", "tensor": "model.bias", "file": "train.py"},',
        '  {"rule": "stale-grad", "severity": "error", "tensor": "model.weight", "file": "train.py"}',
        "]}",
    ]


def test_any_name_survives_a_round_trip(tmp_path):
    entry = Accepted("dead-grad", "note", 'é["*", \n\udc80]')
    baseline.write(tmp_path / "ok.json", [entry])
    assert resolve(baseline=str(tmp_path / "ok.json")).accepted == {entry}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "--write-baseline` makes one"),
        ("", "damaged"),
        ('{"version": 1, "findings": []}', "no baseline.*`accepted`"),
        ('{"version": 1, "accepted": [{"rule": "dead-grad", "severity": "bad"}]}', r"accepted\[0\].severity"),
        ('{"version": 3, "accepted": []}', "upgrade"),
    ],
)
def test_a_bad_baseline_is_refused(tmp_path, text, complaint):
    if text is not None:
        write(tmp_path, text, "ok.json")
    with pytest.raises(UsageError, match=f"ok.json: .*{complaint}"):
        resolve(baseline=str(tmp_path / "ok.json"))
