"""A network that a loop takes from a container goes by its name there."""

import pytest
from pages import TASKS

from gradwatch.model.labels import summarise
from gradwatch.run import baseline

FEW = TASKS.replace("range(27)", "range(3)").replace("range(30)", "range(4)")


@pytest.mark.parametrize(
    ("setup", "loop", "names"),
    [
        ("nets = [new(), new()]", "for net in nets", ["nets[0]", "nets[1]"]),
        ("nets = [(new(), 1), (new(), 2)]", "for pair in nets", ["nets[0][0]", "nets[1][0]"]),
        ("nets = [types.SimpleNamespace(m=new()) for _ in 'ab']", "for task in nets", ["nets[0].m", "nets[1].m"]),
        ("encoder, decoder = nets = new(), new()", "for net in nets", ["decoder", "encoder"]),
        ("model = new(); nets = [model]", "for net in nets", ["model"]),
    ],
)
def test_names(run, setup, loop, names):
    net = {"pair": "pair[0]", "task": "task.m", "net": "net"}[loop.split()[1]]
    head = "import torch, types\ndef new():\n  return torch.nn.Linear(2, 2, bias=False)"
    report = run(head, setup, f"{loop}:\n  {net}(torch.ones(2)).sum().backward()").report
    assert sorted(row.name for row in report.parameters) == [f"{name}.weight" for name in names]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", ["torch.jit.trace(new(), x)", "torch.jit.script(new())"])
def test_a_traced_or_scripted_model_has_the_names_of_its_state_dict(run, convert):
    head = "import torch\ndef new():\n  return torch.nn.Sequential(torch.nn.Linear(2, 2))"
    report = run(head, f"x = torch.ones(2)\nmodel = {convert}", "model(x).sum().backward()").report
    assert sorted(row.name for row in report.parameters) == ["model.0.bias", "model.0.weight"]


@pytest.mark.parametrize("glob", ["model.*", "tasks['task_0'].*"])
def test_an_ignore_may_hold_either_name(run, glob):
    report = run(FEW, ignore=[f"stale-grad:{glob}"]).report
    assert (report.findings, report.ignored, report.unmatched) == ([], 1, ())


def test_the_old_name_covers_only_the_network_that_had_it(run):
    finding = run(FEW.replace('!= "task_0"', '!= "task_1"'), ignore=["stale-grad:model.*"]).only("stale-grad")
    assert finding.tensors[0] == "tasks['task_1'].0.weight"


def test_a_baseline_with_the_old_names_still_matches(run, tmp_path, monkeypatch):
    names = [f"model.{layer}.{part}" for layer in (0, 2) for part in ("weight", "bias")]
    baseline.write(tmp_path / "old.json", [baseline.Accepted("stale-grad", "error", name) for name in names])
    (tmp_path / "pyproject.toml").write_text('[tool.gradwatch]\nbaseline = "old.json"\n')
    monkeypatch.chdir(tmp_path)
    report = run(FEW).report
    assert (report.findings, report.ignored, report.unmatched) == ([], 1, ())


def test_a_label_gives_no_glob_twice():
    names = [f"model.blocks.{n}.{layer}.weight" for layer in "abcde" for n in range(2)] + ["model.head.weight"]
    label = summarise(names, [*names, "model.embed.weight"])
    assert label == "`model.blocks.*`, `model.head.weight` (11 tensors)"
