"""LoRA fine-tuning of a pretrained language model under transformers' Trainer. It needs peft.

    python examples/trainer_lora.py --model distilbert/distilgpt2 --steps 200

If it is killed and restarted, it resumes from `runs/trainer_lora`. On SIGTERM it saves first.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from epochend.callbacks import (
    Checkpoint,
    EarlyStopping,
    History,
    LRScheduler,
    Preemption,
    Rollback,
    TransformersCallback,
)
from epochend.core import schedules

OUTPUT_DIRECTORY = "runs/trainer_lora"
CONTEXT_LENGTH = 64
VALIDATION_SIZE = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a directory")
parser.add_argument("--steps", type=int, default=200, help="the number of updates")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
text = "".join(topics.values())  # Python's own help pages
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
windows = tokens.unfold(0, CONTEXT_LENGTH, CONTEXT_LENGTH)
samples = [{"input_ids": window, "labels": window} for window in windows[torch.randperm(len(windows))]]

lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules="all-linear")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), lora)

callbacks = [
    LRScheduler(schedules.cosine(warmup="5%", final=0.1)),  # replaces the Trainer's linear decay
    EarlyStopping("val_loss", patience=3, restore_best_weights=True),
    Rollback(),
    Checkpoint(OUTPUT_DIRECTORY, every="25%", monitor="val_loss"),
    Preemption(),
    History(f"{OUTPUT_DIRECTORY}/history.jsonl"),
]
arguments = TrainingArguments(
    OUTPUT_DIRECTORY,
    learning_rate=2e-3,  # the schedule's peak
    max_steps=options.steps,
    per_device_train_batch_size=4,
    eval_strategy="steps",
    eval_steps=0.25,
    logging_steps=0.125,
    save_strategy="no",  # Checkpoint saves
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=samples[VALIDATION_SIZE:],
    eval_dataset=samples[:VALIDATION_SIZE],
    callbacks=[TransformersCallback(callbacks)],
)
initial_loss = trainer.evaluate()["eval_loss"]
trainer.train(resume_from_checkpoint=Checkpoint.latest(OUTPUT_DIRECTORY))
final_loss = trainer.evaluate()["eval_loss"]

print(f"validation loss fell by {initial_loss - final_loss:.3f}, from {initial_loss:.3f} to {final_loss:.3f}")
print(f"The best adapter is in {Checkpoint.best(OUTPUT_DIRECTORY)}")
