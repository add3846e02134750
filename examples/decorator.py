"""A strict watch on a step function stops the second update, which would apply a stale gradient."""

import torch
from torch import nn

import gradwatch

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@gradwatch.watch(strict=True)
def train_step(x):
    nn.functional.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()


try:
    for x in torch.randn(5, 8, 4):
        train_step(x)
except gradwatch.GradientError as error:
    print("stopped by", error.report.findings[0].rule)
train_step.close()
