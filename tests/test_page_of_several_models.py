"""The page is true of each model and of each step, in a headless browser."""

from urllib.parse import urlsplit
from urllib.request import url2pathname

import pages
import pytest
from pages import figures, is_in_sight, module, reading
from programs import SGD

from gradwatch.report.page import page
from gradwatch.run.catalog import RULES

GAN = """
import torch
from torch import nn
from torch.nn.functional import softplus
torch.manual_seed(0)
generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
g_optimizer, c_optimizer = (torch.optim.Adam(net.parameters()) for net in (generator, critic))
for _ in range(20):
    fake = generator(torch.randn(8, 2))
    c_optimizer.zero_grad()
    (softplus(critic(fake.detach())).mean() + softplus(-critic(torch.randn(8, 4))).mean()).backward()
    c_optimizer.step()
    g_optimizer.zero_grad()
    softplus(-critic(fake)).mean().backward()
    g_optimizer.step()
"""


def loop(steps, *first):
    body = [*first, "optimizer.zero_grad()", "loss().backward()", "optimizer.step()"]
    return f"for step in range(1, {steps + 1}):\n" + "".join(f"    {line}\n" for line in body)


def test_a_late_cut_leads_to_its_own_step(visit, run):
    outcome = run(SGD, loop(200, "if step == 83: model[1].forward = torch.detach"))
    assert outcome.only("missing-grad").first_step == 83
    tab = visit(page(outcome.report))
    tab.get_by_text("Show on the timeline").click()
    assert "Step 83, skipped" in tab.inner_text("#detail") and reading(tab, "loss").startswith("at step 83")


def test_a_correct_gan_has_healthy_lanes(visit, run):
    report = run(GAN).report
    assert not [mark for cohort in report.tensors for mark in cohort.marks if mark.fault]
    tab = visit(page(report))
    assert tab.locator(".lane").count() == 2 and tab.locator(".lane .stale").count() == 0


@pytest.mark.parametrize("count", [27, 100])
def test_the_network_that_turns_nan_has_the_first_curve(visit, run, count):
    program = pages.TASKS.replace("27", str(count)).replace('name != "task_0"', "True")
    spoilt = f'(x * (float("nan") if name == "task_{count - 7}" and step > 19 else 1))'
    tab = visit(page(run(program.replace("model(x)", f"model({spoilt})")).report))
    first = tab.locator(".chart:has(#chart-loss) .key li").first.inner_text()
    assert "NaN or infinite 10 of" in first and tab.locator("#chart-loss .nonfinite").count() == 1


def test_the_last_norm_is_of_one_step(visit, run):
    measure = "norms[step - 1] = sum(p.grad.square().sum() for p in model[2].parameters()).sqrt() if step > 1 else 0"
    program = loop(60, measure, "if step == 8: model[0].requires_grad_(False)") + f"step += 1\n{measure}"
    outcome = run(SGD, "norms = {}", program)
    *_, norm, _, step = figures(module(visit(page(outcome.report)), "model"))
    assert int(step) > 8 and float(norm) == pytest.approx(float(outcome.variables["norms"][int(step)]), rel=0.01)


def test_a_choice_of_model_does_not_outlive_its_file(visit, run):
    tab = visit(page(run(GAN).report))
    tab.select_option("#model", "g_optimizer")
    with open(url2pathname(urlsplit(tab.url).path), "w", encoding="utf-8") as file:
        file.write(page(run(SGD, loop(10)).report))
    tab.reload()
    assert tab.locator("#chart-loss .line").count() == 1


def test_two_groups_show_both_learning_rates(visit, run):
    groups = '[{"params": model[0].parameters(), "lr": 0.001}, {"params": model[2].parameters(), "lr": 0.05}]'
    tab = visit(page(run(SGD, f"optimizer = torch.optim.SGD({groups})", loop(10)).report))
    assert reading(tab, "lr").splitlines()[1:] == ["optimizer, highest group 0.05", "optimizer, lowest group 0.001"]


def test_the_chosen_step_keeps_its_value_outside_the_zoom(visit, run):
    tab = visit(page(run(SGD, loop(200)).report))
    tab.locator("#chart-loss").press("End")
    before = reading(tab, "loss")
    tab.fill("#to", "50")
    tab.press("#to", "Enter")
    assert before.startswith("at step 200") and reading(tab, "loss") == before


@pytest.mark.parametrize(("program", "search"), [("NAN", "NaN"), ("TASKS", "stale-grad"), ("TASKS", None)])
def test_a_search_finds_the_lanes_of_a_finding(visit, run, program, search):
    report = run(getattr(pages, program)).report
    tab = visit(page(report))
    assert search or "*" in report.findings[0].label
    tab.fill("#search", search or report.findings[0].label)
    assert tab.locator(".lane").count() == 1 and report.findings[0].tensors[0][:5] in tab.inner_text(".lane")


def test_a_failed_experiment_leads_to_its_finding(visit, run):
    outcome = run(RULES["mixed-samples"].wrong, experiments=True)
    finding = outcome.only("mixed-samples")
    tab = visit(page(outcome.report))
    link = tab.locator("#experiments .failed a")
    assert link.inner_text().endswith(f":{finding.location.line}") and "rnn(x)" in finding.location.source
    link.click()
    assert is_in_sight(tab.locator("#about-0 h3"))
