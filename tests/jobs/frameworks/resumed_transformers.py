"""Trains to step 20 in one process, and on to step 24 in the next."""

# This module is the first to import torch, so we are installed while it is still loading.
from transformers.trainer_callback import TrainerCallback  # isort: skip

import sys

import gate
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

RESUMING = "resume" in sys.argv


class Pause(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 20:
            gate.wait("resumed")

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 24:
            gate.wait()


data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (400, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "out", max_steps=24 if RESUMING else 20, gradient_accumulation_steps=2, use_cpu=True
)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Pause()])
trainer.train(resume_from_checkpoint=RESUMING)
