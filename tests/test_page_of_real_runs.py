"""The pages of real runs, in a headless browser."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pages
import programs
import pytest
import samples
from pages import figures, focused, is_in_sight, labels, line_of, middle, module, overflows, reading
from programs import SGD

import gradwatch
from gradwatch.model.report import History
from gradwatch.report.page import page

pytestmark = pytest.mark.slow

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
RANKS = """
import os, torch
from torch import distributed, nn
rank = int(os.environ["RANK"])
distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(1, 41):
    if rank == 0 or step < 20:
        optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    optimizer.step()
distributed.destroy_process_group()
"""


def real(text):
    """A fixture with the program's outcome, whose report has been saved and loaded."""

    @pytest.fixture(scope="module")
    def outcome(tmp_path_factory):
        path = samples.write(tmp_path_factory.mktemp("run"), text)
        result = programs.run(path)
        result.report.save(path.with_suffix(".json"))
        return programs.Outcome(
            gradwatch.load(path.with_suffix(".json")), {"norms": result.variables.get("norms")}, None
        )

    return outcome


blocks, tasks, nan, deep = map(real, (pages.BLOCKS, pages.TASKS, pages.NAN, DEEP))


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = samples.write(tmp_path_factory.mktemp("ranks"), RANKS).parent
    command = [sys.executable, "-m", "gradwatch", "run", "--quiet", "--json", "run.json", "train.py"]
    environments = [samples.environment(RANK=str(n), LOCAL_RANK=str(n), WORLD_SIZE="2") for n in range(2)]
    ranks = [subprocess.Popen(command, cwd=folder, env=env) for env in environments]
    assert [rank.wait(180) for rank in ranks] == [0, 0]
    samples.command(folder, "show", "--html", "out.html", "run.rank0.json", "run.rank1.json")
    return (folder / "out.html").read_text(encoding="utf-8")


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
    assert tab.inner_text("h1") == "examples/rebound_leaf.py" and "AttributeError" in tab.inner_text(".gw-verdict")
    tab.get_by_text("Show on the timeline").click()
    detail = tab.inner_text("#detail")
    assert "Step 1, rebinding" in detail and "The run crashed" in detail and finding.location.source in detail


def test_the_curves_show_a_swinging_rate_and_fifty_steps_of_large_loss(see, blocks):
    tab = see(page(blocks.report))
    rate, loss = ([y for _, y in line_of(tab, chart)] for chart in ("lr", "loss"))
    assert [step for step, y in enumerate(rate, 1) if y < 1] == list(range(1, 201, 8))
    assert sum(loss[100:150]) / 50 < sum(loss[50:100]) / 50 - 30
    assert tab.locator("#chart-norm .onset").count() == 2 and not overflows(tab)
    tab.locator("#chart-lr").press("Home")
    tab.keyboard.press("ArrowRight")
    tab.keyboard.press("ArrowRight")
    assert reading(tab, "lr").split()[:4] == ["at", "step", "3", "5.0e-4"]


def test_samples_curves_and_marks_share_one_axis(see, blocks):
    tab = see(page(blocks.report))
    steps, box = blocks.report.parameters[0].steps, tab.locator("#chart-loss").bounding_box()
    on_curve = [box["x"] + box["width"] * x / 100 for x, _ in line_of(tab, "loss")]
    bars = module(tab, "blocks").locator(".sample").all()
    assert 4 < len(steps) < 40 and "sampled step" in tab.inner_text("#trained")
    assert list(map(middle, bars)) == pytest.approx([on_curve[step - 1] for step in steps], abs=1)
    assert bars[-1].bounding_box()["width"] < 10
    for place in ("#onsets .pin.error", "#drawn .stale"):
        assert middle(tab.locator(place).first) == pytest.approx(on_curve[1], abs=1)
    tab.locator("#lane-0").press("End")
    assert reading(tab, "loss").startswith("at step 200")


