"""`length=`, joint optimizers, `before_update`, foreign schedulers and engines under Lightning."""

import lightning
import pytest
import torch
from host_lightning import Module, lightning_fit, trainer
from hosts import Job, Killed, Recorder, rates
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from epochend.callbacks import Checkpoint, LightningCallback, LRScheduler, ReduceOnPlateau
from epochend.core import SKIP_UPDATE, Callback, LambdaCallback, schedules
from epochend.core.session import Session


def create_linear_scheduler():
    return LRScheduler(schedules.linear())


def get_linear_rates(total):
    return [0.1 * (1 - step / total) for step in range(total)]


@pytest.mark.parametrize(("length", "total"), [("6 steps", 6), ("2 epochs", 8), ("60 tokens", 6)])
@pytest.mark.parametrize(
    "limits", [{"max_epochs": -1}, {"max_epochs": None}, {"max_epochs": 9, "min_epochs": 5}]
)
def test_length_ends_the_run_and_spans_the_curve(length, total, limits, caplog):
    def fit(job):
        callbacks = [create_linear_scheduler(), Checkpoint("run", "1 step")]
        lightning_fit(job, [LightningCallback(callbacks, length=length, tokens=lambda batch: 10)], **limits)

    first = Job(val=float, kill_at=3)
    with pytest.raises(Killed):
        fit(first)
    fit(rest := Job(val=float, resume=Checkpoint.latest("run")))
    fit(finished := Job(val=float, resume=Checkpoint.latest("run")))
    assert first.moves + rest.moves + finished.moves == rates(get_linear_rates(total))
    assert not caplog.messages


def test_length_replaces_the_default_of_1000_epochs():
    fit_trainer = lightning_fit(Job(), [LightningCallback([], length="2 steps")], max_epochs=None)
    assert (fit_trainer.max_epochs, fit_trainer.global_step) == (-1, 2)


@pytest.mark.parametrize(
    ("length", "amount"), [("9 steps", "4 of its 9 steps"), ("90 tokens", "40 of its 90")]
)
def test_a_trainer_limit_that_precedes_length_is_reported_once(length, amount, caplog):
    lightning_fit(Job(epochs=1), [LightningCallback([], length=length, tokens=lambda batch: 10)])
    assert [amount in message and "max_epochs" in message for message in caplog.messages] == [True]


def test_a_run_of_the_default_length_ends_where_its_curve_reaches_zero():
    job = Job()
    adapter = LightningCallback([LRScheduler(schedules.linear(length="6 steps"))])
    lightning_fit(job, [adapter], max_epochs=None)
    assert job.moves == rates(get_linear_rates(6))


class TwoOptimizers(lightning.LightningModule):
    def __init__(self, optimizer_count=2, automatic=False):
        super().__init__()
        self.automatic_optimization = automatic
        self.weights = torch.nn.ParameterList(
            torch.zeros((), dtype=torch.float64) for _ in range(optimizer_count)
        )
        self.w = torch.zeros(())
        self.moves = []

    def training_step(self, batch, index):
        self.before = [weight.item() for weight in self.weights]
        loss = sum(self.weights)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.trainer.strategy._lightning_optimizers:
                optimizer.step()
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.moves.append(
            [old - weight.item() for old, weight in zip(self.before, self.weights, strict=True)]
        )

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.1 / 10**index) for index, weight in enumerate(self.weights)]


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"epochs": None, "steps": 16}])
def test_two_optimizers_that_step_together_share_one_curve_and_resume(limit):
    def fit(resume=None):
        module = TwoOptimizers()
        recorder = Recorder()
        callbacks = [
            create_linear_scheduler(),
            Checkpoint("branch" if resume else "run", "3 steps"),
            recorder,
        ]
        lightning_fit(Job(**limit, resume=resume), [LightningCallback(callbacks, optimizer=[0, 1])], module)
        assert recorder.names().count("step_end") == len(module.moves)
        return module.moves

    expected = [rates([rate, rate / 10]) for rate in get_linear_rates(8)]
    assert fit() == expected
    assert fit(min(Checkpoint.latest("run").parent.glob("step-*"))) == expected[3:]


