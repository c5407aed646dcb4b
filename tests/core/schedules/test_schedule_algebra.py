"""Composition, and the invariants of every schedule."""

import copy
import json
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epochend.core import schedules as S
from epochend.core.units.progress import Progress
from epochend.core.units.run_length import RunLength

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=80)
fractions = st.floats(0, 1)


@st.composite
def draw_preset(draw):
    """A preset and its length in steps."""
    size = draw(st.integers(0, 9))
    warmup, period = draw(st.integers(0, size)), f"{draw(st.integers(1, 5))} steps"
    fraction, common = draw(fractions), {"warmup": f"{warmup} steps", "length": f"{size} steps"}
    options = [
        S.constant(fraction, **common),
        S.linear(final=fraction, **common),
        S.cosine(final=fraction, **common),
        S.polynomial(0.1 + fraction, **common),
        S.wsd(decay=f"{(size - warmup) // 2} steps", ease="1-sqrt", **common),
        S.one_cycle(rise=fraction, **common),
        S.restarts(period, growth=1 + fraction, **common),
        S.cyclic(period, low=fraction, **common),
        S.step(period, fraction, **common),
        S.multistep([period], fraction, **common),
        S.exponential(fraction, period, **common),
        S.inverse_time(fraction, period, **common),
        S.inverse_sqrt(period, **common),
        S.ramp(fraction, 1 - fraction, f"{size} steps"),
    ]
    return options[draw(st.integers(0, len(options) - 1))], size


def create_sequence(parts):
    return S.sequence(*(part for part, _ in parts)), sum(size for _, size in parts)


trees = st.recursive(
    draw_preset(),
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(create_sequence),
        st.builds(lambda part, times: (S.repeat(part[0], times), part[1] * times), parts, st.integers(1, 3)),
        st.builds(lambda a, b: (a[0] * b[0], max(a[1], b[1])), parts, parts),
    ),
    max_leaves=5,
)


def evaluate_steps(schedule, steps):
    return list(map(schedule.bind(S.Run()).at, steps))


@QUICK
@given(trees)
def test_factors_are_finite_floats_and_held_past_the_end(tree):
    schedule, size = tree
    values = evaluate_steps(schedule, [*range(size + 1), size + 1, 10**9])
    assert all(type(value) is float and 0 <= value < math.inf for value in values)
    assert values[-1] == values[-2] == values[-3]


@QUICK
@given(st.lists(trees, min_size=1, max_size=3), st.integers(1, 3))
def test_each_phase_runs_on_its_own_clock_however_it_is_nested(parts, times):
    expected = [value for part, size in parts for value in evaluate_steps(part, range(size))] * times
    whole = S.repeat(create_sequence(parts)[0], times)
    assert evaluate_steps(whole, range(len(expected))) == pytest.approx(expected, abs=1e-12)


@QUICK
@given(trees)
def test_round_trips(tree):
    schedule, size = tree
    copies = [
        S.from_config(json.loads(json.dumps(schedule.to_config()))),
        pickle.loads(pickle.dumps(schedule)),
        copy.copy(schedule),
        eval(repr(schedule), vars(S)),
    ]
    for other in copies:
        assert (other, hash(other), repr(other)) == (schedule, hash(schedule), repr(schedule))
        assert evaluate_steps(other, range(size)) == evaluate_steps(schedule, range(size))


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "polynomial", "wsd", "one_cycle"])
@pytest.mark.parametrize("warmup", ["1%", "100%", "1 step", "1 epoch"])
def test_a_run_of_one_step_makes_its_update(name, warmup):
    assert S.get(name, warmup=warmup).values(epochs=1, steps_per_epoch=1) == [1]


def test_a_percentage_is_of_the_run_in_any_phase():
    schedule = S.sequence(S.constant(0.1, length="50%"), S.linear(warmup="25%"))
    assert schedule.values(8) == [0.1, 0.1, 0.1, 0.1, 0.5, 1, 1, 0.5]


