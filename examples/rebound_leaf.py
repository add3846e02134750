"""`w = w - lr * w.grad` crashes one line later with a puzzling error. `gradwatch run` explains it."""

import torch

hours, pay = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([3.0, 6.0, 9.0])
w = torch.tensor(0.0, requires_grad=True)

for _ in range(20):
    loss = (w * hours - pay).square().mean()
    loss.backward()
    with torch.no_grad():
        w = w - 0.05 * w.grad
    w.grad.zero_()
print(f"w {w.item():.3f}")
