"""The Outcome rules, and layers that die: faults, and the correct programs that look like them."""

import pytest
from programs import need_saved_tensors

from gradwatch.report.wording import verdict
from gradwatch.run.catalog import RULES

SET_UP = """
import torch
from torch import nn
import torch.nn.functional as F
torch.manual_seed(0)
x = torch.randn(64, 4)
y, labels = x.sum(1, keepdim=True) + 0.1 * torch.randn(64, 1), x.argmax(1)
model = nn.Linear(4, 1)
def mse(step):
    return F.mse_loss(model(x), y)
def fit(model, steps, loss=mse, rate=lambda step: 0.05, kind=torch.optim.SGD, **options):
    optimizer = kind(model.parameters(), lr=rate(1), **options)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
"""


def found(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


def test_a_divergence_gives_its_step_and_what_changed_before(run):
    finding = run(SET_UP, "fit(model, 640, rate=lambda step: 1.5 if step > 600 else 0.001)").only("diverging-loss")
    values = {value.name: (value.before, value.value) for value in finding.values}
    assert (finding.first_step, finding.last_well, values["learning rate"]) == (602, None, ("0.001", "1.5"))
    assert finding.events[0].step == 601 and "gradient norm" in values and "raised" in finding.help


def test_an_update_by_hand_with_the_wrong_sign_diverges(run):
    program = """
        for step in range(120):
            model.zero_grad()
            mse(step).backward()
            for p in model.parameters(): p.data += 0.05 * p.grad
    """
    finding = run(SET_UP, program).only("diverging-loss")
    assert finding.first_step == 2 and "sign" in finding.help
    assert finding.values[-1].name == "first seen to grow" and finding.values[-1].value.startswith("model.")


def test_a_chain_that_is_heated_by_hand_is_a_note(run):
    program = """
        z = torch.full((8,), 1e-3, requires_grad=True)
        for temperature in torch.logspace(-5, 1.5, 120):
            (0.5 * z.square().sum()).backward()
            z.data += -0.1 * z.grad + (0.2 * temperature).sqrt() * torch.randn(8)
            z.grad = None
    """
    assert found(run(SET_UP, program)) == [("diverging-loss", "note")]


@pytest.mark.parametrize(
    ("program", "is_noted"),
    [
        ("fit(model, 100, maximize=True)", False),
        ("fit(model, 100, lambda step: -mse(step))", False),
        ("fit(model, 100, lambda step: mse(step) * (1e6 if 50 < step < 60 else 1), kind=torch.optim.Adam)", False),
        ("fit(model, 56, rate=lambda step: 1e-3 * 1.2**step)", True),
        ("fit(model, 56, rate=lambda step: 1e-3 * 1.2**step); model.reset_parameters(); fit(model, 20)", False),
        ("for lr in (0.01, 0.1, 1.5):\n  model = nn.Linear(4, 1); fit(model, 20, rate=lambda step: lr)", True),
        ("fit(model, 200, lambda step: F.mse_loss(model(x), y * step), kind=torch.optim.Adam)", True),
        ("fit(model, 200, lambda step: mse(step) * 1.07**step, kind=torch.optim.Adam)", True),
    ],
    ids=["ascent", "unbounded", "spike", "finder", "finder and training", "sweep", "growing returns", "ramp"],
)
def test_growth_that_may_be_meant_is_at_most_a_note(run, program, is_noted):
    assert found(run(SET_UP, program)) == [("diverging-loss", "note")] * is_noted


def test_a_cause_replaces_the_outcome(run):
    assert found(run(SET_UP, "fit(model, 200, rate=lambda step: 3.0)")) == [("nonfinite-grad", "error")]


def test_a_mask_over_the_diagonal_is_to_be_mended(run):
    need_saved_tensors()
    finding = run(RULES["nonfinite-loss"].wrong).only("nonfinite-loss")
    assert "mend the mask" in finding.help and "1e9" not in finding.help and "masked_fill" in finding.location.source
    assert (finding.first_step, finding.count) == (1, 5)


SCALED = """
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(x.device.type)
for step in range(60):
    optimizer.zero_grad()
    scaler.scale(mse(step) * (torch.nan if {is_bad} else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("is_bad", "count"), [("step % 3", 40), ("step >= 45", 15), ("True", 60), ("step % 9 == 8", 0)]
)
def test_skipped_losses_count_once_they_are_more_than_occasional(run, is_bad, count):
    findings = run(SET_UP, SCALED.format(is_bad=is_bad)).report.findings
    assert [(finding.rule, finding.severity, finding.count) for finding in findings] == [
        ("nonfinite-loss", "warning", count)
    ][:count]


def test_one_batch_without_labels_is_a_note(run):
    loss = "lambda step: F.cross_entropy(model(x), labels * 0 - 100 if step == 9 else labels)"
    assert found(run(SET_UP, f"model = nn.Linear(4, 4); fit(model, 30, {loss})")) == [("nonfinite-loss", "note")]


@pytest.mark.parametrize(("is_bad", "rules"), [("step >= 20", ["nonfinite-loss"]), ("step % 10 == 9", [])])
def test_a_guard_that_skips_every_batch_to_the_end(run, is_bad, rules):
    program = f"""
        import gradwatch
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with gradwatch.watch(quiet=True) as inner:
            for step in range(60):
                loss = mse(step) / torch.tensor(1.0 - bool({is_bad}))
                if loss.isfinite():
                    optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    findings = run(SET_UP, program).variables["inner"].report.findings
    assert [(finding.rule, finding.first_step) for finding in findings] == [(rule, 21) for rule in rules]


CRASH = """
def loss(step):
    spread = torch.tensor(float(step != 70))
    scores = (model(x) * spread) / spread
    {use}
    return scores.square().mean()
fit(model, 80, loss)
"""


@pytest.mark.parametrize(
    "use",
    [
        "torch.distributions.Normal(scores, 1.0, validate_args=True)",
        "total = scores.sum(); assert total == total, 'it broke'",
    ],
)
def test_a_nan_that_ends_the_program_is_traced_to_its_line(run, use):
    need_saved_tensors()
    outcome = run(SET_UP, CRASH.format(use=use), raises=(ValueError, AssertionError))
    finding = outcome.only("nonfinite-loss")
    assert (finding.first_step, finding.location.source) == (70, "scores = (model(x) * spread) / spread")
    assert verdict(outcome.report).startswith(f"{type(outcome.error).__name__} at ")


def test_another_error_is_not_blamed_on_a_nan(run):
    assert found(run(SET_UP, CRASH.format(use="[1][step // 70]"), raises=IndexError)) == []


CLASSIFIER = "model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))"
KILL = """
def loss(step):
    if step == 100: model[0].bias.data -= 100
    if step == {revival}: model[0].bias.data += 100
    return F.cross_entropy(model(x), labels)
fit(model, 300, loss, rate=lambda step: {rate})
"""


def test_a_layer_that_dies_and_stays_dead(run):
    need_saved_tensors()
    finding = run(SET_UP, CLASSIFIER, KILL.format(revival=0, rate=0.5)).only("dead-grad")
    assert finding.last_well < 100 <= finding.first_step and "model.0.weight" in finding.tensors
    assert found(run(SET_UP, CLASSIFIER, KILL.format(revival=200, rate=0.5))) == []


def test_a_fall_back_after_the_rate_rose_is_one_note(run):
    need_saved_tensors()
    [finding] = run(SET_UP, CLASSIFIER, KILL.format(revival=0, rate="0.1 if step < 98 else 1.0")).report.findings
    assert (finding.rule, finding.first_step) == ("flat-loss", 100) and "falls back" in finding.message
    assert {"learning rate", "first seen to die"} <= {value.name for value in finding.values}


def test_a_margin_that_is_met_is_no_dead_layer(run):
    assert found(run(SET_UP, "fit(model, 200, lambda step: F.relu(mse(step) - 0.5))")) == []


@pytest.mark.parametrize(("target", "is_flat"), [("torch.rand(64, 1) < 0.2", True), ("y > 1.5", False)])
def test_uneven_classes_are_judged_against_their_own_level(run, target, is_flat):
    need_saved_tensors()
    loss = f"lambda step: F.binary_cross_entropy_with_logits(model(x), ({target}).float())"
    assert found(run(SET_UP, f"fit(model, 300, {loss}, lambda step: 0.3)")) == [("flat-loss", "note")] * is_flat
