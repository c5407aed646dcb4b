"""paddle's names against the installed library, with random arguments and past their ends."""

import paddle
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from schedule_parity import (
    QUICK,
    STEPS,
    anneals,
    assert_same_values,
    count_defined_steps,
    counts,
    create_arguments,
    cyclic_options,
    flags,
    fractions,
    functions,
    sizes,
    small_rates,
)

from epochend.core import schedules as S

RATE = {"learning_rate": fractions}
PADDLE = {
    "NoamDecay": create_arguments({"d_model": sizes, "warmup_steps": sizes}, **RATE, last_epoch=counts),
    "PiecewiseDecay": create_arguments(
        {"boundaries": st.lists(counts, min_size=1, max_size=3), "values": st.lists(fractions, min_size=4)}
    ),
    "NaturalExpDecay": create_arguments({**RATE, "gamma": fractions}, last_epoch=counts),
    "InverseTimeDecay": create_arguments({**RATE, "gamma": fractions}, last_epoch=counts),
    "PolynomialDecay": create_arguments(
        {**RATE, "decay_steps": sizes}, end_lr=fractions, power=small_rates, cycle=flags
    ),
    "LinearWarmup": create_arguments(
        {**RATE, "warmup_steps": sizes, "start_lr": small_rates, "end_lr": st.just(0.5)}
    ),
    "ExponentialDecay": create_arguments({**RATE, "gamma": fractions}, last_epoch=counts),
    "MultiStepDecay": create_arguments({**RATE, "milestones": st.sets(counts).map(sorted)}, gamma=fractions),
    "StepDecay": create_arguments({**RATE, "step_size": sizes}, gamma=fractions, last_epoch=counts),
    "LambdaDecay": create_arguments({**RATE, "lr_lambda": functions}, last_epoch=counts),
    "MultiplicativeDecay": create_arguments({**RATE, "lr_lambda": functions}, last_epoch=counts),
    "CosineAnnealingDecay": create_arguments({**RATE, "T_max": sizes}, eta_min=fractions),
    "CosineAnnealingWarmRestarts": create_arguments(
        {**RATE, "T_0": sizes}, T_mult=st.integers(1, 3), eta_min=fractions
    ),
    "LinearLR": create_arguments(
        {**RATE, "total_steps": sizes}, start_factor=fractions, end_factor=fractions
    ),
    "OneCycleLR": create_arguments(
        {"max_learning_rate": fractions, "total_steps": st.integers(2, 40)},
        divide_factor=sizes,
        end_learning_rate=small_rates,
        phase_pct=small_rates,
        anneal_strategy=anneals,
        three_phase=flags,
    ),
    "CyclicLR": create_arguments(
        {"base_learning_rate": fractions, "max_learning_rate": fractions, "step_size_up": sizes},
        exp_gamma=fractions,
        **cyclic_options,
    ),
}


def record_paddle(create, steps=STEPS):
    try:
        scheduler = create()
        return [scheduler()] + [scheduler.step() or scheduler() for _ in range(steps - 1)]
    except ZeroDivisionError:
        assume(False)


@pytest.mark.parametrize("name", PADDLE)
@QUICK
@given(data=st.data())
def test_paddle(name, data):
    kwargs = data.draw(PADDLE[name])
    expected = record_paddle(
        lambda: getattr(paddle.optimizer.lr, name)(**kwargs), count_defined_steps(name, kwargs)
    )
    assert_same_values(S.get(f"paddle.{name}", interval="step", **kwargs), expected)


@QUICK
@given(st.sampled_from(["CosineAnnealingDecay", "PiecewiseDecay", "PolynomialDecay"]), sizes, st.data())
def test_paddle_warm_up_before_another_schedule(name, warmup, data):
    kwargs, native = data.draw(PADDLE[name]), paddle.optimizer.lr
    outer = {"warmup_steps": warmup, "start_lr": 0.01, "end_lr": 0.4}
    expected = record_paddle(lambda: native.LinearWarmup(getattr(native, name)(**kwargs), **outer))
    inner = {"type": f"paddle.{name}", **kwargs}
    assert_same_values(S.get("paddle.LinearWarmup", learning_rate=inner, interval="step", **outer), expected)


def test_every_step_based_scheduler_has_a_name():
    expected = {f"paddle.{name}" for name in paddle.optimizer.lr.__all__}
    assert expected - set(S.names()) == {"paddle.LRScheduler", "paddle.ReduceOnPlateau"}
