"""What Rollback adds to a CPU step of about 10 ms, in the first 500 steps, where snapshots are densest.

Two runs differ by more than 2% by noise alone, so each step is timed separately from its hook.
"""

from statistics import median, quantiles
from time import perf_counter

import torch
from timing import Row, show

from epochend.callbacks import LoopHook, Rollback

STEPS = 25
ROUNDS = 20
"""Each round has one snapshot."""
SIZES = {"0.2M": (256, 448), "1M": (576, 48)}
"""By its number of weights, each network's width and batch."""


def measure_rounds(width, batch):
    """For each round, the microseconds of a step with the hook and without."""
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(3)]
    net = torch.nn.Sequential(*(layer for pair in layers for layer in pair))
    optimizer = torch.optim.Adam(net.parameters(), 1e-4)
    x = torch.randn(batch, width)
    hook = LoopHook(optimizer, [Rollback()], steps=STEPS * ROUNDS, model=net)
    total_time = 0.0
    step_time = 0.0
    for step in hook.steps():
        start = perf_counter()
        optimizer.zero_grad()
        loss = (net(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        step_time += perf_counter() - start
        hook.step_end(loss)
        total_time += perf_counter() - start
        if (step + 1) % STEPS == 0:
            yield total_time / STEPS * 1e6, step_time / STEPS * 1e6
            total_time = 0.0
            step_time = 0.0


def measure_rows():
    for size, shape in SIZES.items():
        pairs = list(measure_rounds(*shape))
        total_time, step_time = (median(side) for side in zip(*pairs, strict=True))
        ratios = quantiles([a / b for a, b in pairs], n=4)
        yield Row(
            f"A step with `Rollback()`, {size} weights, Adam", "the step alone", total_time, step_time, ratios
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    show(measure_rows())
