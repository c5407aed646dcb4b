"""The names of torch and transformers against the installed libraries, with random arguments."""

import random
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from schedule_parity import (
    LR,
    QUICK,
    STEPS,
    anneals,
    assert_same_values,
    count_defined_steps,
    counts,
    create_arguments,
    cyclic_options,
    eases,
    flags,
    fractions,
    functions,
    momentum_options,
    sizes,
    small_rates,
)
from torch.optim import lr_scheduler, swa_utils
from transformers import optimization

from epochend.core import schedules as S
from epochend.core.schedules.binding import bind_groups, get_peak_rates

TORCH = {
    "LambdaLR": create_arguments({"lr_lambda": functions}),
    "MultiplicativeLR": create_arguments({"lr_lambda": functions}),
    "StepLR": create_arguments({"step_size": sizes}, gamma=fractions),
    "MultiStepLR": create_arguments({"milestones": st.lists(counts, max_size=4)}, gamma=fractions),
    "ConstantLR": create_arguments(factor=fractions, total_iters=counts),
    "LinearLR": create_arguments(start_factor=fractions, end_factor=fractions, total_iters=counts),
    "ExponentialLR": create_arguments({"gamma": st.floats(0.1, 1.1)}),
    "PolynomialLR": create_arguments(total_iters=counts, power=st.integers(0, 8).map(lambda n: n / 2)),
    "CosineAnnealingLR": create_arguments({"T_max": sizes}, eta_min=small_rates),
    "CosineAnnealingWarmRestarts": create_arguments(
        {"T_0": sizes}, T_mult=st.integers(1, 3), eta_min=small_rates
    ),
    "SWALR": create_arguments({"swa_lr": fractions}, anneal_epochs=counts, anneal_strategy=anneals),
    "CyclicLR": create_arguments(
        {"base_lr": fractions, "max_lr": fractions, "step_size_up": sizes},
        gamma=fractions,
        **cyclic_options,
        **momentum_options,
    ),
    "OneCycleLR": create_arguments(
        {"max_lr": fractions, "total_steps": st.integers(2, 40)},
        pct_start=fractions,
        anneal_strategy=anneals,
        div_factor=sizes,
        final_div_factor=sizes,
        three_phase=flags,
        **momentum_options,
    ),
}
LENGTHS = {"num_warmup_steps": counts, "num_training_steps": st.integers(1, 40)}
half_integers = st.integers(1, 8).map(lambda n: n / 2)
TRANSFORMERS = {
    "constant": create_arguments(),
    "constant_with_warmup": create_arguments(LENGTHS),
    "linear": create_arguments(LENGTHS),
    "cosine": create_arguments(LENGTHS, num_cycles=half_integers),
    "cosine_with_restarts": create_arguments(LENGTHS, num_cycles=half_integers),
    "polynomial": create_arguments(LENGTHS, lr_end=small_rates, power=half_integers),
    "inverse_sqrt": create_arguments(LENGTHS, timescale=sizes),
    "cosine_with_min_lr": create_arguments({**LENGTHS, "min_lr": small_rates}, num_cycles=half_integers),
    "cosine_warmup_with_min_lr": create_arguments(
        {**LENGTHS, "min_lr_rate": fractions}, num_cycles=half_integers, warmup_lr_rate=fractions
    ),
    "warmup_stable_decay": create_arguments(
        {**LENGTHS, "num_decay_steps": counts},
        num_stable_steps=counts,
        warmup_type=eases,
        decay_type=eases,
        min_lr_ratio=fractions,
        num_cycles=half_integers,
    ),
}


