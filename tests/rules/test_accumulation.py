"""`misweighted-grad`, and `misplaced-clip` in mid-accumulation."""

import pytest
from programs import MODEL, SGD, need_saved_tensors

LOOP = """
def tokens(count):
    labels = torch.zeros(16, dtype=torch.long).masked_fill(torch.arange(16) >= count, -100)
    return nn.functional.cross_entropy(model[0](x) + model(x), labels)
def masked(count):
    mask = (torch.arange(16) < count).float()[:, None]
    return ((model(x) - y).square() * mask).sum() / mask.sum()
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
for epoch in range(6):
    for i in range({batches}):
        n = 1 + (7 * i + 5 * epoch) ** 2 % 16
        {backward}
        if {closes}:
            optimizer.step()
            optimizer.zero_grad()
"""
CLIP = "(loss() / 4).backward(); nn.utils.clip_grad_{}_(model.parameters(), {})"


def program(backward, closes="i % 4 == 3", batches=16):
    return SGD + LOOP.format(backward=backward, closes=closes, batches=batches)


def from_a_loader(text):
    return text.replace("for i in range(16)", "for i in torch.utils.data.DataLoader(range(16), None)")


def summary(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


FAULTS = {
    "twice": ("more than once", program("v = loss(); v.backward(retain_graph=True); v.backward()", "True")),
    "only the last divided": ("unequal weights", program("(loss() / 4 if i % 4 == 3 else loss()).backward()")),
    "divided by the count so far": ("unequal weights", program("(loss() / (i % 4 + 1)).backward()")),
    "divided twice": ("divided twice", program("(loss() / 4 / 4).backward()")),
    "test inverted": ("two in every 4", from_a_loader(program("loss().backward()", "i % 4"))),
    "test inverted, with a divisor": ("two in every 4", program("(loss() / 4).backward()", "i not in (0, 4, 8, 12)")),
}
NOTES = {
    "test inverted, with no divisor to show what was meant": program("loss().backward()", "i % 4"),
    "a replay batch in every fourth update": program("for _ in range(1 + (i % 4 == 3)): loss().backward()", "True"),
    "a replay batch beside a loader": from_a_loader(
        program("for _ in range(1 + (i % 4 == 3)): loss().backward()", "True")
    ),
    "very unequal token counts": program("(tokens(16 if (i + epoch) % 4 == 0 else 1) / 4).backward()"),
    "token means": program("(tokens(4 + n // 2) / 4).backward()"),
    "masked means": program("(masked(4 + n // 2) / 4).backward()"),
    "token sums over their own counts": program(
        "nn.functional.cross_entropy(model[0](x[:4 + n // 2]), torch.arange(4 + n // 2) % 8, reduction='sum')"
        ".div(4 + n // 2).backward()"
    ).replace("model.parameters()", "model[0].parameters()"),
    "leftover batches, summed": program("loss().backward()", batches=18),
    "leftover batches": program("(loss() / 4).backward()", batches=18),
    "half for every other batch": program("(loss() / 2 if i % 2 else loss()).backward()", "i % 2"),
}
RIGHT = {
    "plain": program("(loss() / 4).backward()"),
    "summed": program("loss().backward()"),
    "weighted by tokens": program("(tokens(n) * n / 32).backward()"),
    "weighted through the gradient": program("tokens(n).backward(torch.tensor(n / 32))"),
    "weighted by rewards": program("(loss() * torch.rand(())).backward()"),
    "a short window with its own divisor": program("(loss() / (4 if i < 8 else 2)).backward()", "i in (3, 7, 9)", 10),
    "two heads on one graph": program(
        "out = model(x); out.abs().mean().backward(retain_graph=True); out.mean().backward()", "True"
    ),
    "a lazy penalty": program("loss().backward()\n        if i % 4 == 0: loss().backward()", "True"),
    "a clip that never bites": program(CLIP.format("norm", 100)),
    "one clip at the end": program(
        "(loss() / 4).backward()\n        if i % 4 == 3: nn.utils.clip_grad_norm_(model.parameters(), 0.01)"
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(run, name):
    if name not in ("twice", "test inverted"):
        need_saved_tensors()
    words, text = FAULTS[name]
    finding = run(text).only("misweighted-grad")
    assert words in finding.message and finding.evidence


@pytest.mark.parametrize("name", NOTES)
def test_common_and_slight_distortions_are_notes(run, name):
    need_saved_tensors()
    assert summary(run(NOTES[name])) == [("misweighted-grad", "note")]


@pytest.mark.parametrize("name", RIGHT)
def test_look_alikes(run, name):
    assert summary(run(RIGHT[name])) == []


def test_the_headline_counts_what_the_evidence_does(run):
    need_saved_tensors()
    (finding,) = run(program("(loss() / 4).backward()", batches=25).replace("range(6)", "range(4)")).report.findings
    assert (finding.first_step, finding.count) == (7, 3) and finding.evidence.startswith("3 of 24 updates")


def test_one_loss_for_each_of_two_optimizers_is_a_note(run):
    loop = """
        first, second = (torch.optim.Adam(layer.parameters()) for layer in model[::2])
        for _ in range(6):
            value = loss()
            first.zero_grad()
            value.backward(retain_graph=True)
            second.zero_grad()
            value.backward()
            first.step()
            second.step()
    """
    assert ("misweighted-grad", "note") in summary(run(MODEL, loop))


def test_a_scalers_factor_is_not_a_weight(run):
    text = program("scaler.scale(loss() / 4).backward()", batches=18)
    outcome = run(text.replace("optimizer.step()", "scaler.step(optimizer); scaler.update()"))
    assert summary(outcome) == [("misweighted-grad", "note")]


@pytest.mark.parametrize("kind", ["norm", "value"])
def test_a_clip_that_shrinks_a_partial_sum(run, kind):
    finding = run(program(CLIP.format(kind, 0.01))).only("misplaced-clip")
    assert "mid-accumulation" in finding.message and "limit of 0.01" in finding.evidence
