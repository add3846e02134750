"""What ignores and baseline entries drop, and the advice on silencing a finding."""

import re

import pytest
from programs import MODEL

from gradwatch.run.baseline import Accepted
from gradwatch.run.ignoring import Filter, advice
from gradwatch.run.settings import Settings

LEFT_OUT = """
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model[{first}:].parameters(), lr=0.01)
for _ in range(6):
    model.zero_grad()
    loss().backward()
    optimizer.step()
"""
PARTS = [f"net.blocks.{n}.{layer}.{part}" for n in range(9) for layer in ("norm", "fc") for part in ("weight", "bias")]


def test_the_advice_silences_its_finding_and_no_later_one(run):
    finding = run(MODEL, LEFT_OUT.format(first=1)).only("unoptimized-param")
    [entry] = re.findall("if this is meant, add `(.*?)`", finding.help)
    report = run(MODEL, LEFT_OUT.format(first=1), ignore=[entry, "dead-grad"]).report
    assert (entry, report.findings, report.unmatched) == ("unoptimized-param:model.0.*", [], ("dead-grad",))
    later = run(MODEL, LEFT_OUT.format(first=2), ignore=[entry]).only("unoptimized-param")
    assert later.tensors == ("model.1.weight", "model.1.bias")


@pytest.mark.parametrize(
    ("tensors", "advised"),
    [
        (["net.pooler.dense.weight", "net.pooler.dense.bias"], "`r:net.pooler.dense.*`"),
        (["net.pooler.weight"], "`r:net.pooler.weight`"),
        ([name for name in PARTS if "norm" in name], "`r:net.blocks.*.norm.*`"),
        ([name for name in PARTS if "norm.weight" in name], "`r:net.blocks.*.norm.weight`"),
        ([*PARTS[:2], "scale"], "`r:net.blocks.0.norm.*, r:scale`"),
        (PARTS[:20:5], "--write-baseline"),
        (PARTS, "`# gradwatch: ignore[r]` to line 7"),
        ([], "`# gradwatch: ignore[r]` to line 7"),
    ],
)
def test_the_advice_covers_only_the_tensors_meant(tensors, advised):
    assert advised in advice("r", 7, tensors, PARTS)


def test_an_entry_accepts_nothing_more_severe_and_is_no_pattern():
    accepted = frozenset({Accepted("r", "warning", "w"), Accepted("r", "error", "*")})
    ignores = Filter(Settings(accepted=accepted))
    kept = [ignores.kept("r", severity, ["w", "b"], "", "a.py") for severity in ("note", "warning", "error")]
    assert kept == [["b"], ["b"], ["w", "b"]]
    assert ignores.unmatched() == ("r:* (baseline)",)


def test_a_finding_without_tensors_is_known_by_its_line():
    ignores = Filter(Settings(accepted=frozenset({Accepted("r", "error", source="a.backward()")})))
    assert [ignores.kept("r", "error", [], line, "a.py") for line in ("a.backward()", "b.backward()")] == [None, []]
