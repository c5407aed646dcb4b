"""Each preset against its formula, in every unit."""

import math

import pytest

from epochend.core import schedules as S
from epochend.core.units.epoch_ranges import EpochRange
from epochend.core.units.progress import Progress
from epochend.core.units.run_length import RunLength

ROOT = math.sqrt(0.5)

TABLE = [
    (S.constant(), [1, 1, 1]),
    (S.constant(0.5, warmup="2 steps"), [0.25, 0.5, 0.5]),
    (S.linear(), [1, 0.75, 0.5, 0.25]),
    (S.linear(warmup="2 steps", final=0.2), [0.5, 1, 1, 0.8, 0.6, 0.4]),
    (S.linear(length="2 steps"), [1, 0.5, 0, 0]),
    (S.cosine(), [1, (1 + ROOT) / 2, 0.5, (1 - ROOT) / 2]),
    (S.cosine(warmup="50%", final=0.5), [0.5, 1, 1, 0.75]),
    (S.cosine(warmup="100%"), [0.5, 1]),
    (S.polynomial(2), [1, 9 / 16, 4 / 16, 1 / 16]),
    (S.wsd(warmup="2 steps", decay="4 steps"), [0.5, 1, 1, 1, 0.75, 0.5, 0.25]),
    (S.wsd(decay="4 steps", ease="cosine"), [1, 1, (1 + ROOT) / 2, 0.5, (1 - ROOT) / 2]),
    (S.wsd(decay="4 steps", ease="1-sqrt", length="5 steps"), [1, 1, 0.5, 1 - ROOT, 1 - 0.75**0.5, 0]),
    (S.wsd(decay="0 steps"), [1, 1]),
    (S.one_cycle(rise=0.5, initial=0.2), [0.2, 0.6, 1, 0.5]),
    (S.one_cycle(warmup="2 steps"), [0.5, 1, 1, 0.5]),
    (S.restarts("2 steps"), [1, 0.5, 1, 0.5]),
    (S.restarts("2 steps", gamma=0.5, length="4 steps"), [1, 0.5, 0.5, 0.25, 0, 0]),
    (S.restarts("1 step", growth=2, warmup="1 step"), [1, 1, 1, 0.5, 1, (1 + ROOT) / 2, 0.5]),
    (S.cyclic("4 steps", low=0.2, gamma=0.5), [0.2, 0.6, 1, 0.6, 0.2, 0.4, 0.6]),
    (S.cyclic("4 steps", low=0.2, warmup="2 steps"), [0.5, 1, 1, 0.6, 0.2, 0.6, 1]),
    (S.step("2 steps", 0.5), [1, 1, 0.5, 0.5, 0.25]),
    (S.step("3 steps", 0.5, warmup="2 steps"), [0.5, 1, 1, 0.5]),
    (S.step("2 steps", 0.5, length="4 steps"), [1, 1, 0.5, 0.5, 0.5, 0.5, 0.5]),
    (S.multistep(["1 step", "50%"], 0.5), [1, 0.5, 0.5, 0.25, 0.25, 0.25]),
    (S.multistep([]), [1, 1]),
    (S.exponential(0.25, "2 steps", warmup="1 step"), [1, 1, 0.5, 0.25]),
    (S.inverse_time(1, "2 steps", length="2 steps"), [1, 2 / 3, 0.5, 0.5]),
    (S.inverse_sqrt(warmup="2 steps"), [0.5, 1, 1, (2 / 3) ** 0.5, ROOT]),
    (S.ramp(0.04, 0.4, "2 steps", ease="cosine"), [0.04, 0.22, 0.4, 0.4]),
    (S.from_function(lambda t: t, "3 steps"), [0, 1, 2, 2]),
]


@pytest.mark.parametrize(("schedule", "expected"), TABLE, ids=[repr(row[0]) for row in TABLE])
def test_values(schedule, expected):
    assert schedule.values(len(expected)) == pytest.approx(expected, abs=1e-12)