@pytest.mark.parametrize("optimizer", [[], [0, 0], -1])
def test_invalid_optimizer_indices_are_rejected(optimizer):
    with pytest.raises(ValueError, match="optimizer"):
        LightningCallback([], optimizer=optimizer)


@pytest.mark.parametrize(("optimizer_count", "automatic"), [(1, True), (1, False), (2, False)])
def test_before_update_sees_the_gradient_and_may_skip_the_update(optimizer_count, automatic):
    class Skipper(Callback):
        def before_update(self, ctx):
            norms.append(ctx.grad_norm)
            return SKIP_UPDATE if ctx.step == 1 else None

    norms = []
    module = TwoOptimizers(optimizer_count, automatic)
    adapter = LightningCallback(
        [create_linear_scheduler(), Skipper()], optimizer=list(range(optimizer_count))
    )
    lightning_fit(Job(epochs=1), [adapter], module)
    assert norms == rates([optimizer_count**0.5] * 4)
    assert [move[-1] * 10 ** (optimizer_count - 1) for move in module.moves] == rates([0.1, 0, 0.05, 0.025])


def test_a_scheduler_that_would_undo_a_cut_is_rejected_at_begin():
    cosine_scheduler = pytest.importorskip("timm.scheduler").CosineLRScheduler

    class WithTimm(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [cosine_scheduler(optimizer, 10)]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(self.current_epoch + 1)

    job = Job(val=float)
    with pytest.raises(ValueError, match="CosineLRScheduler"):
        lightning_fit(job, [LightningCallback([ReduceOnPlateau("val_loss")])], WithTimm(job))
    with pytest.raises(ValueError, match="StochasticWeightAveraging"):
        lightning_fit(job, [LightningCallback([ReduceOnPlateau("val_loss")]), StochasticWeightAveraging(0.1)])
    assert job.moves == []


def test_a_strategy_that_creates_its_optimizer_late_follows_the_curve():
    class LateStrategy(SingleDeviceStrategy):
        """Like the deepspeed strategy, it leaves `setup_optimizers` empty and restores after its set-up."""

        restore_checkpoint_after_setup = True

        def setup_optimizers(self, trainer):
            self.optimizers = []

        def setup(self, trainer):
            super().setup(trainer)
            SingleDeviceStrategy.setup_optimizers(self, trainer)

    def fit(job):
        adapter = LightningCallback([create_linear_scheduler(), Checkpoint("run", "1 step")])
        lightning_fit(job, [adapter], strategy=LateStrategy())

    first = Job(epochs=2, kill_at=5)
    with pytest.raises(Killed):
        fit(first)
    fit(rest := Job(epochs=2, resume=Checkpoint.latest("run")))
    assert first.moves + rest.moves == rates(get_linear_rates(8))


def test_an_error_in_the_module_is_visible_to_close():
    class Closer(Callback):
        def prepare(self, ctx):
            self.ctx = ctx

        def close(self):
            errors.append(self.ctx.error)

    errors = []
    with pytest.raises(Killed) as raised:
        lightning_fit(Job(kill_at=1), [LightningCallback([Closer()])])
    assert errors == [raised.value]


def test_logged_tensors_are_read_once_in_each_logging_interval(monkeypatch):
    def read_losses(self, held):
        read_counts.append(len(held))
        return [float(each) for each in held]

    read_counts = []
    logged = []
    monkeypatch.setattr(Session, "read_losses", read_losses)
    logger = CSVLogger("csv")
    logger.log_metrics = lambda values, step: logged.append((step, values["value"]))
    callback = LambdaCallback(step_end=lambda ctx: ctx.host.log("value", torch.tensor(2.0 * ctx.step)))
    job = Job(epochs=1)
    fit_trainer = trainer(job, [LightningCallback([callback])], logger=logger, log_every_n_steps=4)
    fit_trainer.fit(Module(job), DataLoader(range(10)))
    assert (logged, read_counts) == ([(step, 2 * step) for step in range(10)], [4, 4, 2])
