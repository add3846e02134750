"""Training programs to record, and edits that change how they compute, or what."""

LOOP = """
import copy, math, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(SEED)
{model}
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
def batch(step):
    draws = torch.Generator(torch.empty(0).device).manual_seed(100_000 * SEED + step)
    x = torch.randn(16, *SHAPE, generator=draws)
    return x, (x.flatten(1)[:, :3] + 0.3 * torch.randn(16, 3, generator=draws)).argmax(1)
def loss(x, y):
    return F.cross_entropy(model(x).float(), y)
for step in range(1, 13):
    x, y = batch(step)
    optimizer.zero_grad()
    loss(x, y).backward()
    optimizer.step()
"""
MLP = LOOP.format(
    model="""
SHAPE = (20,)
model = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))"""
)
# A bias before BatchNorm has a gradient that is only rounding.
CONVNET = LOOP.format(
    model="""
SHAPE = (3, 12, 12)
def stage(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
model = nn.Sequential(stage(3), stage(16), nn.Flatten(), nn.Linear(144, 3))"""
)
# So has the third of `in_proj_bias` that belongs to the keys.
ENCODER = LOOP.format(
    model="""
SHAPE = (6, 16)
layers = [nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu", batch_first=True) for _ in range(2)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 3))"""
)
LORA = LOOP.format(
    model="""
SHAPE = (20,)
class Adapted(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.base = nn.Linear(20, outputs).requires_grad_(False)
        self.down, self.up, self.scale = nn.Linear(20, 4, bias=False), nn.Linear(4, outputs, bias=False), 2.0
        nn.init.zeros_(self.up.weight)
    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.scale
model = nn.Sequential(Adapted(20), nn.Tanh(), Adapted(3))"""
)
RECURRENT = LOOP.format(
    model="""
SHAPE = (5, 4)
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(4, 12), nn.Linear(12, 3)
    def forward(self, x):
        state = None
        for item in x.unbind(1):
            state = self.cell(item, state)
        return self.head(state[0])
model = Reader()"""
)
BARE = """
import torch
torch.manual_seed(SEED)
x, w, b = torch.randn(32, 5), torch.zeros(5, requires_grad=True), torch.zeros((), requires_grad=True)
y = x @ torch.randn(5) + 1
for step in range(1, 13):
    (x @ w + b - y).square().mean().backward()
    with torch.no_grad():
        w -= 0.2 * w.grad; b -= 0.2 * b.grad
    w.grad = b.grad = None
"""

BACKWARD, STEP, START = "    loss(x, y).backward()\n", "    optimizer.step()\n", "for step in"
ACCUMULATED = {BACKWARD: "    for a, b in zip(x.chunk(4), y.chunk(4)):\n        (loss(a, b) / 4).backward()\n"}
SHUFFLED = {BACKWARD: "    loss(x.flip(0), y.flip(0)).backward()\n"}
FUSED = {"lr=0.003": "lr=0.003, fused=True"}
BFLOAT16 = {"def loss(": "@torch.autocast(torch.empty(0).device.type, torch.bfloat16)\ndef loss("}
FLOAT64 = {"optimizer = ": "model.double()\noptimizer = ", "model(x).float()": "model(x.double())"}
SCALED = {
    START: "scaler = torch.amp.GradScaler(torch.empty(0).device.type)\n" + START,
    BACKWARD: "    scaler.scale(loss(x, y)).backward()\n",
    STEP: "    scaler.step(optimizer)\n    scaler.update()\n",
}
SGD = {"Adam(model.parameters(), lr=0.003": "SGD(model.parameters(), lr=0.05"}
AVERAGED = {
    START: "average = copy.deepcopy(model).requires_grad_(False)\n" + START,
    STEP: STEP + "    for slow, fast in zip(average.parameters(), model.parameters()):\n"
    "        slow.lerp_(fast.detach(), 0.1)\n",
}


def steps(count):
    return {"range(1, 13)": f"range(1, {count + 1})"}


def at(step, statement):
    """Runs the statement at the start of that step."""
    return {"    x, y = batch(": f"    if step == {step}:\n        {statement}\n    x, y = batch("}


def edited(text, *edits, seed=0):
    for edit in edits:
        for old, new in edit.items():
            assert old in text, old
            text = text.replace(old, new)
    return text.replace("SEED", str(seed))
