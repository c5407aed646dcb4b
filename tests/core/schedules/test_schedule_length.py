"""A run's length in tokens, samples or time, a delayed start, and curves that end at 0."""

import pytest

from epochend.core import schedules as S
from epochend.core.durations import Duration
from epochend.core.schedules.binding import bind_schedule
from epochend.core.state.length_planner import DeclaredLength, LengthPlanner
from epochend.core.units.progress import Progress
from epochend.core.units.run_length import RunLength


@pytest.mark.parametrize("clock", ["tokens", "samples", "seconds"])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (S.linear(), [1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]),
        (S.linear(warmup="50%"), [0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25]),
        (S.linear(warmup="4 steps"), [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
        (S.wsd(decay="25%"), [1, 1, 1, 1, 1, 1, 1, 0.5]),
        (S.step("50%", 0.5), [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]),
        (S.multistep(["25%", "75%"], 0.5), [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (S.repeat(S.linear(length="25%")), [1, 0.5] * 4),
        (S.sequence(S.constant(2, length="50%"), S.linear()), [2, 2, 2, 2, 1, 0.75, 0.5, 0.25]),
    ],
    ids=lambda value: repr(value) if isinstance(value, S.Schedule) else "",
)
def test_percentages_and_default_length_refer_to_the_run_duration(schedule, expected, clock):
    values = schedule.values(steps=1000, length=f"80 {clock}", **{f"{clock}_per_step": 10})
    assert values == pytest.approx(expected)


def test_open_ended_preset_does_not_read_the_run_duration_clock():
    run = S.Run(RunLength(duration=Duration(80, "tokens")))
    assert not S.constant(warmup="2 steps").bind(run).clocks


def test_step_counter_cannot_span_a_run_duration():
    with pytest.raises(ValueError, match=r"num_training_steps=.*length='80 tokens'"):
        S.get("transformers.linear").bind(S.Run(RunLength(1000, duration=Duration(80, "tokens"))))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (None, DeclaredLength(5, 50)),
        ("20 steps", DeclaredLength(5, 20)),
        ("90 steps", DeclaredLength(5, 50)),
        ("3 epochs", DeclaredLength(3, 50)),
        ("2 min", DeclaredLength(5, 50, duration=Duration(120, "seconds"))),
    ],
)
def test_with_length_applies_the_earlier_limit(length, expected):
    assert DeclaredLength(5, 50).with_length(length) == expected


@pytest.mark.parametrize("length", ["50%", "0 tokens", "1.5 epochs", 100])
def test_with_length_rejects(length):
    with pytest.raises(ValueError, match="length must") as caught:
        DeclaredLength().with_length(length)
    assert caught.value.parameter == "length"


def test_changed_run_duration_is_reported_on_resume():
    def create_planner(length, saved=None):
        planner = LengthPlanner(saved)
        planner.declare(DeclaredLength().with_length(length), 0, 0, step=0)
        return planner

    saved = create_planner("1k tokens").state_dict()
    assert create_planner("1000 tokens", saved).changes(saved) == []
    assert "from 1000 tokens to 2000 tokens" in create_planner("2k tokens", saved).changes(saved)[0]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (S.linear(), [1, 1, 1, 0.75, 0.5, 0.25]),
        (S.linear(warmup="50%"), [0.5, 0.5, 0.5, 1, 1, 0.5]),
        (S.linear(length="2 epochs"), [1, 1, 1, 0.75, 0.5, 0.25]),
        (S.get("transformers.linear"), [1, 1, 1, 0.75, 0.5, 0.25]),
        (S.get("StepLR", step_size=1, gamma=0.5, interval="epoch"), [1, 1, 1, 0.5, 0.5, 0.5]),
    ],
)
def test_delayed_start_spans_the_remaining_steps(schedule, expected):
    run = S.Run(RunLength.from_epoch_size(epochs=2, steps_per_epoch=3), start_step=2)
    curve = bind_schedule(schedule, run)
    values = []
    for step in range(6):
        run.progress.epochs = step // 3
        values.append(curve.at(step))
    assert values == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "zero_from"),
    [
        (S.cosine(warmup="2 steps", length="6 steps"), 6),
        (S.cosine(length="6 steps", final=0.1), None),
        (S.wsd(decay="2 steps", length="6 steps"), 6),
        (S.linear(length="6 steps") * S.restarts("4 steps"), 6),
        (S.sequence(S.linear(length="3 steps"), S.constant()), None),
        (S.sequence(S.constant(length="3 steps"), S.constant(0)), 3),
        (S.repeat(S.linear(length="3 steps"), 2), 6),
        (S.repeat(S.ramp(0, 1, "3 steps")), None),
        (S.get("transformers.linear", num_warmup_steps=2, num_training_steps=6), 6),
        (S.get("CosineAnnealingLR", T_max=6, interval="step"), None),
        (S.get("ChainedScheduler", schedulers=[{"type": "PolynomialLR"}], interval="step"), 5),
        (S.convert("mmengine", {"type": "PolyLR", "by_epoch": False, "end": 7}), 6),
    ],
    ids=repr,
)
def test_zero_from_is_the_first_step_of_a_permanent_zero(schedule, zero_from):
    curve = schedule.bind(S.Run())
    assert curve.zero_from == zero_from
    assert [step for step in range(10) if curve.stays_zero(step)] == list(range(zero_from or 10, 10))


def test_stays_zero_follows_a_live_clock():
    progress = Progress()
    curve = S.linear(warmup="10 tokens", length="30 tokens").bind(S.Run(progress=progress))
    observed = []
    for step in range(5):
        progress.steps = step
        progress.tokens = 10 * step
        observed.append(curve.stays_zero(step))
    assert curve.zero_from is None
    assert observed == [False, False, False, True, True]
