"""A resume with another epoch size keeps the position on every curve that derives from epochs."""

import json
import random
from itertools import pairwise
from typing import NamedTuple

import pytest
from hosts import every_host, rates, run

from epochend.callbacks import Checkpoint, LRScheduler
from epochend.core import schedules as S
from epochend.core.state.length_planner import DeclaredLength, LengthPlanner

EPOCHS = 4
SAMPLE_COUNT = 240


class Update(NamedTuple):
    step: int
    position: float
    factor: float


def simulate(schedule, batch_sizes, *, knows_remaining=True):
    """Train with `batch_sizes[n]` from the n-th sample on. Each change is a resume that skips by samples."""
    updates = []
    state = None
    sample = first_step = 0
    for start, end in pairwise([*batch_sizes, EPOCHS * SAMPLE_COUNT]):
        batch_size = batch_sizes[start]
        remaining = (SAMPLE_COUNT - sample % SAMPLE_COUNT) // batch_size if knows_remaining else None
        declared = DeclaredLength(
            EPOCHS, steps_per_epoch=SAMPLE_COUNT // batch_size, remaining_steps=remaining
        )
        planner = LengthPlanner(state)
        planner.declare(declared, sample // SAMPLE_COUNT, first_step, step=len(updates))
        while sample < end:
            curve_run = S.Run(planner.length, lr=1.0)
            curve_run.progress.epochs = sample // SAMPLE_COUNT
            curve = schedule.bind(curve_run)
            for _ in range(min(end - sample, SAMPLE_COUNT - sample % SAMPLE_COUNT) // batch_size):
                updates.append(Update(len(updates), sample / SAMPLE_COUNT, curve.at(len(updates))))
                sample += batch_size
            if sample % SAMPLE_COUNT == 0:
                planner.observe(sample // SAMPLE_COUNT - 1, first_step, len(updates) - first_step)
                first_step = len(updates)
        state = json.loads(json.dumps(planner.state_dict()))
    return updates


def draw_batch_sizes(generator):
    starts = sorted(generator.sample(range(12, EPOCHS * SAMPLE_COUNT, 12), generator.randint(1, 5)))
    return {0: 1} | {start: generator.choice([1, 2, 3, 4, 6, 12]) for start in starts}


EPOCH_SCHEDULES = [
    S.linear(),
    S.cosine(length="3 epochs", final=0.1),
    S.wsd(decay="25%"),
    S.wsd(decay="1.5 epochs", ease="1-sqrt"),
    S.one_cycle(),
    S.restarts("25%"),
    S.cyclic("1.5 epochs"),
    S.step("1 epoch", 0.5),
    S.step("12.5%", 0.5),
    S.multistep(["0.5 epochs", "75%"], 0.5),
    S.exponential(0.5, "30%"),
    S.repeat(S.linear(length="1 epoch")),
    S.repeat(S.linear(length="12.5%"), 5),
    S.sequence(S.ramp(0, 1, "1 epoch"), S.constant(length="25%"), S.cosine()),
    S.get("OneCycleLR", max_lr=1, interval="step"),
    S.get("warmup_step", warmup_ratio=0.25),
    S.get("Polynomial", learning_rate=1, warmup_epoch=1),
    S.convert("transformers", {"lr_scheduler_type": "cosine", "warmup_ratio": 0.3}),
    S.convert("paddleocr", {"name": "Cosine", "learning_rate": 1, "warmup_epoch": 1}),
    S.convert("paddleclas", {"name": "Step", "learning_rate": 1, "step_size": 1.5, "gamma": 0.5}),
    S.convert(
        "mmengine",
        [
            {"type": "LinearLR", "end": 1, "convert_to_iter_based": True},
            {"type": "CosineAnnealingLR", "begin": 1},
        ],
    ),
    S.convert("mmengine", {"type": "CosineAnnealingLR", "by_epoch": False, "eta_min": 0.1}),
]


@pytest.mark.parametrize("schedule", EPOCH_SCHEDULES, ids=lambda schedule: repr(schedule)[:60])
def test_factor_is_that_of_the_uninterrupted_run_at_the_same_sample(schedule):
    expected = [update.factor for update in simulate(schedule, {0: 1})]
    generator = random.Random(0)
    for _ in range(15):
        batch_sizes = draw_batch_sizes(generator)
        updates = simulate(schedule, batch_sizes)
        expected_factors = [expected[round(update.position * SAMPLE_COUNT)] for update in updates]
        assert [update.factor for update in updates] == pytest.approx(expected_factors, abs=1e-9), batch_sizes


def test_warmup_in_epochs_counts_the_samples_done_after_each_step():
    updates = simulate(S.constant(warmup="2 epochs"), {0: 2, 60: 12, 300: 4})
    expected = [min(1, following.position / 2) for following in updates[1:]]
    assert [update.factor for update in updates[:-1]] == pytest.approx(expected)


@pytest.mark.parametrize("resume_sample", [24, 480])
@pytest.mark.parametrize(
    ("schedule", "lead"),
    [(S.linear(warmup="20 steps"), 1), (S.get("transformers.linear", num_warmup_steps=20), 0)],
)
def test_warmup_in_steps_counts_real_steps_and_the_decay_follows_epochs(schedule, lead, resume_sample):
    updates = simulate(schedule, {0: 2, resume_sample: 6})
    start = updates[20].position
    expected = [
        (step + lead) / 20 if step < 20 else 1 - (position - start) / (EPOCHS - start)
        for step, position, _ in updates
    ]
    assert [update.factor for update in updates] == pytest.approx(expected)


@pytest.mark.parametrize(
    "schedule",
    [
        S.cosine(length="300 steps"),
        S.step("50 steps", 0.5),
        S.repeat(S.linear(length="7 steps")),
        S.get("CosineAnnealingLR", T_max=300, interval="step"),
    ],
    ids=repr,
)
def test_curve_in_steps_ignores_a_resize(schedule):
    factors = [update.factor for update in simulate(schedule, {0: 2, 300: 6, 720: 1})]
    assert factors == pytest.approx([schedule.at(step) for step in range(len(factors))])


@pytest.mark.parametrize(
    "schedule",
    [
        S.wsd(decay="40 steps"),
        S.get("transformers.warmup_stable_decay", num_decay_steps=40, decay_type="linear"),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    ("batch_sizes", "decay_sample"),
    [
        ({0: 2, 480: 6}, 960 - 40 * 6),
        ({0: 6, 840: 2}, 960 - 40 * 6),
        ({0: 2, 240: 6, 840: 1}, 960 - 40 * 6),
        ({0: 2, 840: 12}, 840),
    ],
)
def test_decay_in_steps_keeps_its_start_once_it_has_begun(schedule, batch_sizes, decay_sample):
    updates = simulate(schedule, batch_sizes)
    start = decay_sample / SAMPLE_COUNT
    expected = [min(1, (EPOCHS - update.position) / (EPOCHS - start)) for update in updates]
    assert [update.factor for update in updates] == pytest.approx(expected)


def test_decay_never_rises_when_the_host_does_not_report_the_remaining_steps():
    generator = random.Random(1)
    for _ in range(50):
        updates = simulate(S.linear(), draw_batch_sizes(generator), knows_remaining=False)
        assert all(earlier.factor >= later.factor > 0 for earlier, later in pairwise(updates))
        epoch_starts = [update for update in updates if update.position.is_integer()]
        assert [update.factor for update in epoch_starts] == pytest.approx([1, 0.75, 0.5, 0.25])


def resume_planner(first, second, epoch, first_step, step):
    planner = LengthPlanner()
    planner.declare(first, 0, 0, step=0)
    planner = LengthPlanner(planner.state_dict())
    planner.declare(DeclaredLength(), epoch, first_step, step=step)  # a host that learns its sizes later
    planner.declare(second, epoch, first_step, step=step)
    return planner


def test_resize_keeps_the_position_under_planned_size_changes():
    first = DeclaredLength(3, sizes=((0, 8), (2, 4)))
    planner = resume_planner(first, DeclaredLength(3, sizes=((0, 4), (2, 2))), 1, 8, 8)
    curve = S.linear().bind(S.Run(planner.length))
    assert [curve.at(step) for step in range(8, 14)] == pytest.approx(
        [1 - step / 20 for step in range(8, 20, 2)]
    )


def test_resize_in_a_loop_that_does_not_close_epochs():
    planner = resume_planner(
        DeclaredLength(4, steps_per_epoch=4), DeclaredLength(4, steps_per_epoch=8), 0, 0, 10
    )
    curve = S.linear().bind(S.Run(planner.length))
    assert planner.length.steps == 22
    assert [curve.at(step) for step in range(10, 22)] == pytest.approx(
        [1 - step / 32 for step in range(20, 32)]
    )


def test_reloaded_data_between_epochs_is_not_a_resize():
    reloaded = DeclaredLength(2, sizes=((0, 4),), reloads_data=True)
    assert not resume_planner(DeclaredLength(2, sizes=((0, 2),)), reloaded, 1, 2, 2).length.resizes
    assert resume_planner(DeclaredLength(2, sizes=((0, 2),)), reloaded, 0, 0, 1).length.resizes


def test_state_size_is_bounded_when_every_epoch_is_resized():
    state = None
    step = 0
    for epoch in range(200):
        size = 2 + epoch % 3
        planner = LengthPlanner(state)
        planner.declare(DeclaredLength(200, steps_per_epoch=size), epoch, step, step=step)
        assert S.linear().bind(S.Run(planner.length)).at(step) == pytest.approx(1 - epoch / 200)
        state = planner.state_dict()
        step += size
    assert len(state["stretches"]) <= 66 and len(state["resizes"]) <= 64


@every_host
@pytest.mark.parametrize("change", [{"batches": 8}, {"batches": 4, "accumulate": 2}])
def test_host_resumes_at_the_same_epoch_position(host, change):
    def create_callbacks():
        return [LRScheduler(S.linear(warmup="1 step")), Checkpoint("run")]

    run(host, create_callbacks(), epochs=4, batches=4, kill_at=9)
    job = run(host, create_callbacks(), epochs=4, resume=Checkpoint.latest("run"), **change)
    positions = [2 + step / job.steps_per_epoch for step in range(2 * job.steps_per_epoch)]
    assert job.moves == rates(0.1 * (4 - position) / 3.75 for position in positions)


@every_host
@pytest.mark.parametrize("kill_at", [6, 8])
@pytest.mark.parametrize("change", [{"batches": 8}, {"batches": 3}, {"batches": 4, "accumulate": 2}], ids=str)
def test_host_resumed_inside_an_epoch_never_raises_a_decaying_rate(host, change, kill_at):
    def create_callbacks():
        return [LRScheduler(S.linear()), Checkpoint("run", "1 step")]

    first = run(host, create_callbacks(), epochs=3, batches=4, kill_at=kill_at)
    second = run(host, create_callbacks(), epochs=3, resume=Checkpoint.latest("run"), **change)
    size = second.steps_per_epoch
    assert all(earlier > later for earlier, later in pairwise(first.moves + second.moves))
    assert second.moves[-size:] == rates(0.1 * (1 - step / size) / 3 for step in range(size))
