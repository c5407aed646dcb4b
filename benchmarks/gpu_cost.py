"""On a CUDA device: what `Rollback()`, a checkpoint and `EMA` cost a GPT under bfloat16 autocast."""

import argparse
import gc
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from timing import show
from torch import nn

from epochend.callbacks import Checkpoint, LoopHook, Rollback

SHAPES = {"0.1B": (12, 768), "1B": (18, 2048)}
"""Layers and width."""
VOCABULARY_SIZE = 32768
BATCH_SHAPE = (16, 1024)
SAVE_COUNT = 3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attention_input(x).unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Job:
    """Trains on random tokens with fused AdamW, whose state is 12 bytes for each parameter."""

    def __init__(self, layer_count, width):
        with torch.device("cuda"):
            self.model = nn.Sequential(
                nn.Embedding(VOCABULARY_SIZE, width),
                *(Block(width) for _ in range(layer_count)),
                nn.LayerNorm(width),
                nn.Linear(width, VOCABULARY_SIZE),
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def update(self):
        tokens = torch.randint(VOCABULARY_SIZE, BATCH_SHAPE, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(self.model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def create_hook(self, callbacks):
        hook = LoopHook(self.optimizer, callbacks, steps=10**6, model=self.model)
        hook.begin()
        return hook


def read_clock():
    torch.cuda.synchronize()
    return time.perf_counter()


def time_steps(step, count):
    start = read_clock()
    for _ in range(count):
        step()
    return read_clock() - start


def measure_rollback(job, step_seconds, step_count, peak_bytes):
    """The first half of the run includes the allocation of the snapshots' buffers."""
    start = read_clock()
    hook = job.create_hook([guard := Rollback()])
    begin_seconds = read_clock() - start
    half = step_count // 2
    halves = [time_steps(lambda: hook.step_end(job.update()), half) for _ in range(2)]
    added_bytes = torch.cuda.max_memory_allocated() - peak_bytes
    hook.close()
    session = hook.ctx.session
    snapshot = session.snapshot()
    start = read_clock()
    session.snapshot(reuse=snapshot)
    host_seconds = time.perf_counter() - start
    device_seconds = read_clock() - start
    check_seconds = time_steps(session.is_state_finite, 3) / 3
    first, second = (100 * (each / (half * step_seconds) - 1) for each in halves)
    print(
        f"Rollback(): {begin_seconds:.2f} s to begin, then {first:+.2f}% in {half} steps and {second:+.2f}% "
        f"in the next {half}; {guard.incidents} incidents; device memory {added_bytes / 1e6:+.2f} MB\n"
        f"A snapshot: {host_seconds * 1e3:.1f} ms of the host and {device_seconds * 1e3:.0f} ms of the "
        f"device; a finiteness check: {check_seconds * 1e3:.1f} ms",
        flush=True,
    )


def measure_saves(name, start_save, step, step_seconds, peak_bytes):
    """`start_save` returns a function that tells whether the write has finished."""
    stalls = []
    lost = []
    for _ in range(SAVE_COUNT):
        start = read_clock()
        is_finished = start_save()
        stalls.append(read_clock() - start)
        step_count = 0
        while not is_finished():
            step()
            step_count += 1
        lost.append(read_clock() - start - step_count * step_seconds)
    added_bytes = torch.cuda.max_memory_allocated() - peak_bytes
    print(
        f"{name}: first save loses {lost[0]:.2f} s; later ones stall {statistics.mean(stalls[1:]):.3f} s "
        f"and lose {statistics.mean(lost[1:]):.3f} s; device memory {added_bytes / 1e6:+.2f} MB",
        flush=True,
    )


def measure_checkpoints(job, step_seconds, peak_bytes, directory):
    checkpoint = Checkpoint(directory / "ours", "1 token", keep=1)
    hook = job.create_hook([checkpoint])

    def start_checkpoint():
        committed = set(checkpoint.dir.glob("step-*"))
        hook.step_end(tokens=1)  # only this empty step counts a token, and so ends a period
        hook.step_begin()
        return lambda: bool(set(checkpoint.dir.glob("step-*")) - committed)

    measure_saves(
        "Checkpoint",
        start_checkpoint,
        lambda: hook.step_end(job.update(), tokens=0),
        step_seconds,
        peak_bytes,
    )
    hook.close()
    shutil.rmtree(checkpoint.dir)

    def start_async_save(**options):
        state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
        return dcp.async_save(state, **options).done

    peer_directory = directory / "peer"
    caching_writer = dcp.FileSystemWriter(peer_directory, cache_staged_state_dict=True)
    for name, options in {
        "async_save": {"checkpoint_id": peer_directory},
        "async_save with cached pinned buffers": {"storage_writer": caching_writer},
    }.items():
        measure_saves(name, lambda: start_async_save(**options), job.update, step_seconds, peak_bytes)  # noqa: B023
        shutil.rmtree(peer_directory)


def measure_model(size, step_count):
    job = Job(*SHAPES[size])
    time_steps(job.update, 20)
    torch.cuda.reset_peak_memory_stats()
    step_seconds = time_steps(job.update, 40) / 40
    peak_bytes = torch.cuda.max_memory_allocated()
    parameter_count = sum(each.numel() for each in job.model.parameters())
    print(f"\n{parameter_count / 1e9:.2f}B parameters: {step_seconds * 1e3:.1f} ms a step", flush=True)
    measure_rollback(job, step_seconds, step_count, peak_bytes)
    gc.collect()
    later_step_seconds = time_steps(job.update, 40) / 40
    print(f"Without callbacks again: {later_step_seconds * 1e3:.1f} ms a step", flush=True)
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as directory:
        measure_checkpoints(job, later_step_seconds, peak_bytes, Path(directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["0.1B"])
    parser.add_argument("--steps", type=int, default=800, help="of the run with Rollback")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        sys.exit()
    from ema_cost import measure_update

    warnings.simplefilter("ignore", UserWarning)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    show(measure_update(count, "cuda") for count in (10, 1000))
    for model_size in arguments.sizes:
        measure_model(model_size, arguments.steps)