def test_any_module_opens_and_has_its_true_norm_everywhere(see, blocks):
    tab = see(page(blocks.report))
    step = blocks.report.parameters[0].steps[-1]
    for label, name in [("5", "blocks.5"), ("self_attn", "blocks.5.self_attn")]:
        truth = sum(x.item() ** 2 for key, x in blocks.variables["norms"][step].items() if key.startswith(name)) ** 0.5
        row = module(tab, label)
        row.locator(".name").click()
        assert row.get_attribute("aria-expanded") == "true"
        assert float(norm := figures(row)[2]) == pytest.approx(truth, rel=0.005)
        assert tab.inner_text("#reading") == f"model.{name}, step {step}: gradient norm {norm}"
    assert "out_proj" in labels(tab)
    lines = tab.locator(".module .name").evaluate_all("all => all.map(node => node.offsetHeight)")
    assert max(lines) < 30 and not overflows(tab)


def test_the_keyboard_reads_the_heat_map_under_a_header_that_stays(see, tasks):
    tab = see(page(tasks.report))
    tab.set_viewport_size({"width": tab.viewport_size["width"], "height": 500})
    tab.locator("#module-0").focus()
    for key in [*["ArrowDown"] * 27, "Enter", "ArrowDown", "Home"]:
        tab.keyboard.press(key)
    assert re.fullmatch(r"tasks\['task_26'\].0, step 1: gradient norm [\d.]+", tab.inner_text("#reading"))
    for part in ("#heat-map .head .ticks", "#reading", ".module:focus .name", "#search"):
        assert is_in_sight(tab.locator(part)), part
    assert not is_in_sight(tab.locator("#module-0"))


def test_the_schedule_finding_leads_to_the_rate(see, blocks):
    tab = see(page(blocks.report))
    tab.get_by_text("Show on the curves").click()
    assert focused(tab) == "chart-lr" and is_in_sight(tab.locator("#chart-lr"))
    assert "schedule.step()" in tab.inner_text("#story") and is_in_sight(tab.locator("#story pre"))
    assert tab.locator("[aria-selected=true], .band").count() == 0
    tab.get_by_text("Show on the timeline").click()
    assert "Step 2" in tab.inner_text("#detail") and tab.locator("#story").count() == 0


def test_one_search_finds_a_block_in_the_tree_and_in_its_lane(see, blocks):
    tab = see(page(blocks.report))
    assert tab.locator("input[type=search]").count() == 1
    tab.fill("#search", "BLOCKS.5")
    assert (labels(tab)[0], tab.inner_text("#matches")) == ("model.blocks.5", "12 of 100 tensors, 1 lane")
    label = tab.inner_text(".label").splitlines()
    assert label[:2] == ["model.blocks.*, model.head.*", "98 tensors"] and "12 of them found" in label


def test_the_search_finds_each_of_27_networks_by_its_name_in_the_dict(see, tasks):
    tab = see(page(tasks.report))
    assert "tasks['task_0'].*" in tab.inner_text(".gw-finding h3")
    found = tab.evaluate("""() => Array.from({ length: 27 }, (_, n) => {
        const box = document.getElementById("search");
        box.value = `tasks['task_${n}'].2.bias`;
        box.dispatchEvent(new Event("input"));
        return document.getElementById("matches").textContent;
    })""")
    assert found == ["1 of 108 tensors, 1 lane"] * 27


