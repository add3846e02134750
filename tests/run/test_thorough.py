"""Long random programs, faulty and correct, keep the same books by default and with every step sampled."""

import random

import pytest
from programs import MODEL

pytestmark = pytest.mark.slow

BOOKKEEPING = {"stale-grad", "reused-grad", "discarded-grad", "leaked-grad", "nonfinite-grad", "misplaced-clip"}
BOOKKEEPING |= {"ghost-update", "orphaned-param", "missing-step", "piled-up-grad", "missing-grad", "unoptimized-param"}
UPDATES = ["optimizer.step()", "for p in parameters: p.data -= 1e-3 * p.grad", "by_hand()"]
CLEARS = ["model.zero_grad()", "model.zero_grad(False)", "for p in parameters: p.grad = None"]
CLEARS += ["for p in parameters: p.grad is None or p.grad.data.zero_()"]
EXTRAS = ["pass", "nn.utils.clip_grad_norm_(parameters, 1.0)", "logged = model[0].weight.grad.norm().item()"]
FAULTS = ["none", "none", "no clear", "partial clear", "second update", "clear too early", "leak", "nan", "no update"]
PROGRAM = """
import random
rng, parameters, fault = random.Random({seed}), list(model.parameters()), {fault!r}
optimizer = torch.optim.Adam(parameters, lr=1e-3) if {has_optimizer} else None
@torch.no_grad()
def by_hand():
    for p in parameters: p.sub_(p.grad, alpha=1e-3)
for step in range(1, 260):
    now = fault if step {relation} {start} else "none"
    if now == "partial clear": model[0].zero_grad()
    elif now != "no clear":
        {clear}
    if now == "leak":
        probe = x.clone().requires_grad_()
        model(probe).sum().backward()
        probe.grad.sum()
    for _ in range(rng.randint(1, {window})):
        (loss() * (torch.nan if now == "nan" else 1)).backward()
    {extra}
    if now == "clear too early": model.zero_grad(False)
    for _ in range(1 + (now == "second update") - (now == "no update")):
        {update}
"""


def books(report):
    findings = [finding for finding in report.findings if finding.rule in BOOKKEEPING]
    return (
        (report.backwards, report.updates, report.tensor_count),
        [
            (finding.rule, finding.severity, finding.tensors, finding.location.line, finding.first_step, finding.count)
            for finding in findings
        ],
        [(row.names, row.backwards, row.clears, row.updates, row.accumulated) for row in report.tensors],
    )


def timeline(row):
    return {mark.order: (mark.step, mark.kind, row.lines[mark.line].line, mark.depth, mark.fault) for mark in row.marks}


@pytest.mark.parametrize("seed", range(27))
def test_the_books_agree(run, seed):
    rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    update = UPDATES[seed // len(FAULTS)]
    program = PROGRAM.format(
        seed=seed,
        fault=fault,
        has_optimizer="optimizer" in update,
        relation=rng.choice(["==", ">="]),
        start=rng.randrange(70, 200),
        clear=rng.choice(CLEARS),
        window=rng.choice([1, 3]),
        extra=rng.choice(EXTRAS),
        update=update,
    )
    usual, thorough = run(MODEL, program), run(MODEL, program, thorough=True)
    assert books(usual.report) == books(thorough.report)
    for ours, theirs in zip(map(timeline, usual.report.tensors), map(timeline, thorough.report.tensors)):
        # The marks that are kept round a finding depend on the moment at which it was first suspected.
        assert len(ours.keys() & theirs) > 0.9 * len(ours) and all(
            ours[order] == theirs[order] for order in ours.keys() & theirs
        )
    assert fault != "none" or (usual.rules, usual.report.updates) == ([], 259)
    assert fault not in ("no clear", "partial clear") or usual.rules == ["stale-grad"]


def test_a_sampled_look_says_when_all_was_last_well_and_a_thorough_one_is_exact(run):
    program = """
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(1, 300):
            optimizer.zero_grad()
            hidden = model[:2](x)
            model[2](hidden.round() if step >= 150 else hidden).square().mean().backward()
            optimizer.step()
    """
    sampled, exact = (run(MODEL, program, thorough=choice).only("dead-grad") for choice in (False, True))
    assert 0 < sampled.last_well < 149 < sampled.first_step and (exact.last_well, exact.first_step) == (149, 150)
