"""A character-level language model in a loop with no epochs: accumulation, a schedule in tokens, and resume.

    python examples/char_lm.py
    torchrun --nproc-per-node 2 examples/char_lm.py

After an interruption it resumes, on any number of ranks, from `runs/char_lm`.
"""

import os
from contextlib import nullcontext
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from epochend.callbacks import Checkpoint, History, LoopHook, LossMonitor, LRScheduler, StopOnNaN
from epochend.core import schedules

STEPS = 100
BATCHES_PER_STEP = 2
BATCH_SIZE = 16
CONTEXT_LENGTH = 32
TOKENS = STEPS * BATCHES_PER_STEP * BATCH_SIZE * CONTEXT_LENGTH  # over all ranks
VALIDATION_INTERVAL = 20
OUTPUT_DIRECTORY = "runs/char_lm"

rank = int(os.environ.get("RANK", 0))
world_size = int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")

text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))  # Python's own help pages
windows = text.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
is_validation = torch.arange(len(windows)) % 100 == 0
train = windows[~is_validation]
val = windows[is_validation]


class CharModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.head = nn.Linear(width, 128)
        self.rnn = nn.GRU(width, width, batch_first=True)

    def forward(self, batch):
        states, _ = self.rnn(self.embed(batch[:, :-1]))
        return nn.functional.cross_entropy(self.head(states).flatten(0, 1), batch[:, 1:].flatten())


def sample_batches(step):
    """Return this rank's part of a step's batches. They depend only on `step`, so a resume is exact."""
    indices = torch.randint(
        len(train), (BATCHES_PER_STEP, BATCH_SIZE), generator=torch.Generator().manual_seed(step)
    )
    return train[indices[:, rank::world_size]]


torch.manual_seed(0)
net = CharModel()
model = DistributedDataParallel(net) if world_size > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

callbacks = [
    LRScheduler(schedules.cosine(warmup="10k tokens", length=f"{TOKENS} tokens", final=0.1)),
    StopOnNaN(),
    LossMonitor(),
    History(f"{OUTPUT_DIRECTORY}/history.jsonl"),
    Checkpoint(OUTPUT_DIRECTORY, every=f"{VALIDATION_INTERVAL} steps"),
]
hook = LoopHook(optimizer, callbacks, steps=STEPS, model=model, resume=Checkpoint.latest(OUTPUT_DIRECTORY))
for step in hook.steps():
    batches = sample_batches(step)
    step_loss = 0.0
    for index, batch in enumerate(batches, 1):
        with model.no_sync() if world_size > 1 and index < BATCHES_PER_STEP else nullcontext():
            loss = model(batch) / BATCHES_PER_STEP
            loss.backward()
        step_loss += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    hook.step_end(step_loss, tokens=batches[..., 1:].numel())
    if hook.step % VALIDATION_INTERVAL == 0:
        with torch.no_grad():  # rank 0 validates alone, and every rank reports
            hook.eval_end({"val_loss": net(val)} if rank == 0 else {})

if rank == 0:
    print(f"{hook.ctx.progress.tokens:,.0f} tokens in {hook.step} steps, saved in {OUTPUT_DIRECTORY}")
if world_size > 1:
    dist.destroy_process_group()