def test_products_and_numbers():
    assert (S.linear() * S.step("2 steps", 0.5) * 2).values(4) == [2, 1.5, 0.5, 0.25]
    assert (S.linear() * S.constant(warmup="20 tokens")).values(4, tokens_per_step=10) == [
        0,
        0.375,
        0.5,
        0.25,
    ]


def test_phases_in_mixed_units_start_where_the_last_ended_and_resume_there():
    schedule = S.sequence(
        S.constant(2, length="2 steps"), S.linear(length="40 tokens"), S.ramp(3, 5, "2 steps")
    )
    progress, observed = Progress(), []
    for tokens in (100, 7, 10, 20, 10, 500, 1, 1):
        progress = copy.deepcopy(progress)
        observed.append(schedule.bind(S.Run(progress=progress, resumed=True)).at(progress.steps))
        progress.steps += 1
        progress.tokens += tokens
    assert observed == [2, 2, 1, 0.75, 0.25, 3, 4, 5]


def test_repeat_in_tokens_and_in_epochs():
    after_steps = S.sequence(S.constant(3, length="1 step"), S.repeat(S.linear(length="20 tokens")))
    assert after_steps.values(5, tokens_per_step=10) == [3, 1, 0.5, 1, 0.5]
    step_decay = S.repeat(S.step("1 epoch", 0.5, length="2 epochs"))
    assert step_decay.values(epochs=3, steps_per_epoch=2) == [1, 1, 0.5, 0.5, 1, 1]


def test_momentum_is_held_through_phases_that_do_not_set_it():
    cycle = S.one_cycle(rise=0.5, momentum=(0.9, 0.7), length="2 steps")
    curve = S.sequence(S.constant(length="1 step"), cycle, S.constant()).bind(S.Run())
    assert [curve.params["momentum"](t) for t in range(5)] == pytest.approx([0.9, 0.9, 0.7, 0.9, 0.9])


def test_other_libraries_names_compose_with_presets():
    warm = S.get("LinearLR", start_factor=0.5, total_iters=1, interval="epoch")
    assert S.sequence(warm, S.linear()).values(epochs=2, steps_per_epoch=2) == [0.5, 0.5, 1, 0.5]
    rest = S.sequence(S.constant(length="1 step"), S.get("transformers.linear"))
    assert rest.values(3) == [1, 1, 0.5]
    assert (S.get("Polynomial", learning_rate=0.4) * S.constant(0.5)).values(2, lr=9) == [0.2, 0.1]


def test_a_subclass_composes():
    class Halving(S.Schedule):
        def bind(self, run):
            return S.Curve(lambda step: 0.5**step)

    assert S.sequence(S.constant(3, length="1 step"), Halving() * 2).values(3) == [3, 2, 1]


def test_schedules_are_immutable_values():
    schedule = S.cosine(warmup="5%")
    assert schedule == S.cosine(warmup="5 percent", final=None) != S.cosine(warmup="6%")
    assert S.wsd(decay="10 %") == S.wsd()
    assert repr(schedule * S.from_function(math.sqrt)) == "cosine(warmup='5%') * from_function(sqrt)"
    with pytest.raises(AttributeError, match="immutable"):
        schedule.arguments = {}


@pytest.mark.parametrize("schedule", [S.constant(warmup="9 steps"), S.step("9 steps"), S.restarts("9 steps")])
def test_open_ended_presets_need_no_length(schedule):
    assert schedule.bind(S.Run(RunLength())).at(8) == schedule.at(8, 100)


TABLE = [1.0, 0.5, 2.0]


@pytest.mark.parametrize(
    "schedule",
    [S.from_function(TABLE.__getitem__), S.get("LambdaLR", lr_lambda=TABLE.__getitem__, interval="step")],
)
def test_function_is_not_called_past_the_run(schedule):
    assert [schedule.at(t, 3) for t in range(5)] == [*TABLE, 2, 2]


def test_last_epoch_moves_the_end_of_the_run_for_nested_schedules():
    phases = [{"type": "ConstantLR"}, {"type": "LambdaLR", "lr_lambda": float}]
    schedule = S.get("SequentialLR", schedulers=phases, milestones=[1], last_epoch=4, interval="step")
    assert schedule.values(3) == [4, 5, 6]
