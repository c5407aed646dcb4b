"""The cost of an `EMA` update beside timm's `ModelEmaV3`, and the effect of `EMA` on validation loss."""

import argparse
import statistics
import time

import torch
from timing import compare, show
from timm.utils import ModelEmaV3
from torch import nn

from epochend.callbacks import EMA, LoopHook, LRScheduler
from epochend.core import schedules


def measure_update(tensor_count, device, rounds=15):
    """Our figure is the whole of `step_end`, with `EMA` as its only callback."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(tensor_count // 2))).to(device)
    hook = LoopHook(torch.optim.SGD(model.parameters(), 0.1), [EMA("100 steps")], steps=10**9, model=model)
    peer = ModelEmaV3(model, decay=0.5**0.01)
    update_count = 5000 // tensor_count

    def time_updates(update):
        start = time.perf_counter()
        for _ in range(update_count):
            update()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return compare(
        f"EMA update, {tensor_count:,} tensors, {device}",
        lambda: time_updates(hook.step_end),
        "timm ModelEmaV3",
        lambda: time_updates(lambda: peer.update(model)),
        count=update_count,
        rounds=rounds,
    )


def train_classifier(schedule, seed, steps):
    """Return the validation loss of the last weights and of their average, on scikit-learn's digits."""
    from sklearn.datasets import load_digits

    images, labels = (torch.as_tensor(each) for each in load_digits(return_X_y=True))
    images = images.float() / 16
    torch.manual_seed(seed)
    validation, training = torch.randperm(len(labels)).split([500, len(labels) - 500])
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    hook = LoopHook(optimizer, [EMA(), LRScheduler(schedule)], steps=steps, model=model)

    def validate():
        model.eval()
        with torch.no_grad():
            return nn.functional.cross_entropy(model(images[validation]), labels[validation]).item()

    for _ in hook.steps():
        batch = training[torch.randint(len(training), (32,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        hook.step_end()
        if hook.step == steps:
            last_loss = validate()
    return last_loss, validate()


def show_quality(steps, seed_count):
    print("\n| Schedule | Validation loss, last weights | With EMA() | Seeds improved |\n|---|--:|--:|--:|")
    for name, schedule in {"constant": schedules.constant(), "cosine": schedules.cosine()}.items():
        pairs = [train_classifier(schedule, seed, steps) for seed in range(seed_count)]
        last, average = (statistics.mean(each) for each in zip(*pairs, strict=True))
        improved_count = sum(with_average < without for without, with_average in pairs)
        print(f"| {name} | {last:.4f} | {average:.4f} | {improved_count} of {seed_count} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="of each training run")
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    show(measure_update(count, "cpu") for count in (10, 1000))
    show_quality(arguments.steps, arguments.seeds)
