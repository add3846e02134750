"""`wrong-mode` and `nonfinite-buffer`."""

import pytest
from programs import need_saved_tensors

LOOP = """
import torch
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(8, 3)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("average", torch.zeros(2))
    def forward(self, x):
        return self.head(self.body(x))
    def train(self, mode=True):
        return super().train(mode)
model, x, y = Net(), torch.randn(16, 4), torch.randint(3, (16,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
@torch.no_grad()
def score(x=torch.randn(16, 4)):
    return (model(x).argmax(1) == y).float().mean().item()
def validate():
    model.eval()
    return score()
{start}
for epoch in range(4):
    {before}
    for batch in range(6):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        {between}
        loss.backward()
        optimizer.step()
    {after}
"""
POISON = "with torch.no_grad(): model(x * torch.inf)"


def program(start="", before="pass", between="pass", after="pass"):
    return LOOP.format(start=start, before=before, between=between, after=after)


FAULTS = {
    "after each epoch": ("model.eval()", program(after="validate()")),
    "before each epoch": ("model.eval()", program(start="model.train()", before="validate()")),
    "with gradients left on": ("model.eval(); model(x)", program(after="model.eval(); model(x)")),
    "by the flag": ("model.train(False); score()", program(after="model.train(False); score()")),
    "validation with gradients": (
        "float((model(-x) - 1).abs().mean().eq(x[0, 0]))",
        program(after="float((model(-x) - 1).abs().mean().eq(x[0, 0]))"),
    ),
    "validation in train mode": ("return (model(x).argmax(1) == y).float().mean().item()", program(after="score()")),
}
RIGHT = {
    "switched back": program(before="model.train()", after="validate()"),
    "eval on purpose": program(before="model.eval()", after="validate()"),
    "eval once, on purpose": program(start="model.eval()", after="validate()"),
    "eval on purpose after a validation": program(start="validate()", before="model.eval()", after="validate()"),
    "a part frozen": program(before="model.train(); model.body.eval(); score()", after="validate()"),
    "a score between forward and backward": program(between="validate()", after="pass").replace(
        "optimizer.zero_grad()", "optimizer.zero_grad(); model.train()"
    ),
    "statistics held still": program(after="model.body[1].momentum = 0; score(); model.body[1].momentum = 0.1"),
    "statistics put back": program(
        after="was = model.body[1].running_mean.clone(); score(); model.body[1].running_mean.copy_(was)"
    ),
    "only a head after a frozen body": program(
        start="model.train(); model.body.requires_grad_(False)", after="validate()"
    ).replace("SGD(model.", "SGD(model.head."),
    "a range that starts afresh": program(after="model.average.fill_(torch.inf)"),
    "samples in train mode": program(after="with torch.no_grad(): float(model(x).max())"),
    "a buffer that is put back": program(after=f"model.eval()\n    {POISON}\n    model.train()"),
    "a mask that grows": program(after="model.average[0] = -torch.inf"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(run, name):
    if name.startswith("validation "):
        need_saved_tensors()
    line, text = FAULTS[name]
    finding = run(text).only("wrong-mode")
    assert finding.location.source == line and finding.evidence


@pytest.mark.parametrize("name", RIGHT)
def test_look_alikes(run, name):
    assert run(RIGHT[name]).report.findings == []


@pytest.mark.parametrize("where", [{"before": "validate()"}, {"start": "model.train(); validate()"}])
def test_an_eval_mode_that_may_be_meant_is_a_note(run, where):
    findings = run(program(**where)).report.findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("wrong-mode", "note")]


@pytest.mark.parametrize(
    "text",
    [program(after="score(x)"), program(after="score()") + "model.body[1].reset_running_stats(); score()"],
    ids=["of the batch just trained on", "whose statistics are recomputed in the end"],
)
def test_a_harmless_score_in_train_mode_is_a_note(run, text):
    assert [(finding.rule, finding.severity) for finding in run(text).report.findings] == [("wrong-mode", "note")]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        (POISON, ("model.body.1.running_mean", "model.body.1.running_var")),
        ("model.average += torch.nan", ("model.average",)),
    ],
)
def test_a_buffer_turns_nan(run, line, names):
    assert run(program(after=f"if epoch > 0:\n        {line}")).only("nonfinite-buffer").tensors == names


def test_buffers_that_follow_broken_weights_are_a_symptom(run):
    assert run(program(between="loss = loss * torch.nan")).rules == ["nonfinite-grad"]
