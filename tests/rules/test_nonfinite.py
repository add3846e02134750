"""A NaN is traced to its operation, line, module and phase, in the first step and in any later one."""

import pytest
from programs import need_saved_tensors

import gradwatch

PROGRAM = """
import torch
from torch import nn
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
    def forward(self, x, bad):
        hidden = self.layer(x)
        {line}
        return hidden.mean()
model = nn.ModuleDict(dict(net=Net()))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(1, {start} + 4):
    x, bad = torch.randn(8, 4), step == {start}
    {batch}
    optimizer.zero_grad()
    model.net(x, bad).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
CAUSES = [
    ("hidden = (hidden * (not bad)).sum() / torch.tensor(1.0 - bad)", "`Div`", "in the forward pass"),
    ("hidden = (hidden.square() + 1 - 100 * bad).sqrt()", "`Sqrt`", "in the forward pass"),
    ("hidden = ((hidden.square() + 1) * (not bad)).sqrt()", "`Sqrt`", "in the backward pass"),
]


@pytest.mark.parametrize("start", [1, 101])
@pytest.mark.parametrize(("line", "operation", "phase"), CAUSES)
def test_the_operation_is_named(run, device, start, line, operation, phase):
    finding = run(PROGRAM.format(line=line, start=start, batch="")).only("nonfinite-grad")
    assert (finding.first_step, finding.location.source) == (start, line)
    assert operation in finding.events[0].text and phase in finding.events[0].text and "clip" not in finding.help
    values = {value.name: value.value for value in finding.values}
    assert values["module"] == "model.net"
    assert device != "cpu" or values["input shapes"].startswith(("[8, 2]", "[]"))


@pytest.mark.parametrize("start", [1, 101])
def test_a_bad_batch_is_named(run, on_host, start):
    need_saved_tensors()
    finding = run(PROGRAM.format(line="", start=start, batch="if bad: x[0, 0] = torch.nan")).only("nonfinite-grad")
    assert (finding.first_step, finding.location.source) == (start, "hidden = self.layer(x)")
    assert "in the batch" in finding.events[0].text


def test_a_strict_watch_raises_before_the_weights_are_destroyed():
    variables = {}
    with pytest.raises(gradwatch.GradientError, match="nonfinite-grad"), gradwatch.watch(strict=True, quiet=True):
        exec(PROGRAM.format(line=CAUSES[2][0], start=301, batch=""), variables)
    assert variables["step"] == 301 and all(p.isfinite().all() for p in variables["model"].parameters())
