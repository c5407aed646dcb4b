"""Each other library's name against its source, and a late step against an early one.

The measured call is the bound curve's `at(step)`. The peer's is its scheduler's `step()`.
"""

import warnings
from functools import partial
from time import perf_counter

import paddle
import torch
from timing import compare, show
from torch.optim import lr_scheduler, swa_utils
from transformers import get_scheduler

from epochend.core import schedules
from epochend.core.units.run_length import RunLength

COUNT = 1000
LR = 0.1
LENGTHS = {"num_warmup_steps": 100, "num_training_steps": COUNT}


def get_constant_factor(t):
    return 0.999


TORCH = {
    "LambdaLR": {"lr_lambda": get_constant_factor},
    "MultiplicativeLR": {"lr_lambda": get_constant_factor},
    "StepLR": {"step_size": 300},
    "MultiStepLR": {"milestones": [300, 600]},
    "ConstantLR": {"total_iters": 500},
    "LinearLR": {"total_iters": COUNT},
    "ExponentialLR": {"gamma": 0.999},
    "PolynomialLR": {"total_iters": COUNT, "power": 2.0},
    "CosineAnnealingLR": {"T_max": COUNT},
    "CosineAnnealingWarmRestarts": {"T_0": 100, "T_mult": 2},
    "SWALR": {"swa_lr": 0.01, "anneal_epochs": COUNT},
    "CyclicLR": {"base_lr": 0.01, "max_lr": LR, "step_size_up": 100},
    "OneCycleLR": {"max_lr": LR, "total_steps": COUNT},
}
PADDLE = {
    "NoamDecay": {"d_model": 512, "warmup_steps": 100},
    "PiecewiseDecay": {"boundaries": [300, 600], "values": [0.1, 0.01, 0.001]},
    "OneCycleLR": {"max_learning_rate": LR, "total_steps": COUNT},
    "CyclicLR": {"base_learning_rate": 0.01, "max_learning_rate": LR, "step_size_up": 100},
} | {
    name: {"learning_rate": LR, **arguments}
    for name, arguments in {
        "NaturalExpDecay": {"gamma": 0.001},
        "InverseTimeDecay": {"gamma": 0.001},
        "PolynomialDecay": {"decay_steps": COUNT},
        "LinearWarmup": {"warmup_steps": 100, "start_lr": 0.0, "end_lr": LR},
        "ExponentialDecay": {"gamma": 0.999},
        "MultiStepDecay": {"milestones": [300, 600]},
        "StepDecay": {"step_size": 300},
        "LambdaDecay": {"lr_lambda": get_constant_factor},
        "MultiplicativeDecay": {"lr_lambda": get_constant_factor},
        "CosineAnnealingDecay": {"T_max": COUNT},
        "CosineAnnealingWarmRestarts": {"T_0": 100, "T_mult": 2},
        "LinearLR": {"total_steps": COUNT},
    }.items()
}
TRANSFORMERS = {
    "constant_with_warmup": {},
    "linear": {},
    "cosine": {},
    "cosine_with_restarts": {"num_cycles": 3},
    "polynomial": {},
    "inverse_sqrt": {},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 200},
}


def create_optimizer():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR, momentum=0.9)
    optimizer.step()
    return optimizer


def create_torch_scheduler(name, arguments, target=None):
    kind = getattr(swa_utils if name == "SWALR" else lr_scheduler, name)
    return kind(target or create_optimizer(), **arguments)


def create_composite_scheduler(kind, parts, **arguments):
    shared = create_optimizer()
    return kind(
        optimizer=shared, schedulers=[create_torch_scheduler(n, TORCH[n], shared) for n in parts], **arguments
    )


