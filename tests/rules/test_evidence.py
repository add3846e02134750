"""Each figure in a finding against the same figure worked out here."""

import math
import re

import pytest
import torch
from programs import MODEL, SGD, need_saved_tensors

from gradwatch.run.catalog import RULES

FLAT = "def flat(): return torch.cat([torch._C.TensorBase.grad.__get__(p).flatten() for p in model.parameters()])"


def figures(finding):
    return [
        float(text.replace(",", ""))
        for text in re.findall(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?", finding.evidence)
    ]


def comparison(whole, part):
    angle = math.degrees(torch.cosine_similarity(whole, part, dim=0).clamp(-1, 1).acos())
    return [pytest.approx((whole.norm() / part.norm()).item(), abs=0.006), pytest.approx(angle, abs=0.6)]


def test_stale(run):
    loop = """
        totals = []
        for _ in range(5):
            x = torch.randn(16, 4)
            loss().backward()
            totals.append(flat())
            optimizer.step()
    """
    outcome = run(SGD, FLAT, loop)
    step, *measured = figures(outcome.only("stale-grad"))
    before, total = outcome.variables["totals"][int(step) - 2 : int(step)]
    assert measured == comparison(total, total - before)


def test_large_gradients_are_sampled_and_say_so(run):
    loop = """
        w = torch.zeros(300, 300, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        for _ in range(4):
            (w * torch.randn(300, 300)).sum().backward()
            optimizer.step()
    """
    finding = run(MODEL, loop).only("stale-grad")
    assert "sample" in finding.evidence
    assert figures(finding) == [3, pytest.approx(math.sqrt(3), rel=0.1), pytest.approx(54.7, abs=5)]


def test_leaked(run):
    loop = """
        pairs = []
        for _ in range(4):
            optimizer.zero_grad()
            probe = x.clone().requires_grad_()
            model(probe).sum().backward()
            leak, slope = flat(), probe.grad.sign()
            loss().backward()
            pairs.append((flat(), flat() - leak))
            optimizer.step()
    """
    outcome = run(SGD, FLAT, loop)
    step, *measured = figures(outcome.only("leaked-grad"))
    assert measured == comparison(*outcome.variables["pairs"][int(step) - 1])


def test_piled_up(run):
    assert figures(run(RULES["piled-up-grad"].wrong).only("piled-up-grad")) == [3, 0]


def test_reused(run):
    loop = "for _ in range(3):\n  optimizer.zero_grad(); loss().backward()\n  for _ in range(3): optimizer.step()"
    assert figures(run(SGD, loop).only("reused-grad")) == [3]


def test_ghost(run):
    loop = """
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5, betas=(0.0, 0.9))
        for step in range(6):
            optimizer.zero_grad(set_to_none=False)
            loss().backward()
            optimizer.step()
            model[0].requires_grad_(False)
    """
    assert figures(run(MODEL, loop).only("ghost-update"))[1] == pytest.approx(100 * 0.1 * 0.5, abs=0.01)


@pytest.mark.parametrize(("rule", "size"), [("unoptimized-param", 40), ("missing-grad", 40), ("orphaned-param", 9)])
def test_weights_that_never_move(run, rule, size):
    assert figures(run(RULES[rule].wrong).only(rule)) == [2, 4, round(100 * size / 49), 5]


def test_discarded(run):
    assert figures(run(RULES["discarded-grad"].wrong).only("discarded-grad")) == [9, 12]


def test_dead_missing_step_and_zero_rate(run):
    assert figures(run(RULES["dead-grad"].wrong).only("dead-grad")) == [40, 10]
    assert figures(run(RULES["missing-step"].wrong).only("missing-step")) == [5]
    assert figures(run(RULES["lost-update"].wrong).only("lost-update")) == [9, 12]


def test_rounded_away(run):
    loop = """
        big = torch.full((30,), 8.0).bfloat16().requires_grad_()
        small = torch.full((10,), 0.01).bfloat16().requires_grad_()
        optimizer = torch.optim.SGD([big, small], lr=1e-3)
        for _ in range(8):
            optimizer.zero_grad()
            (big.sum() + small.sum()).backward()
            optimizer.step()
    """
    finding = run(MODEL, loop).only("lost-update")
    assert (finding.tensors, figures(finding)) == (("big",), [75])


def test_nonfinite(on_host, run):
    loop = """
        w = torch.tensor([0.0, 1.0, 2.0, 3.0], requires_grad=True)
        w.sqrt().sum().backward()
        torch.optim.SGD([w], lr=0.1).step()
    """
    assert figures(run(MODEL, loop).only("nonfinite-grad")) == [25, 1]


def test_misplaced_clip(run):
    loop = """
        norms = []
        for _ in range(4):
            optimizer.zero_grad()
            loss().backward()
            norms.append(flat().norm().item())
            optimizer.step()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    """
    outcome = run(SGD, FLAT, loop)
    norm, step, limit = figures(outcome.only("misplaced-clip"))
    assert (norm, limit) == (pytest.approx(outcome.variables["norms"][int(step) - 1], rel=0.01), 0.25)


def test_scaled(run):
    loop = """
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        scaler.scale(loss()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 2.0).item()
        scaler.step(optimizer)
    """
    outcome = run(SGD, loop)
    assert figures(outcome.only("scaled-grad")) == pytest.approx(
        [outcome.variables["norm"], 1024, 2, 2 / 1024], rel=0.01
    )


def test_retained(run):
    need_saved_tensors()
    loop = """
        kept = []
        for _ in range(50):
            optimizer.zero_grad()
            w = model[0].bias
            kept.append(w.repeat(100).exp())
            loss().backward()
            optimizer.step()
    """
    finding = run(SGD, loop).only("retained-graph")
    assert finding.location.source.startswith("kept.append") and figures(finding)[:2] == [2, 800 * 4]
