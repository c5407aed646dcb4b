"""A small GPT with Muon for its hidden matrices and AdamW for the rest, on a budget of tokens.

The main run holds its rate constant. A cooldown then branches from its middle checkpoint, which gives a
finished model for a smaller budget without a second full run. A restart resumes either run.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

from epochend.callbacks import Checkpoint, GradientGuard, History, LoopHook, LRScheduler
from epochend.core import schedules

OUTPUT_DIRECTORY = Path("runs/gpt_muon")
BATCH_SIZE = 20
CONTEXT_LENGTH = 25
WIDTH = 48

text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))  # Python's own help pages
windows = text.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
is_validation = torch.arange(len(windows)) % 100 == 0
train = windows[~is_validation]
val = windows[is_validation]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding = nn.Embedding(128, WIDTH)
        self.position_embedding = nn.Parameter(torch.zeros(CONTEXT_LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, batch):
        states = self.token_embedding(batch[:, :-1]) + self.position_embedding
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT_LENGTH)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(states).flatten(0, 1), batch[:, 1:].flatten())


def train_model(name, schedule, length, branch_point=None):
    """Train until `length`, from this run's latest checkpoint or else from `branch_point`."""
    torch.manual_seed(0)
    model = GPT()
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if parameter not in set(matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.03), torch.optim.AdamW(others, lr=0.01)]

    directory = OUTPUT_DIRECTORY / name
    callbacks = [
        LRScheduler(schedule),  # one schedule for both optimizers, which keep their 3 to 1 ratio
        GradientGuard(),
        Checkpoint(directory, every="40k tokens", keep=None),
        History(directory / "history.jsonl"),
    ]
    resume = Checkpoint.latest(directory) or branch_point
    hook = LoopHook(optimizers, callbacks, length=length, model=model, resume=resume)
    for _ in hook.steps():
        batch = train[torch.randint(len(train), (BATCH_SIZE,))]  # a checkpoint holds the RNG state
        loss = model(batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        hook.step_end(loss, tokens=batch[:, 1:].numel())
    with torch.no_grad():
        print(f"{name}: validation loss {model(val):.3f} after {hook.ctx.progress.tokens:,.0f} tokens")


train_model("main", schedules.constant(warmup="4k tokens"), "80k tokens")
middle_checkpoint = min((OUTPUT_DIRECTORY / "main").glob("step-*"))  # at 40k tokens
train_model(
    "cooldown", schedules.wsd(warmup="4k tokens", decay="10k tokens"), "50k tokens", middle_checkpoint
)
