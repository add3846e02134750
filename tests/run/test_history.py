"""`report.history`: the loss, the norm before clipping and the rate of every step."""

import math
import pickle
from dataclasses import replace

import pytest
import samples
from programs import MODEL, SGD

from gradwatch.ledger.series import Series
from gradwatch.model.report import Bucket, History
from gradwatch.report.merge import merge

LOOP = """
losses, norms, rates = [], [], []
def norm():
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
for step in range(90):
    optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
    optimizer.zero_grad()
    value = loss()
    value.backward()
    losses.append(value.item()), norms.append(norm()), rates.append(optimizer.param_groups[0]["lr"])
    {clip}
    {update}
"""
BY_HAND = "for p in model.parameters(): p.data -= 0.01 * p.grad"


def means(series):
    return [bucket.mean for bucket in series.buckets]


@pytest.mark.parametrize(
    ("clip", "clipped"),
    [
        ("", None),
        ("nn.utils.clip_grad_norm_(model.parameters(), 0.01)", 90),
        ("nn.utils.clip_grad_norm_(model.parameters(), 1e3 if step % 3 else 0.01)", 30),
        ("nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type=1)", 90),
        ("nn.utils.clip_grad_norm_(model.parameters(), torch.inf)", None),
        ("nn.utils.clip_grad_norm_(model[2].parameters(), 0.01)", 90),
        ("for p in model.parameters(): nn.utils.clip_grad_norm_(p, 0.01)", 90),
        ("nn.utils.clip_grad_value_(model.parameters(), 1e3 if step % 3 else 0.01)", 30),
    ],
)
def test_every_step_is_kept_with_its_norm_before_clipping(run, clip, clipped):
    outcome = run(SGD, LOOP.format(clip=clip, update="optimizer.step()"))
    history = outcome.report.history
    for [series], name in ((history.loss, "losses"), (history.grad_norm, "norms"), (history.lr, "rates")):
        assert [bucket.first_step for bucket in series.buckets] == [*range(1, 91)]
        assert means(series) == pytest.approx(outcome.variables[name], rel=1e-4)
    assert (history.grad_norm[0].name, history.grad_norm[0].clipped) == ("optimizer", clipped)


def test_updates_by_hand_have_a_norm_and_no_rate(run):
    loop = LOOP.format(clip="", update=BY_HAND).replace("optimizer.zero_grad", "model.zero_grad")
    outcome = run(MODEL, "import types; optimizer = types.SimpleNamespace(param_groups=[{}])", loop)
    [norms] = outcome.report.history.grad_norm
    assert means(norms) == pytest.approx(outcome.variables["norms"], rel=1e-4) and not outcome.report.history.lr


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_leaves_no_factor_and_no_skipped_update(run, fused):
    program = f"""
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        scaler, losses, norms = torch.amp.GradScaler(x.device.type), [], []
        for step in range(62):
            optimizer.zero_grad()
            value = loss() * (torch.inf if step == 55 else 1)
            losses.append(value.item())
            if step != 55:
                norms.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss(), model.parameters())]).norm())
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    outcome = run(MODEL, program)
    [losses], [norms] = outcome.report.history.loss, outcome.report.history.grad_norm
    assert means(losses) == pytest.approx([x if math.isfinite(x) else None for x in outcome.variables["losses"]])
    assert means(norms) == pytest.approx([x.item() for x in outcome.variables["norms"]], rel=1e-4)
    assert losses.buckets[-1].last_step == norms.buckets[-1].last_step == 61 and not outcome.report.findings


def test_a_new_optimizer_for_each_step_continues_one_series(run):
    loop = (
        "for _ in range(40):\n  model.zero_grad(); loss().backward(); torch.optim.SGD(model.parameters(), 0.1).step()"
    )
    history = run(MODEL, loop).report.history
    assert [len(series.buckets) for series in (*history.loss, *history.grad_norm)] == [40, 40]


def test_one_bad_step_in_a_million_shows_and_memory_stays_flat():
    series, sizes = Series(), []
    for start in range(1, 1_000_000, 1000):
        steps = range(start, start + 1000)
        series.extend(steps, [{777_777: 50.0, 123_456: math.nan}.get(step, 1.0) for step in steps])
        sizes += [len(pickle.dumps(series))] * (start % 100_000 == 1)
    [spike] = [bucket for bucket in series.buckets if bucket.high == 50]
    assert spike.first_step <= 777_777 <= spike.last_step and spike.mean == pytest.approx(1 + 49 / spike.size)
    assert (series.nonfinite, series.nonfinite_from, sum(bucket.size for bucket in series.buckets)) == (
        1,
        123_456,
        10**6,
    )
    assert len(series.buckets) <= 256 and max(sizes) < 30_000


def test_a_bad_step_on_one_rank_shows_in_the_merged_report():
    ranks = [
        replace(samples.report(), ranks=(rank,), history=History((samples.series(values),)))
        for rank, values in enumerate([[1.0, 1.0, 1.0], [1.0, 9.0, None]])
    ]
    [loss] = merge(ranks).history.loss
    assert loss.buckets[1:] == (Bucket(2, 2, 2, 1.0, 5.0, 9.0), Bucket(3, 3, 2, 1.0, 1.0, 1.0, 1))


@pytest.mark.parametrize("group", [0, 1])
def test_a_nan_learning_rate_shows_in_whichever_group_it_is(run, group):
    loop = f"""
optimizer = torch.optim.SGD([{{"params": model[0].parameters()}}, {{"params": model[2].parameters()}}], lr=0.01)
for step in range(4):
    if step == 3:
        optimizer.param_groups[{group}]["lr"] = float("nan")
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
"""
    highest, lowest = run(MODEL, loop).report.history.lr
    assert highest.buckets[-1].nonfinite and lowest.buckets[-1].mean == pytest.approx(0.01)