def record_torch(create, steps=STEPS):
    """The rates and momentum_options that a torch scheduler sets."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR, momentum=0.5)
    rates = []
    momentum = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            scheduler = create(optimizer)
            for step in range(steps):
                if step:
                    scheduler.step()
                rates.append(optimizer.param_groups[0]["lr"])
                momentum.append(optimizer.param_groups[0]["momentum"])
        except ZeroDivisionError:
            assume(False)
    return rates, momentum


def get_torch_class(name):
    return getattr(swa_utils if name == "SWALR" else lr_scheduler, name)


@pytest.mark.parametrize("name", TORCH)
@QUICK
@given(data=st.data())
def test_torch(name, data):
    kwargs = data.draw(TORCH[name])
    expected = record_torch(
        lambda optimizer: get_torch_class(name)(optimizer, **kwargs), count_defined_steps(name, kwargs)
    )
    assert_same_values(S.get(name, interval="step", **kwargs), *expected)


def create_scheduler_lists(names):
    one = st.sampled_from(names).flatmap(lambda name: st.tuples(st.just(name), TORCH[name]))
    return st.lists(one, min_size=1, max_size=3)


MULTIPLYING_NAMES = ["StepLR", "MultiStepLR", "ExponentialLR", "ConstantLR", "LinearLR", "PolynomialLR"]


@settings(QUICK, max_examples=100)
@given(
    create_scheduler_lists(
        [*MULTIPLYING_NAMES, "LambdaLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts"]
    ),
    st.data(),
)
def test_torch_sequential(phases, data):
    assume(all(kwargs.get("total_iters", 1) for _, kwargs in phases))
    milestones = sorted(data.draw(st.sets(sizes, min_size=len(phases) - 1, max_size=len(phases) - 1)))

    def create(optimizer):
        schedulers = [get_torch_class(name)(optimizer, **kwargs) for name, kwargs in phases]
        return lr_scheduler.SequentialLR(optimizer, schedulers, milestones)

    configs = [{"type": name, **kwargs} for name, kwargs in phases]
    assert_same_values(
        S.get("SequentialLR", schedulers=configs, milestones=milestones, interval="step"),
        *record_torch(create),
    )


@QUICK
@given(create_scheduler_lists([*MULTIPLYING_NAMES, "MultiplicativeLR"]))
def test_torch_chained(factors):
    factors = [*factors, ("CosineAnnealingLR", {"T_max": STEPS})]
    expected = record_torch(
        lambda opt: lr_scheduler.ChainedScheduler(
            [get_torch_class(name)(opt, **kwargs) for name, kwargs in factors]
        )
    )
    configs = [{"type": name, **kwargs} for name, kwargs in factors]
    assert_same_values(S.get("ChainedScheduler", schedulers=configs, interval="step"), *expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
@QUICK
@given(data=st.data())
def test_transformers(name, data):
    kwargs = data.draw(TRANSFORMERS[name])
    lengths = {key: kwargs[key] for key in LENGTHS if key in kwargs}
    lengths["scheduler_specific_kwargs"] = {key: value for key, value in kwargs.items() if key not in LENGTHS}
    expected = record_torch(lambda optimizer: optimization.get_scheduler(name, optimizer, **lengths))
    assert S.get(f"transformers.{name}", **lengths) == S.get(f"transformers.{name}", **kwargs)
    assert_same_values(S.get(f"transformers.{name}", **kwargs), *expected)


def test_every_step_based_scheduler_has_a_name():
    expected = {
        *lr_scheduler.__all__,
        *(f"transformers.{kind.value}" for kind in optimization.SchedulerType),
    }
    bases = {"LRScheduler"}
    by_metric = {name for name in expected if "plateau" in name.lower() or "greedy" in name}
    assert expected - set(S.names()) == bases | by_metric


def test_running_product_is_order_independent_and_calls_each_step_once():
    calls = []
    schedule = S.get("MultiplicativeLR", lr_lambda=lambda t: calls.append(t) or t / (t + 1), interval="step")
    at = schedule.bind(S.Run()).at
    assert [at(t) for t in (2000, 2001, 2001, 2000)] == pytest.approx(
        [1 / 2001, 1 / 2002, 1 / 2002, 1 / 2001]
    )
    assert calls == list(range(1, 2002))
    steps = random.Random(0).sample(range(3000), 100)
    assert [at(t) for t in steps] == pytest.approx([1 / (t + 1) for t in steps])


def test_one_cycle_spans_the_run_and_holds_where_torch_raises():
    schedule = S.get("OneCycleLR", max_lr=1, interval="step")
    assert schedule.values(10) == S.get("OneCycleLR", max_lr=1, total_steps=10, interval="step").values()
    assert schedule.at(50, 10) == pytest.approx(1 / 25 / 1e4)


GROUP_RATES = (0.3, 0.5, 0.3)
PER_GROUP_ARGUMENTS = {
    "lr_lambda": functions,
    **dict.fromkeys(("swa_lr", "base_lr", "max_lr", "base_momentum", "max_momentum"), fractions),
}


def assert_same_groups(schedule, create_scheduler, step_count):
    optimizer = torch.optim.SGD(
        [{"params": [torch.zeros(1)], "lr": rate} for rate in GROUP_RATES], momentum=0.5
    )
    peaks = get_peak_rates(schedule, list(GROUP_RATES))
    curves = {
        index: curve
        for curve, indices in bind_groups(schedule, S.Run(), peaks)
        for index in indices or range(len(peaks))
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            scheduler = create_scheduler(optimizer)
            for step in range(step_count):
                for index, group in enumerate(optimizer.param_groups):
                    momentum = curves[index].params.get("momentum", lambda _: 0.5)(step)
                    actual = (peaks[index] * curves[index].at(step), momentum)
                    assert actual == pytest.approx((group["lr"], group["momentum"]), rel=1e-9, abs=1e-15)
                scheduler.step()
        except ZeroDivisionError:
            assume(False)


@pytest.mark.parametrize("name", TORCH)
@settings(QUICK, max_examples=10)
@given(data=st.data())
def test_torch_with_unequal_groups_and_per_group_lists(name, data):
    kwargs = data.draw(TORCH[name])
    for key in sorted(kwargs.keys() & PER_GROUP_ARGUMENTS):
        if data.draw(flags):
            kwargs[key] = [data.draw(PER_GROUP_ARGUMENTS[key]) for _ in GROUP_RATES]
    schedule = S.get(name, interval="step", **kwargs)
    assert_same_groups(
        schedule,
        lambda optimizer: get_torch_class(name)(optimizer, **kwargs),
        kwargs.get("total_steps", STEPS),
    )


def test_nested_eta_min_is_absolute_for_each_group():
    phases = [("LinearLR", {"total_iters": 3}), ("CosineAnnealingLR", {"T_max": 9, "eta_min": 0.1})]
    configs = [{"type": name, **kwargs} for name, kwargs in phases]

    def create(optimizer):
        schedulers = [get_torch_class(name)(optimizer, **kwargs) for name, kwargs in phases]
        return lr_scheduler.SequentialLR(optimizer, schedulers, [3])

    schedule = S.get("SequentialLR", schedulers=configs, milestones=[3], interval="step")
    assert_same_groups(schedule * 1.0, create, 14)
