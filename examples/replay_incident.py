"""One row has a sentinel for a missing value. gradwatch saves the step that meets it, and the last lines replay it."""

import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwatch

torch.manual_seed(0)
inputs = torch.randn(4000, 8)
targets = inputs @ torch.randn(8, 1) + 0.1 * torch.randn(4000, 1)
targets[3333] = -9999
model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with tempfile.TemporaryDirectory() as folder:
    with gradwatch.watch(capture=folder) as watch:
        for x, y in DataLoader(TensorDataset(inputs, targets), batch_size=16):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

    [incident] = watch.report.incidents
    saved = torch.load(incident.capture, weights_only=True)
    model.load_state_dict(saved["models"]["model"])
    torch.set_rng_state(saved["rng"])
    [(x, y)] = saved["batches"]
    print("recorded", incident.value, "replayed", nn.functional.mse_loss(model(x), y).item())
