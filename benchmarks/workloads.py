"""The training steps that are timed. Each builder gives the step, and its model and optimizer if it has them."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


def _stepper(model, optimizer, loss, limit=None):
    def step():
        optimizer.zero_grad()
        loss().backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()

    return step, model, optimizer


def _regression(model, x, optimizer, limit=None):
    y = torch.randn_like(model(x))
    return _stepper(model, optimizer, lambda: nn.functional.mse_loss(model(x), y), limit)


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
        w.grad.zero_()
        b.grad.zero_()

    return step, None, None


def mlp(limit=None):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    return _regression(model, torch.randn(32, 64), torch.optim.Adam(model.parameters(), lr=1e-6), limit)


def loader():
    """The same MLP takes its batches from a shuffling `DataLoader`."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    data = torch.utils.data.TensorDataset(torch.randn(4096, 64), torch.randn(4096, 64))
    batches = (batch for _ in itertools.count() for batch in torch.utils.data.DataLoader(data, 32, shuffle=True))

    def loss():
        x, y = next(batches)
        return nn.functional.mse_loss(model(x), y)

    return _stepper(model, torch.optim.Adam(model.parameters(), lr=1e-6), loss)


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


class _RMSNorm(nn.Module):
    """Its `rsqrt` has a slope that can be infinite, so each pass is hooked for the cause of a NaN."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def rms_norm():
    blocks = (nn.Sequential(_RMSNorm(128), nn.Linear(128, 512), nn.SiLU(), nn.Linear(512, 128)) for _ in range(4))
    model = nn.Sequential(*blocks)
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


class _Skipping(nn.Sequential):
    """Stochastic depth, so that the graph differs from step to step."""

    rng = random.Random(0)

    def forward(self, x):
        for layer in self:
            x = layer(x) if layer is self[0] or self.rng.random() < 0.7 else x
        return x


def _small_transformer(kind=nn.Sequential):
    return kind(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)))


def _small_mlp(width=64):
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64))


def unused_parameter():
    model = _small_transformer()
    model.left_over = nn.Parameter(torch.ones(8))
    return _regression(model, torch.randn(16, 32, 64), torch.optim.AdamW(model.parameters(), lr=1e-5))


def stochastic_depth():
    model = _small_transformer(_Skipping)
    return _regression(model, torch.randn(16, 32, 64), torch.optim.AdamW(model.parameters(), lr=1e-5))


def uneven_accumulation():
    model, rng, x = _small_transformer(), random.Random(0), torch.randn(8, 32, 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        window = rng.randint(1, 4)
        for _ in range(window):
            (nn.functional.mse_loss(model(x), x) / window).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, model, optimizer


def gan():
    generator, critic, real = _small_mlp(512), _small_mlp(512), torch.randn(256, 64)
    optimizers = [torch.optim.Adam(network.parameters(), lr=1e-5) for network in (generator, critic)]
    softplus = nn.functional.softplus

    def critic_loss():
        return softplus(critic(generator(torch.randn_like(real)).detach())).mean() + softplus(-critic(real)).mean()

    train_critic = _stepper(critic, optimizers[1], critic_loss)[0]
    train_generator = _stepper(generator, optimizers[0], lambda: softplus(-critic(generator(real))).mean())[0]
    return lambda: [train() for train in (train_critic, train_critic, train_generator)], critic, optimizers[1]


def clients():
    """Federated learning: 100 small models, each with its own optimizer, take turns at random."""
    models, rng = [_small_mlp() for _ in range(100)], random.Random(0)
    steps = [
        _regression(model, torch.randn(32, 64), torch.optim.Adam(model.parameters(), lr=1e-5))[0] for model in models
    ]
    return lambda: rng.choice(steps)(), None, None


class Plan(NamedTuple):
    """The timed steps are a multiple of 64, so that they take in their share of the sampled steps."""

    build: Callable
    warm_up: int
    block: int
    blocks: int
    rounds: int
    at_once: bool = True
    keeps_memory: bool = False


WORKLOADS = {
    "bare-zero": Plan(lambda: bare("zero"), 300, 64, 80, 5, at_once=False),
    "bare-data": Plan(lambda: bare("data"), 300, 64, 80, 5, at_once=False),
    "mlp": Plan(mlp, 300, 16, 320, 3, at_once=False),
    "mlp-clipped": Plan(lambda: mlp(0.1), 300, 16, 320, 3, at_once=False),
    "mlp-loader": Plan(loader, 300, 16, 256, 3, at_once=False),
    "1000-tensors": Plan(lambda: many(1000), 24, 4, 32, 3),
    "10000-tensors": Plan(lambda: many(10_000), 24, 1, 64, 1),
    "transformer": Plan(transformer, 90, 4, 32, 5, keeps_memory=True),
    "rms-norm": Plan(rms_norm, 90, 4, 32, 5, keeps_memory=True),
    "convnet": Plan(convnet, 110, 4, 32, 5, keeps_memory=True),
    "distilgpt2": Plan(distilgpt2, 21, 1, 64, 3),
    "unused-parameter": Plan(unused_parameter, 44, 4, 64, 3, keeps_memory=True),
    "stochastic-depth": Plan(stochastic_depth, 44, 4, 64, 3, keeps_memory=True),
    "uneven-accumulation": Plan(uneven_accumulation, 44, 4, 32, 3, keeps_memory=True),
    "gan": Plan(gan, 44, 4, 64, 3, keeps_memory=True),
    "100-clients": Plan(clients, 60, 16, 256, 3, at_once=False),
}
SLOW = ("10000-tensors", "distilgpt2")
