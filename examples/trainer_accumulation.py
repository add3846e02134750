"""Does accumulation equal the large batch? With Transformers 4.45 it does not, and with today's release it does.

gradwatch run --record large examples/trainer_accumulation.py 1
gradwatch run --record accumulated examples/trainer_accumulation.py 4
gradwatch compare large accumulated
"""

import sys
import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def collate(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels.ge(0).long(), "labels": labels}


[parts] = map(int, sys.argv[1:] or [1])
torch.manual_seed(0)
texts = [torch.randint(1, 100, (length,)) for length in torch.randint(4, 40, (40,)).tolist()]
config = LlamaConfig(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8 // parts,
        gradient_accumulation_steps=parts,
        num_train_epochs=1,
        learning_rate=1e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, arguments, data_collator=collate, train_dataset=texts).train()
