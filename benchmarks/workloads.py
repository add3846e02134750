"""The training steps that are timed. Each builder gives the step, and its model and optimizer if it has them."""

import torch
from torch import nn


def _stepper(model, optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step, model, optimizer


def _regression(model, x, optimizer):
    y = torch.randn_like(model(x))
    return _stepper(model, optimizer, lambda: nn.functional.mse_loss(model(x), y))


def bare():
    x, y = torch.randn(32, 3), torch.randn(32)
    w, b = torch.zeros(3, requires_grad=True), torch.zeros((), requires_grad=True)

    def step():
        (x @ w + b - y).square().mean().backward()
        with torch.no_grad():
            w.sub_(1e-4 * w.grad)
            b.sub_(1e-4 * b.grad)
        w.grad.zero_()
        b.grad.zero_()

    return step, None, None


def mlp():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    return _regression(model, torch.randn(32, 64), torch.optim.Adam(model.parameters(), lr=1e-6))


class _Wide(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(tensors // 2))

    def forward(self, x):
        return torch.stack([layer(x) for layer in self.layers]).mean(0)


def many(tensors):
    model = _Wide(tensors)
    return _regression(model, torch.randn(4, 8), torch.optim.SGD(model.parameters(), lr=0.01))


def transformer():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)))
    return _regression(model, torch.randn(8, 48, 128), torch.optim.AdamW(model.parameters(), lr=1e-5))


def convnet():
    blocks = (nn.Sequential(nn.Conv2d(c, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for c in (3, 32, 32, 32))
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return _regression(model, torch.randn(16, 3, 32, 32), torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    ids = torch.randint(50_000, (2, 32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return _stepper(model, optimizer, lambda: model(input_ids=ids, labels=ids).loss)


# name: (builder, steps before timing, steps in a block, blocks)
WORKLOADS = {
    "bare": (bare, 300, 100, 200),
    "mlp": (mlp, 300, 25, 320),
    "1000-tensors": (lambda: many(1000), 40, 2, 150),
    "10000-tensors": (lambda: many(10_000), 24, 1, 48),
    "transformer": (transformer, 100, 2, 150),
    "convnet": (convnet, 120, 2, 150),
    "distilgpt2": (distilgpt2, 26, 1, 20),
}
