"""One step of the Transformers Trainer on a tiny GPT-2, so that nearly all of the time is the start."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as folder:
    # Without use_cpu, each of torchrun's ranks would train alone.
    arguments = TrainingArguments(folder, max_steps=1, save_strategy="no", use_cpu=True)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
    steps = Trainer(model, arguments, train_dataset=data).train().global_step
print(f"steps={steps} world={arguments.world_size};")
torch.distributed.destroy_process_group()
