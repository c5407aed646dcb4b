"""Draws docs/images/rescued-run.png. Run it from anywhere: python docs/rescued_run.py"""

import math
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from epochend.callbacks import GradientGuard, LoopHook, LRScheduler, Rollback
from epochend.core import schedules
from epochend.core.utils import plotting

STEPS = 400
BURST_STEP = 90
NAN_STEP = 190
DAMAGE_STEP = 290


def train(callbacks):
    """The loss over all digits after each step."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    hook = LoopHook(
        optimizer, [LRScheduler(schedules.cosine(warmup="10%")), *callbacks], steps=STEPS, model=net
    )
    multipliers = {**dict.fromkeys(range(BURST_STEP, BURST_STEP + 3), 1000), NAN_STEP: math.nan}
    losses = []
    for step in hook.steps():
        rows = torch.randint(len(pixels), (64,))
        loss = torch.nn.functional.cross_entropy(net(pixels[rows]), labels[rows]) * multipliers.get(step, 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hook.step_end(loss)
        with torch.no_grad():
            if step == DAMAGE_STEP:
                net[0].weight.add_(torch.randn_like(net[0].weight))
            losses.append(torch.nn.functional.cross_entropy(net(pixels), labels).item())
    return losses


figure, axes = plotting.create_figure("step", "loss over the training set", size=(7.2, 3.4))
axes.semilogy(train([]), color="C3", label="no guard")
axes.semilogy(train([GradientGuard(), Rollback()]), color="C0", label="GradientGuard and Rollback")
events = {
    BURST_STEP: "loss x1000:\nclipped",
    NAN_STEP: "NaN batch:\nskipped",
    DAMAGE_STEP: "damaged weights:\nrestored",
}
for step, label in events.items():
    axes.axvline(step, color="grey", linestyle=":", linewidth=1)
    axes.text(step, 1.02, label, transform=axes.get_xaxis_transform(), ha="center", va="bottom", fontsize=9)
axes.legend(loc="upper right", fontsize=9)
figure.savefig(Path(__file__).parent / "images" / "rescued-run.png", dpi=110)