def test_27_networks_have_one_axis_of_their_own_steps(see, tasks):
    tab = see(page(tasks.report))
    rows = tasks.report.parameters
    assert max(row.history[-1][0] for row in rows) > 30 >= max(row.steps[-1] for row in rows)
    assert all(step == (point[0] + 26) // 27 for row in rows for step, point in zip(row.steps, row.history))
    ticks = [plot.locator("span").all_inner_texts() for plot in tab.locator(".ticks").all()]
    assert ticks == [["1", "5", "10", "15", "20", "25", "30"]] * 3
    assert tab.locator(".module .sample[data-step='1']").count() == 28
    tab.select_option("#model", "optimizers['task_0']")
    assert tab.locator(".chart .plot .line").count() == 3 and not overflows(tab)


def test_nan_is_marked_wherever_it_is_shown(see, nan):
    tab = see(page(nan.report))
    for band in ("#chart-loss .nonfinite", "#chart-norm .nonfinite", "#module-0 .nonfinite"):
        assert tab.locator(band).first.get_attribute("data-step") == "251"
    row = module(tab, "weight")
    assert figures(row)[:4] == ["nonfinite", "1", "NaN", "NaN"]
    row.press("End")
    assert "gradient norm NaN or infinite" in tab.inner_text("#reading") and "251 to 300" in tab.inner_text("#reading")
    assert "NaN gradient, first at step 251" in tab.inner_text(".label")
    tab.get_by_text("Show on the timeline").click()
    detail = tab.inner_text("#detail")
    assert "Step 251, update" in detail and "NaN or infinite" in detail and "optimizer.step()" in detail
    assert tab.locator(".mark:has(.nan)").first.get_attribute("aria-selected") == "true"
    tab.fill("#search", "nonfinite")
    assert tab.inner_text("#matches") == "4 of 4 tensors, 1 lane"


def test_a_page_merged_from_two_ranks(see, merged):
    tab = see(merged)
    assert "on 2 ranks" in tab.inner_text(".gw-verdict") and "on rank 1" in tab.inner_text(".gw-finding")
    assert len(line_of(tab, "loss")) == 40 and figures(tab.locator("#module-0"))[:2] == ["trained", "4"]
    tab.get_by_text("Show on the timeline").click()
    assert "Step 20, " in tab.inner_text("#detail") and "not meant for this step" in tab.inner_text("#detail")
    assert re.search(r"at step 20\s+mean .*, from .* to ", reading(tab, "loss")) and not overflows(tab)


def test_the_results_of_checks_experiments(see, run):
    loop = "for _ in range(3):\n  optimizer.zero_grad()\n  model(x)[0].square().sum().backward()\n  optimizer.step()"
    report = run(SGD, loop, experiments=True).report
    tab = see(page(report))
    shown = [" ".join(text.split()) for text in tab.locator("#experiments li").all_inner_texts()]
    assert len({experiment.outcome for experiment in report.experiments}) > 1 and len(shown) == len(report.experiments)
    for experiment in report.experiments:
        assert any(
            text.startswith(f"{experiment.outcome} {experiment.rule}: {experiment.detail.replace('`', '')}")
            for text in shown
        )
        assert experiment.outcome in report._repr_html_()
    assert not overflows(tab)


def test_the_heat_map_shows_a_gradient_that_vanishes(visit, deep):
    tab = visit(page(deep.report))
    first_step = tab.locator(".module[aria-level='2'] .sample[data-step='1']")
    lightness = first_step.evaluate_all(
        "all => all.map(bar => parseFloat(getComputedStyle(bar).backgroundColor.slice(6)))"
    )
    assert len(lightness) == 11 and all(a > b for a, b in pairwise(lightness))
    first_step.last.hover()
    assert tab.inner_text("#reading").startswith("model.11.0, step 1: gradient norm ")
    tab.get_by_label("update size").check()
    first_step.last.hover()
    assert tab.inner_text("#reading").startswith("model.11.0, step 1: update size")
    tab.get_by_text("Show on the heat map").click()
    assert tab.inner_text("#reading").startswith(deep.report.findings[0].tensors[0])
    tab.fill("#search", "frozen")
    assert labels(tab) == ["model.3.0.weight", "model.3.0.bias"]


def as_released(report):
    """What the release before format 2 saved of the same run."""
    rows = [replace(row, steps=(), nonfinite_steps=(), status="trained") for row in report.parameters]
    lanes = [replace(cohort, more_names=()) for cohort in report.tensors]
    return replace(report, version=1, history=History(), parameters=rows, tensors=lanes)


def test_reports_of_the_earlier_releases_give_whole_pages(visit, blocks, tasks, nan):
    tab = visit(page(gradwatch.load(Path(__file__).with_name("report-v1.json"))))
    tab.get_by_text("Show on the timeline").click()
    assert "Step 2, update" in tab.inner_text("#detail") and "holds no curves" in tab.inner_text("#course")
    assert tab.locator("#trained").is_hidden() and tab.locator("#experiments").is_hidden()
    tab = visit(page(as_released(blocks.report)))
    tab.fill("#search", "blocks.5")
    assert tab.inner_text("#matches") == "12 of 100 tensors, 1 lane" and tab.locator("#estimated").is_hidden()
    tab = visit(page(as_released(tasks.report)))
    assert tab.input_value("#to") == "30" and tab.locator("#estimated").is_visible()
    assert tab.locator(".module .sample[data-step='1']").count() == 28
    tab = visit(page(as_released(nan.report)))
    tab.get_by_text("Show on the timeline").click()
    assert "NaN" in tab.inner_text("#detail") and figures(module(tab, "weight"))[:4:2] == ["nonfinite", "NaN"]
