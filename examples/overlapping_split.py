"""The data is split once for training and again for testing, so most test rows were trained on."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
inputs = torch.randn(500, 20)
data = TensorDataset(inputs, (inputs[:, 0] > 0.5).long())
model = nn.Linear(20, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

train_set, _ = random_split(data, [400, 100])
for x, y in DataLoader(train_set, batch_size=16, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

_, test_set = random_split(data, [400, 100])
with torch.no_grad():
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(test_set, batch_size=50))
print(f"test accuracy {right / len(test_set):.2f}")
