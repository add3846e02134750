"""A correct loop in a `with` block, which accumulates four batches on purpose."""

import torch
from torch import nn

import gradwatch

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with gradwatch.watch() as watch:
    for batch, x in enumerate(torch.randn(16, 8, 4), start=1):
        (nn.functional.mse_loss(model(x), x[:, :1]) / 4).backward()
        if batch % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
print(f"{len(watch.report.findings)} findings in {watch.report.updates} updates")
