"""The outcomes of experiments in the console, in saved reports and in merged ones."""

import io

import samples

import gradwatch
from gradwatch.model.report import Experiment, Location
from gradwatch.report.merge import merge

HERE, THERE = Location("/project/train.py", 12), Location("/project/train.py", 20)


def printed(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    report.print(file=(text := io.StringIO()))
    return text.getvalue().splitlines()


def test_each_experiment_is_listed(monkeypatch, tmp_path):
    experiments = [
        Experiment("leaked-label", "passed", "no position sees its future", HERE),
        Experiment("mixed-samples", "passed", "samples are independent", HERE),
        Experiment("mixed-samples", "skipped", "the graph is compiled", THERE),
        Experiment("unused-samples", "failed", "the same rows get no gradient", HERE),
        Experiment("wrong-backward", "passed", "the backward of `A` agrees", HERE),
        Experiment("wrong-backward", "passed", "the backward of `B` agrees", THERE),
    ]
    samples.report(findings=[], experiments=experiments).save(tmp_path / "report.json")
    assert printed(gradwatch.load(tmp_path / "report.json"), monkeypatch)[:-1] == [
        "passed: no position sees its future; samples are independent (train.py:12); 2 custom backwards agree",
        "failed: unused-samples: the same rows get no gradient",
        "skipped: mixed-samples: the graph is compiled (train.py:20)",
    ]


def test_a_failure_on_one_rank_stands():
    def rank(number, outcome, place=HERE):
        return samples.report(ranks=(number,), experiments=[Experiment("leaked-label", outcome, "…", place)])

    merged = merge([rank(0, "passed"), rank(1, "failed"), rank(2, "skipped"), rank(3, "skipped", Location())])
    assert [experiment.outcome for experiment in merged.experiments] == ["failed"]


def test_a_name_cannot_break_a_line_or_drive_the_terminal(monkeypatch):
    name = "a\nerror[forged]\x1b[2J\r"
    finding = samples.finding(tensors=(name,), message=f"`{name}` is stale", help=f"clear `{name}`")
    lines = printed(samples.report(findings=[finding]), monkeypatch)
    assert r"error[stale-grad]: `a\nerror[forged]\x1b[2J\r` is stale" in lines
    assert r"help: clear `a\nerror[forged]\x1b[2J\r`" in lines
    assert not any(line.lstrip().startswith("error[forged]") for line in lines)
