"""A plain loop that fine-tunes distilgpt2 for a few steps. It needs `transformers`, and downloads the model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The night train to the coast stops twice, and only for water.",
    "A good map shows what the walker will need and leaves out the rest.",
    "She wound the clock on Sundays, whether it needed winding or not.",
    "By March the river had taken the lower field again.",
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

for text in TEXTS:
    ids = tokenizer(text, return_tensors="pt").input_ids
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item()!r}")
