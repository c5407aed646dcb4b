"""A hand-written torch loop. If it is killed and restarted, it resumes from its last checkpoint."""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from epochend.callbacks import Checkpoint, EarlyStopping, LoopHook, LossMonitor, LRScheduler
from epochend.core import schedules

OUTPUT_DIRECTORY = "runs/torch_loop"
torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
train = DataLoader(TensorDataset(pixels[:1400], labels[:1400]), batch_size=50, shuffle=True)
net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)

callbacks = [
    LRScheduler(schedules.cosine(warmup="5%")),
    EarlyStopping("val_loss", patience=4, restore_best_weights=True),
    Checkpoint(OUTPUT_DIRECTORY, every="20 steps"),
    LossMonitor(),
]
hook = LoopHook(
    optimizer,
    callbacks,
    epochs=10,
    steps_per_epoch=len(train),
    model=net,
    resume=Checkpoint.latest(OUTPUT_DIRECTORY),
)
for _ in hook.epochs():
    for x, y in hook.batches(train):
        loss = cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hook.step_end(loss)
    with torch.no_grad():
        hook.eval_end({"val_loss": cross_entropy(net(pixels[1400:]), labels[1400:])})

accuracy = (net(pixels[1400:]).argmax(-1) == labels[1400:]).float().mean().item()
print(f"validation accuracy {accuracy:.1%} after {hook.step} updates")
