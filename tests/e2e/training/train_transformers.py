"""The Transformers Trainer, on a tiny GPT-2 built from its configuration."""

import json

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def record(_module, inputs):
    seen.extend(inputs[0][:, 0].tolist())


arguments = TrainingArguments("output", per_device_train_batch_size=2, max_steps=3, save_strategy="no")
set_seed(0)
sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
model.get_input_embeddings().register_forward_pre_hook(record)
before, seen = model.lm_head.weight.flatten().tolist(), []
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(24)[:, None] + torch.arange(8)]
Trainer(model, arguments, train_dataset=data).train()

after = model.lm_head.weight.flatten().tolist()
result = {"rank": arguments.process_index, "world": arguments.world_size}
print(json.dumps({**result, "seen": seen, "before": before, "after": after}))
