"""The head is replaced after the optimizer is built, so the new one never trains. Try `gradwatch run` on this file."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"body": nn.Linear(4, 16), "head": nn.Linear(16, 10)})
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model.head = nn.Linear(16, 2)
x = torch.randn(64, 4)

for _ in range(20):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model.head(model.body(x).relu()), (x[:, 0] > 0).long())
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