def test_min_lr_is_the_last_factor_as_a_rate():
    assert S.linear(min_lr=0.02, length="2 steps").values(3, lr=0.1) == pytest.approx([0.1, 0.06, 0.02])


def test_a_schedule_with_a_length_is_evaluated_over_it():
    assert S.linear(length="4 steps").values() == [1, 0.75, 0.5, 0.25]
    assert S.linear(length="8 tokens").values(tokens_per_step=4) == [1, 0.5]
    assert S.linear().at(10**9, 4 * 10**9) == 0.75


@pytest.mark.parametrize("clock", ["tokens", "samples", "seconds"])
def test_other_clocks_are_read_before_the_step(clock):
    schedule = S.linear(warmup=f"20 {clock}", length=f"60 {clock}")
    assert schedule.values(8, **{f"{clock}_per_step": 10}) == [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0]
    assert schedule.bind(S.Run()).clocks == {clock}


def test_a_warm_up_may_have_another_unit_than_the_length():
    by_tokens = S.linear(warmup="2 steps", length="60 tokens").values(7, tokens_per_step=10)
    assert by_tokens == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]
    assert S.linear(warmup="15 tokens").values(6, tokens_per_step=10) == [0, 2 / 3, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    "schedule",
    [
        S.step("2 epochs", 0.5),
        S.multistep(["2 epochs", "4 epochs"], 0.5),
        S.get("StepLR", step_size=2, gamma=0.5, interval="epoch"),
        S.sequence(S.constant(length="2 epochs"), 0.5 * S.step("2 epochs", 0.5)),
    ],
    ids=repr,
)
def test_step_decays_count_epochs_of_unknown_length(schedule):
    progress, observed = Progress(), []
    curve = schedule.bind(S.Run(RunLength.from_epoch_size(epochs=5), progress))
    for size in (3, 1, 2, 4, 1):
        observed.append({curve.at(progress.steps + done) for done in range(size)})
        progress.steps += size
        progress.epochs += 1
    assert observed == [{1}, {1}, {0.5}, {0.5}, {0.25}]
    assert curve.clocks == {"epochs"}


def test_periods_in_epochs_follow_epochs_that_change_length():
    run = S.Run(RunLength.from_epoch_ranges(None, 3, (EpochRange(0, 0, 4), EpochRange(1, 4, 2))))
    assert [S.restarts("1 epoch").bind(run).at(t) for t in (0, 2, 4, 5, 6, 7)] == pytest.approx([1, 0.5] * 3)
    assert [S.wsd(decay="1 epoch").bind(run).at(t) for t in (5, 6, 7, 8)] == [1, 1, 0.5, 0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"rise": 0.5}, [0.9, 0.8, 0.7, 0.8, 0.9]), ({"warmup": "2 steps"}, [0.8, 0.7, 0.7, 0.8, 0.9])],
)
def test_one_cycle_moves_momentum_against_the_rate(arguments, expected):
    curve = S.one_cycle(momentum=(0.9, 0.7), **arguments).bind(S.Run(RunLength(4)))
    assert [curve.params["momentum"](t) for t in range(5)] == pytest.approx(expected)


def test_phases_are_named_with_their_first_steps():
    curve = S.wsd(warmup="10%", decay="20%").bind(S.Run(RunLength(100)))
    assert curve.phases == ((0, "warm-up"), (10, "stable"), (80, "decay"))
    assert not curve.clocks


def test_percentages_that_round_past_the_run_still_fit():
    assert S.wsd(warmup="10%", decay="90%").values(15)[:3] == [0.5, 1, 1]
    assert S.wsd(warmup="5%").values(1) == [1]


def test_schedule_renders_as_png():
    assert S.cosine(warmup="5 epochs")._repr_png_().startswith(b"\x89PNG")
    assert S.cosine(length="1B tokens")._repr_png_() is None
