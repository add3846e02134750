"""Fine-tunes distilgpt2 with LoRA, and asks what trained. It needs `peft`, and downloads the model."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwatch

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The night train to the coast stops twice, and only for water.",
    "A good map shows what the walker will need and leaves out the rest.",
    "By March the river had taken the lower field again.",
]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
config = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def loss_on(text):
    ids = tokenizer(text, return_tensors="pt").input_ids
    return model(input_ids=ids, labels=ids).loss


# `lora_B` starts at zero, so at first `lora_A` has nothing to learn from.
layer = model.base_model.model.transformer.h[0].attn.c_attn
print(gradwatch.why(layer.base_layer.weight, loss_on(TEXTS[0])))
print(gradwatch.why(layer.lora_A.default.weight, lambda: loss_on(TEXTS[0])))

with gradwatch.watch(quiet=True) as watch, gradwatch.expect(model, trains=["*lora_*"], frozen=["*"]) as expected:
    for text in 4 * TEXTS:
        optimizer.zero_grad()
        loss_on(text).backward()
        optimizer.step()

print(expected)
watch.report.print(parameters=True)
