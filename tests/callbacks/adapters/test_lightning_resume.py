"""A resume from every file that Lightning's own ModelCheckpoint writes."""

from pathlib import Path

import pytest
import reference_job
import torch
from host_lightning import Module, lightning_fit, trainer
from hosts import Job, Recorder, rates
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader

from epochend.callbacks import Checkpoint, History, LightningCallback, LRScheduler, ReduceOnPlateau
from epochend.core import UPDATE, schedules

KINDS = {
    "epoch end": {"save_on_train_epoch_end": True},
    "validation end": {"save_on_train_epoch_end": False},
    "step": {"every_n_train_steps": 1},
}


def assert_resumes_from_every_file(settings, callbacks, kind, module=Module, others=list, **options):
    """Each resume must give the remaining moves and events. Returns the uninterrupted job."""
    uninterrupted = Job(**settings)
    events = Recorder()
    saver = ModelCheckpoint("files", save_top_k=-1, **KINDS[kind])
    lightning_fit(
        uninterrupted,
        [LightningCallback([*callbacks(), events]), saver, *others()],
        module(uninterrupted),
        **options,
    )
    files = sorted(Path("files").iterdir())
    assert len(files) >= 3
    for path in files:
        job = Job(**settings, resume=path)
        resumed_events = Recorder()
        lightning_fit(
            job, [LightningCallback([*callbacks(), resumed_events]), *others()], module(job), **options
        )
        done = torch.load(path, weights_only=True)["global_step"]
        assert job.moves == rates(uninterrupted.moves[done:]), path.name
        assert job.weight == uninterrupted.weight
        if job.moves:
            assert resumed_events.events[1:] == events.events[1 - len(resumed_events.events) :], path.name
    return uninterrupted


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [{}, {"epochs": None, "steps": 29}], ids=["max_epochs", "max_steps"])
def test_the_reference_job(kind, limit):
    uninterrupted = assert_resumes_from_every_file(
        {**reference_job.JOB, **limit}, reference_job.callbacks, kind
    )
    assert uninterrupted.moves == rates(reference_job.expected(limit.get("steps", 30)))


def create_callbacks():
    return [
        LRScheduler(schedules.linear()),
        LRScheduler(lambda lr, epoch: UPDATE(lr * 0.9)),
        ReduceOnPlateau("val_loss", 0.5, 1),
    ]


