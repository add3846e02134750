"""A fault begins at the step that its finding gives, or within its range, counted in its own model's updates."""

import pytest
from programs import MODEL, SGD

GAN = """
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
critic = nn.Linear(1, 1)
for_critic = torch.optim.SGD(critic.parameters(), lr=0.01)
for iteration in range(30):
    for_critic.zero_grad()
    (critic(model(x).detach()) - critic(y) - 1).square().mean().backward()
    for_critic.step()
    if iteration % 3 == 2:
        model.zero_grad()
        for part in x.chunk({passes}):
            critic(model(part)).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("passes", [1, 2])
def test_a_generators_left_out_layer_does_not_begin_at_its_critics_step(run, passes):
    finding = run(MODEL, GAN.format(passes=passes)).only("unoptimized-param")
    assert (finding.first_step, finding.count, finding.last_well) == (1, 10, None)


BY_HAND = """
def descend(weights):
    with torch.no_grad():
        for weight in weights:
            weight -= 0.01 * weight.grad
"""


@pytest.mark.parametrize("critic_step", ["for_critic.step()", "descend(critic.parameters())"])
def test_generators_that_are_updated_by_hand_count_their_own_steps(run, critic_step):
    loop = f"""
    for onset in 99, 5:
        generator, critic = nn.Linear(4, 1), nn.Linear(1, 1)
        for_critic = torch.optim.SGD(critic.parameters(), lr=0.01) if {"for_critic" in critic_step} else None
        for iteration in range(30):
            critic.zero_grad()
            (critic(generator(x).detach()) - 1).square().mean().backward()
            {critic_step}
            if iteration % 3 == 2:
                if iteration // 3 + 1 < onset:
                    generator.zero_grad()
                critic(generator(x)).square().mean().backward()
                descend(generator.parameters())
    """
    finding = run(MODEL, BY_HAND, loop).only("stale-grad")
    assert (finding.first_step, finding.count) == (5, 6)


def test_a_layer_that_is_unfrozen_and_updated_by_hand_joins_its_models_steps(run):
    loop = """
    net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
    for step in range(1, 21):
        net[0].requires_grad_(step > 10)
        nn.functional.mse_loss(net(x), y).backward()
        descend(weight for weight in net.parameters() if weight.requires_grad)
        net[1].zero_grad()
    """
    finding = run(MODEL, BY_HAND, loop).only("stale-grad")
    assert (finding.first_step, finding.count) == (12, 9)


def test_a_new_scalar_that_is_updated_by_hand_leaves_the_steps_of_the_loss_alone(run):
    loop = """
    for step in range(10):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    weight = torch.ones((), requires_grad=True)
    for step in range(10):
        optimizer.zero_grad()
        (weight * loss()).backward()
        descend([weight])
        weight.grad = None
        optimizer.step()
    """
    assert run(SGD, BY_HAND, loop).report.history.loss[-1].buckets[-1].last_step == 20


CLIPS = """
def clip():
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
for step in range(1, 11):
    if {at_top}: clip()
    optimizer.zero_grad()
    loss().backward()
    if {in_place}: clip()
    optimizer.step()
    if {after_step}: clip()
"""
TWO_MODELS = """
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
def make():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    return net, torch.optim.Adam(net.parameters(), lr=0.001)
def train(net, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
model, optimizer = make()
other = make()
"""
SLOWER_MODEL = """
for step in range(1, 61):
    train(*other, steps=4)
    if step == {onset}:
        {fault}
    train(model, optimizer)
"""


def possible_onsets(finding):
    """Return the steps at which the finding says that its fault may have begun."""
    return range(finding.first_step if finding.last_well is None else finding.last_well + 1, finding.first_step + 1)


@pytest.mark.parametrize(
    "at_top, in_place, after_step, onset",
    [
        (False, False, True, 1),
        (False, "step < 5", "step >= 5", 5),
        (False, "step < 5", True, 5),
        (True, False, False, 1),
        ("step >= 5", False, False, 5),
    ],
)
def test_a_misplaced_clip_is_counted_for_each_update_that_it_misses(run, at_top, in_place, after_step, onset):
    finding = run(SGD, CLIPS.format(at_top=at_top, in_place=in_place, after_step=after_step)).only("misplaced-clip")
    assert (finding.first_step, finding.count, finding.last_well) == (onset, 11 - onset, None)


def test_one_clip_after_a_step_is_not_counted_twice(run):
    assert not run(SGD, CLIPS.format(at_top=False, in_place=False, after_step="step == 1")).report.findings


@pytest.mark.parametrize("onset", [1, 3, 21, 40, 60])
@pytest.mark.parametrize(
    "rule, fault",
    [("ignored-option", "optimizer.lr = 0.5"), ("nonfinite-buffer", "model(x * torch.nan)")],
)
def test_a_spot_check_dates_a_fault_by_its_own_model(run, rule, fault, onset):
    finding = run(TWO_MODELS, SLOWER_MODEL.format(onset=onset, fault=fault)).only(rule)
    assert onset in possible_onsets(finding) and finding.first_step <= 60


def test_an_option_that_is_ignored_from_the_start_begins_at_step_one(run):
    program = "train(*other, steps=20)\nmodel, optimizer = make()\noptimizer.lr = 0.5\ntrain(model, optimizer, 20)"
    finding = run(TWO_MODELS, program).only("ignored-option")
    assert (finding.first_step, finding.last_well) == (1, None)


@pytest.mark.parametrize("onset", [1, 6])
def test_the_first_accumulation_is_not_taken_to_be_ok_unweighed(run, onset):
    loop = f"""
    for step in range(1, 11):
        optimizer.zero_grad()
        total = 0
        for part in range(3):
            total = total + loss() if step >= {onset} else loss()
            total.backward(retain_graph=True)
        optimizer.step()
    """
    finding = run(SGD, loop).only("misweighted-grad")
    assert onset in possible_onsets(finding) and len(possible_onsets(finding)) <= 2


def test_a_partial_resume_does_not_begin_at_another_models_step(run):
    program = """
    train(model, optimizer, steps=5)
    weights = model.state_dict()
    train(*other, steps=20)
    resumed, optimizer = make()
    resumed.load_state_dict({f"module.{key}": value for key, value in weights.items()}, strict=False)
    train(resumed, optimizer, steps=5)
    """
    assert run(TWO_MODELS, program).only("partial-resume").first_step == 1
