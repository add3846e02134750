"""The training steps that are timed. Each builder gives the step, and its model and optimizer if it has them."""

from collections.abc import Callable
from typing import NamedTuple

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


def bare(style):
    x, y = torch.randn(32, 3), torch.randn(32)
    w, b = torch.zeros(3, requires_grad=True), torch.zeros((), requires_grad=True)

    def step():
        (x @ w + b - y).square().mean().backward()
        if style == "data":
            for leaf in w, b:
                leaf.data.sub_(1e-4 * leaf.grad.data)
                leaf.grad.data.zero_()
            return
        with torch.no_grad():
            w.sub_(1e-4 * w.grad)
            b.sub_(1e-4 * b.grad)
        if style == "none":
            w.grad = b.grad = None
        else:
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
    ids = torch.randint(50_000, (1, 16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    return _stepper(model, optimizer, lambda: model(input_ids=ids, labels=ids).loss)


class Plan(NamedTuple):
    """The timed steps are a multiple of 64, so that they take in their share of the audits."""

    build: Callable
    warm_up: int
    block: int
    blocks: int
    rounds: int
    at_once: bool = True
    keeps_memory: bool = False


WORKLOADS = {
    "bare-zero": Plan(lambda: bare("zero"), 300, 64, 320, 5, at_once=False),
    "bare-none": Plan(lambda: bare("none"), 300, 64, 320, 5, at_once=False),
    "bare-data": Plan(lambda: bare("data"), 300, 64, 320, 5, at_once=False),
    "mlp": Plan(mlp, 300, 16, 320, 3, at_once=False),
    "1000-tensors": Plan(lambda: many(1000), 24, 4, 32, 3),
    "10000-tensors": Plan(lambda: many(10_000), 24, 1, 64, 1),
    "transformer": Plan(transformer, 90, 4, 32, 5, keeps_memory=True),
    "convnet": Plan(convnet, 110, 4, 32, 5, keeps_memory=True),
    "distilgpt2": Plan(distilgpt2, 21, 1, 64, 3),
}
