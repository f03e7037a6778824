import batches
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Pause(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        batches.batch(state.global_step)


tokens = torch.randint(50, (400, 8))
data = [{"input_ids": row, "labels": row} for row in tokens]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "out",
    max_steps=2 * batches.STEPS,
    gradient_accumulation_steps=2,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=10,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
)
Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16], callbacks=[Pause()]).train()