def list_cases():
    """Each name, its arguments, the name of its peer, and a factory of the peer."""
    for name, arguments in TORCH.items():
        yield name, arguments, "torch", partial(create_torch_scheduler, name, arguments)
    parts = ["LinearLR", "CosineAnnealingLR"]
    for name, options in {"SequentialLR": {"milestones": [100]}, "ChainedScheduler": {}}.items():
        config = {"schedulers": [{"type": part, **TORCH[part]} for part in parts], **options}
        yield (
            name,
            config,
            "torch",
            partial(create_composite_scheduler, getattr(lr_scheduler, name), parts, **options),
        )
    native = paddle.optimizer.lr
    for name, arguments in PADDLE.items():
        yield f"paddle.{name}", arguments, "paddle", partial(getattr(native, name), **arguments)
    yield "transformers.constant", {}, "transformers", lambda: get_scheduler("constant", create_optimizer())
    for name, options in TRANSFORMERS.items():
        create_peer = partial(get_scheduler, name, **LENGTHS, scheduler_specific_kwargs=options)
        yield (
            f"transformers.{name}",
            LENGTHS | options,
            "transformers",
            lambda create_peer=create_peer: create_peer(create_optimizer()),
        )

    # FederatedScope and PaddleOCR assemble these from their framework's schedulers.
    lambdas = {
        "warmup_step": lambda t: t / 100 if t < 100 else max(0.0, (COUNT - t) / (COUNT - 100)),
        "warmup_noam": lambda t: min(max(1, t) ** -0.5, max(1, t) * 100**-1.5),
    }
    for name, function in lambdas.items():
        create_peer = partial(create_torch_scheduler, "LambdaLR", {"lr_lambda": function})
        yield name, {"warmup_steps": 100, "total_steps": COUNT}, "torch LambdaLR", create_peer
    yield (
        "Polynomial",
        {"learning_rate": LR, "epochs": 10, "step_each_epoch": 100, "warmup_epoch": 1},
        "paddle LinearWarmup of PolynomialDecay",
        lambda: native.LinearWarmup(native.PolynomialDecay(LR, COUNT, 0.0), 100, 0.0, LR),
    )
    yield (
        "paddleocr.Cosine",
        {"learning_rate": LR},
        "paddle CosineAnnealingDecay",
        lambda: native.CosineAnnealingDecay(LR, COUNT),
    )


def time_calls(function, arguments):
    start = perf_counter()
    for argument in arguments:
        function(argument)
    return perf_counter() - start


def time_curve(schedule, steps, total=COUNT):
    curve = schedule.bind(schedules.Run(RunLength(total), lr=schedule.rate or LR))
    return sum(time_calls(at, steps) for at in (curve.at, *curve.params.values()))


def time_peer(create_peer):
    step = create_peer().step
    start = perf_counter()
    for _ in range(COUNT):
        step()
    return perf_counter() - start


def rows():
    warnings.filterwarnings("ignore", message=".*lr_scheduler.step.*")
    for name, arguments, peer, create_peer in list_cases():
        interval = {} if name.startswith("paddleocr.") else {"interval": "step"}
        job = partial(time_curve, schedules.get(name, **interval, **arguments), range(COUNT))
        yield compare(
            f"`{name}`, a step", job, peer, partial(time_peer, create_peer), count=COUNT, target=1.0, rounds=9
        )

    total = 2 * 10**9
    late = {
        "cosine": {},
        "exponential": {"gamma": 0.5, "every": "10%"},
        "restarts": {"period": "100 steps", "growth": 2},
        "repeat": {"schedule": {"type": "linear", "length": "100 steps"}},
        "StepLR": {"step_size": 5, "interval": "step"},
        "CosineAnnealingWarmRestarts": {"T_0": 100, "interval": "step"},
        "CyclicLR": {**TORCH["CyclicLR"], "interval": "step"},
        "paddle.NoamDecay": {"d_model": 512, "warmup_steps": 4, "interval": "step"},
        "transformers.cosine": {},
        "mmengine.PolyLR": {"by_epoch": False},
    }
    for name, arguments in late.items():
        late_job, early_job = (
            partial(time_curve, schedules.get(name, **arguments), [t] * 5000, total) for t in (10**9, 10)
        )
        yield compare(
            f"`{name}` at step 10^9", late_job, "itself at step 10", early_job, count=5000, target=1.25
        )


if __name__ == "__main__":
    show(rows())