@pytest.mark.parametrize("kind", ["validation end", "step"])
@pytest.mark.parametrize(
    "interval",
    [
        {"val_check_interval": 2},
        {"val_check_interval": 3},
        {"val_check_interval": 5, "check_val_every_n_epoch": None},
        {"check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_any_interval_of_validation(kind, interval):
    size = (
        {"epochs": 6, "batches": 3}
        if interval == {"check_val_every_n_epoch": 2}
        else {"epochs": 3, "batches": 6}
    )
    uninterrupted = assert_resumes_from_every_file(
        {**size, "accumulate": 2, "val": lambda done: 1.0}, create_callbacks, kind, **interval
    )
    assert uninterrupted.moves[-1] < 0.1 / len(uninterrupted.moves) * 0.5


@pytest.mark.parametrize("kind", ["epoch end", "step"])
@pytest.mark.parametrize("limit", [{}, {"epochs": None, "steps": 7}], ids=["max_epochs", "max_steps"])
def test_with_no_validation(kind, limit):
    uninterrupted = assert_resumes_from_every_file(
        {"batches": 2, **limit}, lambda: create_callbacks()[:2], kind
    )
    total = limit.get("steps", 8)
    assert uninterrupted.moves == rates(
        0.1 * 0.9 ** (step // 2) * (1 - step / total) for step in range(total)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_metric_from_the_modules_epoch_end(kind):
    class LogsAtEpochEnd(Module):
        def on_train_epoch_end(self):
            self.log("late_loss", 1.0)

    job = {"batches": 2, "val": float}
    uninterrupted = assert_resumes_from_every_file(
        job, lambda: [ReduceOnPlateau("late_loss", 0.5, 1)], kind, LogsAtEpochEnd
    )
    assert uninterrupted.moves == rates([0.1] * 4 + [0.05] * 2 + [0.025] * 2)


def test_changing_accumulation():
    def others():
        return [GradientAccumulationScheduler({0: 4, 2: 2})]

    uninterrupted = assert_resumes_from_every_file(
        {"batches": 8}, lambda: [LRScheduler(schedules.linear())], "step", others=others
    )
    assert uninterrupted.moves == rates(0.1 * (1 - step / 12) for step in range(12))


class StatefulLoader:
    """A loader that keeps its own position."""

    def __init__(self):
        self.position = 0
        self.yielded = []

    def __len__(self):
        return 3

    def __iter__(self):
        self.position %= 3
        return self._iterate_remaining()

    def _iterate_remaining(self):
        while self.position < 3:
            self.position += 1
            self.yielded.append(self.position)
            yield torch.tensor(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"epochs": None, "steps": 6}])
def test_a_stateful_loader_keeps_its_position(limit):
    saver = ModelCheckpoint("files", "{step}", save_top_k=-1, every_n_train_steps=1)
    lightning_fit(Job(**limit), [LightningCallback(create_callbacks()[:2]), saver], data=StatefulLoader())
    for done in range(1, 6):
        data = StatefulLoader()
        lightning_fit(
            Job(**limit, resume=f"files/step={done}.ckpt"),
            [LightningCallback(create_callbacks()[:2])],
            data=data,
        )
        assert data.yielded == [1, 2, 3, 1, 2, 3][done:]


def test_a_checkpoint_without_our_state_is_rejected():
    lightning_fit(Job(epochs=1), []).save_checkpoint("foreign.ckpt", weights_only=False)
    job = Job(resume="foreign.ckpt")
    with pytest.raises(ValueError, match=r"foreign.ckpt holds no epochend state.*load only the weights"):
        lightning_fit(job, [LightningCallback(create_callbacks())])
    assert job.moves == []


def test_a_checkpoint_saved_after_the_fit_and_read_by_validate():
    job = Job(epochs=2, val=float)
    adapter = LightningCallback(create_callbacks()[1:2])
    fit_trainer = lightning_fit(job, [adapter])
    fit_trainer.save_checkpoint("after.ckpt", weights_only=False)
    fresh = Job(epochs=1, val=float)
    module = Module(fresh)
    resumed = trainer(fresh, [adapter])
    resumed.validate(module, DataLoader([0]), ckpt_path="after.ckpt", verbose=False)
    resumed.fit(module, DataLoader(range(4)), DataLoader([0]))
    resumed = Job(epochs=3, val=float, resume="after.ckpt")
    lightning_fit(resumed, [adapter])
    assert (fresh.moves, resumed.moves) == (rates([0.1] * 4), rates([0.081] * 4))


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_second_fit_continues_the_run(limit):
    job = Job(epochs=2) if limit == "max_epochs" else Job(epochs=None, steps=6)
    history = History()
    module = Module(job)
    fit_trainer = lightning_fit(job, [LightningCallback([create_callbacks()[1], history])], module)
    if limit == "max_epochs":
        fit_trainer.fit_loop.max_epochs = 4
    else:
        fit_trainer.fit_loop.epoch_loop.max_steps = 16
    fit_trainer.fit(module, DataLoader(range(4)))
    assert job.moves == rates(0.1 * 0.9 ** (step // 4) for step in range(16))
    assert history.lr[:] == rates(job.moves)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_a_pending_validation_runs_beside_a_progress_bar(bar):
    import lightning

    settings = {"batches": 2, "val": lambda done: 1.0}
    saver = ModelCheckpoint("files", "{step}", save_top_k=-1, every_n_train_steps=4)
    lightning_fit(Job(**settings), [LightningCallback(create_callbacks()[2:]), saver])
    job = Job(**settings, resume="files/step=4.ckpt")
    shown = getattr(lightning.pytorch.callbacks, bar)()
    lightning_fit(
        job,
        [LightningCallback([*create_callbacks()[2:], Checkpoint("run")]), shown],
        enable_progress_bar=True,
    )
    assert job.moves == rates([0.05, 0.05, 0.025, 0.025])
