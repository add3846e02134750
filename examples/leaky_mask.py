"""A language model whose loss falls nicely, because its mask shows each position the token that it is to predict.

gradwatch check examples/leaky_mask.py
"""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
VOCAB, WIDTH, LENGTH = 32, 32, 12


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        h = self.token(tokens) + self.position(torch.arange(LENGTH))
        q, k, v = self.qkv(h).chunk(3, dim=-1)
        visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(diagonal=1)  # should be 0
        h = h + F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.head(h)


model = TinyLM()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for step in range(1, 201):
    text = torch.randint(VOCAB, (32, LENGTH + 1))  # pure noise: no honest model can get below 3.47
    loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 25 == 0:
        print(f"step {step}: loss {loss.item():.2f}")
