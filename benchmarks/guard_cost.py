"""The time that GradientGuard and its hook add to a step, beside `clip_grad_norm_`.

Each side runs fused SGD on healthy gradients, and the time of the optimizer alone is subtracted.
"""

import argparse
from time import perf_counter

import torch
from timing import compare, show

from epochend.callbacks import GradientGuard, LoopHook

TENSOR_SIZE = 1024
STEP_COUNTS = {10: 200, 1000: 20}
"""The number of steps in one timing, by the number of tensors."""


def create_job(tensor_count, device, variant):
    parameters = [torch.nn.Parameter(torch.zeros(TENSOR_SIZE, device=device)) for _ in range(tensor_count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.SGD(parameters, 1e-3, fused=True)
    hook = LoopHook(optimizer, [GradientGuard()], steps=10**9) if variant == "guard" else None

    def run_steps():
        start = perf_counter()
        for _ in range(STEP_COUNTS[tensor_count]):
            if variant == "clip":
                torch.nn.utils.clip_grad_norm_(parameters, 1e6)
            optimizer.step()
            if hook is not None:
                hook.step_end()
        if device != "cpu":
            torch.accelerator.synchronize()
        return perf_counter() - start

    return run_steps


def measure_rows(device="cpu"):
    for tensor_count, step_count in STEP_COUNTS.items():
        guard, clip, floor = (
            create_job(tensor_count, device, variant) for variant in ("guard", "clip", "none")
        )
        work = f"`GradientGuard()`, {tensor_count:,} tensors, {device}"
        yield compare(work, guard, "`clip_grad_norm_`", clip, count=step_count, floor=floor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as cuda; default: cpu")
    torch.set_num_threads(1)
    show(measure_rows(parser.parse_args().device))
