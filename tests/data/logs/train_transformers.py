"""A Transformers job that writes a log: `train_transformers.py FOLDER [crash|resume]`.

It makes 3 epochs of 4 steps, and evaluates after each epoch and at the end. The evaluation bar has
12 batches, as many as the training bar has steps, so that totals alone cannot tell them apart.
"""

import os
import sys
import time

import torch
import transformers
from tqdm import tqdm

folder, mode = sys.argv[1], "".join(sys.argv[2:])
config = transformers.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
transformers.GPT2LMHeadModel(config).save_pretrained(f"{folder}/model")
model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model")
rows = [torch.randint(32, (8,)) for _ in tqdm(range(24), desc="Map", unit=" examples")]
rows = [{"input_ids": row, "labels": row} for row in tqdm(rows)]


class Pace(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        time.sleep(0.11)  # tqdm redraws at most ten times a second
        if state.global_step == 10 and mode == "crash":
            os._exit(1)

    def on_prediction_step(self, args, state, control, **_):
        time.sleep(0.04)


arguments = transformers.TrainingArguments(
    folder,
    num_train_epochs=3,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    logging_steps=3,
    use_cpu=True,
    report_to=[],
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=rows[:8], eval_dataset=rows, callbacks=[Pace()]
)
trainer.train(resume_from_checkpoint=mode == "resume" or None)
trainer.evaluate()
