"""The pages of real runs, in headless Chromium."""

from pathlib import Path

import programs
import pytest
import samples
from programs import SGD

from gradwatch.model.report import Parameter
from gradwatch.report.page import page

EXAMPLES = Path(__file__).parent.parent / "examples"
DEEP = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(12)))
model[3].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("rule", "layer"), [("missing-grad", "model.0"), ("orphaned-param", "model.2")])
def test_a_finding_leads_to_the_steps_that_skipped_its_tensors(visit, run, rule, layer):
    fault = {"missing-grad": "model[1].forward = torch.detach", "orphaned-param": "model[2] = nn.Linear(8, 1)"}[rule]
    loop = "for _ in range(5):\n  model.zero_grad()\n  loss().backward()\n  optimizer.step()"
    outcome = run(SGD, fault, loop)
    outcome.only(rule)
    tab = visit(page(outcome.report))
    tab.get_by_text("Show on the timeline").click()
    detail = tab.inner_text("#detail")
    assert detail.startswith(f"{layer}.weight and {layer}.bias: Step 1, skipped") and "optimizer.step()" in detail
    assert tab.locator(".lane").first.locator(".shape.skip").count() == 5


def test_a_rebound_leaf_leads_to_the_rebinding_and_the_crash(visit, tmp_path):
    samples.command(EXAMPLES.parent, "run", "--html", tmp_path / "out.html", "examples/rebound_leaf.py")
    [finding] = programs.run(EXAMPLES / "rebound_leaf.py", raises=AttributeError).report.findings
    tab = visit((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert tab.inner_text("h1") == "examples/rebound_leaf.py" and "crashed:" in tab.inner_text("main")
    tab.get_by_text("Show on the timeline").click()
    detail = tab.inner_text("#detail")
    assert "Step 1, rebinding" in detail and "The run crashed" in detail and finding.location.source in detail


def test_the_heat_map_shows_a_gradient_that_vanishes(visit, run):
    tab = visit(page(run(DEEP).report))
    assert tab.locator("#heat th code").all_inner_texts() == [f"model.{n}.0" for n in range(12) if n != 3]
    first_step = tab.locator("#heat td:nth-child(2)")
    reds = first_step.evaluate_all(
        "cells => cells.map(cell => parseFloat(getComputedStyle(cell).backgroundColor.slice(6)))"
    )
    assert reds == sorted(set(reds), reverse=True) and tab.locator("#heat td").count() == 11 * 10
    first_step.last.hover()
    norm = tab.inner_text("#heat-detail")
    tab.get_by_label("update size").check()
    first_step.nth(-2).hover()
    first_step.last.hover()
    assert norm.startswith("model.11.0, step 1: ") and tab.inner_text("#heat-detail") not in ("", norm)


def test_the_tree_is_folded_and_a_search_finds_every_tensor(visit, run):
    tab = visit(page(run(DEEP).report))
    labels = tab.locator("#tree tbody th")
    folded = labels.all_inner_texts()
    assert len(folded) < 12 and any("(x" in label for label in folded)
    tab.fill("#search", "MODEL.7.")
    assert labels.all_inner_texts() == ["model.7.0.weight", "model.7.0.bias"]
    tab.fill("#search", "frozen")
    assert (labels.first.inner_text(), tab.inner_text("#matches")) == ("model.3.0.weight", "2 of 24 tensors match")
    tab.fill("#search", "")
    assert labels.all_inner_texts() == folded


def test_a_hostile_parameter_name_stays_text(visit):
    row = Parameter(samples.HOSTILE, (), "trained", history=((1, 1.0, 0.0),))
    tab = visit(page(samples.report(parameters=[row])))
    assert tab.inner_text("#tree tbody th") == samples.HOSTILE and "<script>" in tab.inner_text("#heat")


def test_a_report_without_parameters_has_no_such_section(visit):
    assert visit(page(samples.report())).locator("#trained").is_hidden()
