"""Programs whose pages the browser tests open, and ways to look at a page."""

import re

# The schedule is sized in epochs and stepped on every batch. `embed` is never cleared, and 50 steps have a large loss.
BLOCKS = """
import torch
from torch import nn
torch.manual_seed(0)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(8))
        self.head = nn.Linear(8, 1)
    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
norms = {}
for step in range(1, 201):
    x = torch.randn(2, 3, 4)
    model.blocks.zero_grad()
    model.head.zero_grad()
    loss = (model(x) - x.sum(-1, keepdim=True)).square().mean() * (300 if 100 < step <= 150 else 1)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 50.0)
    optimizer.step()
    schedule.step()
    norms[step] = {name: p.grad.norm() for name, p in model.named_parameters()}
"""
# The first task is never cleared.
TASKS = """
import torch
from torch import nn
torch.manual_seed(0)
tasks = {f"task_{n}": nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)) for n in range(27)}
optimizers = {name: torch.optim.SGD(tasks[name].parameters(), lr=1e-3) for name in tasks}
x, y = torch.randn(8, 4), torch.randn(8, 1)
for step in range(30):
    for name, model in tasks.items():
        optimizer = optimizers[name]
        if name != "task_0":
            optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
"""
NAN = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 301):
    x = torch.randn(16, 4)
    optimizer.zero_grad()
    loss = (model(x) - x[:, :1]).square().mean()
    (loss * torch.tensor(1.0 if step <= 250 else -1.0).sqrt()).backward()
    optimizer.step()
"""


def is_in_sight(locator):
    """Whether the element's centre is in the window, with nothing over it and no box clipping it."""
    return locator.evaluate("""node => {
        const box = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def middle(locator):
    return locator.evaluate("node => { const box = node.getBoundingClientRect(); return box.x + box.width / 2 }")


def overflows(tab):
    return tab.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def reading(tab, chart):
    """What stands beside a chart."""
    return tab.locator(f".chart:has(#chart-{chart}) .readings").inner_text()


def line_of(tab, chart, kind="line"):
    """The points of a chart's first curve, in percent from the left and from the top."""
    path = tab.locator(f"#chart-{chart} .{kind}").first.get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([-+.\de]+)", path)]


def focused(tab):
    return tab.evaluate("document.activeElement.id")


def module(tab, label):
    """The first row of the heat map with exactly this label."""
    return tab.locator(".module").nth(labels(tab).index(label))


def labels(tab):
    return tab.locator(".module .name code").all_inner_texts()


def figures(row):
    return row.locator(".figures span").all_inner_texts()
