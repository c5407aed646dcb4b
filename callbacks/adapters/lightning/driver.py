"""One adapter's part in one `Trainer.fit`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ....core.backends.registry import create_backend
from ....core.distributed.communicator import Communicator
from ....core.runtime.data_order.batch_counts import require_equal_batch_counts
from ....core.session import Session
from ..base import FitDriver
from ..length_check import LengthCheck
from ..options import AdapterOptions
from . import trainer_config
from .checkpoint_io import LightningCheckpointWriter
from .log_buffer import LogBuffer
from .position import FitPosition, SavedRun
from .private_api import LoopInternals
from .steps import AutomaticSteps, ManualSteps
from .training_state import add_lightning_state


class LightningDriver(FitDriver):
    """It is created as soon as `optimizers` exist, while their rates are still the code's."""

    def __init__(self, trainer: Any, options: AdapterOptions, optimizers: list[Any]) -> None:
        self.trainer = trainer
        self.optimizers = optimizers
        self.loops = LoopInternals(trainer)
        backend = create_backend(optimizers if len(optimizers) > 1 else optimizers[0], trainer.model)
        if trainer.world_size == 1:  # the process may still belong to a larger process group
            backend = backend._replace(communicator=Communicator())
        session = Session(backend)
        session.set_checkpoint_writer(LightningCheckpointWriter(trainer))
        self._log_buffer = LogBuffer(trainer, self.loops, session)
        is_finetuning = trainer_config.find_callback(trainer, "BaseFinetuning") is not None
        host = options.create_host(
            new_groups=options.new_groups or ("current" if is_finetuning else "peak"),
            shows_progress=trainer.progress_bar_callback is not None,
            runs_deferred_actions=True,
            replays_validation=False,
            log=self._log_buffer.add,
            log_every=trainer.log_every_n_steps if trainer.loggers else 0,
            can_stop=self.loops.can_stop,
        )
        super().__init__(options, session, host, trainer_config.select_callbacks(trainer, options.callbacks))
        self.steps = AutomaticSteps(trainer, self.loops, self.runner, self.accumulator)
        self.patches.add_cleanup(add_lightning_state(trainer, session))
        self.resumed_position: FitPosition | None = None
        self._length_check = LengthCheck(options, self.state, "max_epochs= or max_steps=")
        if self._length_check.is_declared and trainer_config.has_default_length(trainer):
            trainer.fit_loop.max_epochs = -1
        self._evaluation = ExitStack()
        self._position_at_epoch_end: FitPosition | None = None
        self._validated_batch_count = -1
        self._logged_step: int | None = None

    def begin(self, saved: SavedRun | None) -> None:
        """Start the run, or continue `saved`."""
        trainer = self.trainer
        runner = self.runner
        trainer_config.remove_finder_marker(trainer, self.optimizers)
        schedulers = trainer_config.find_schedulers(trainer, self.optimizers)
        for scheduler in schedulers:
            self.session.backend.optimizer.add_host_scheduler(scheduler)
        skipped_count = saved.state["lightning"]["batches"] if saved else 0
        runner.update_host(
            length=trainer_config.get_length(trainer, self.options, len(self.optimizers), skipped_count),
            has_default_length=trainer_config.has_default_length(trainer),
            validates=bool(trainer.enable_validation),
            scheduler=trainer_config.describe_scheduler(schedulers[0]) if schedulers else None,
            rank_restriction=trainer_config.get_rank_restriction(trainer, self.session.communicator.size),
        )
        if saved is not None:
            self._load(saved)
        self.session.backend.optimizer.set_training(True)
        runner.begin()
        if trainer.lightning_module.automatic_optimization:
            self.steps = AutomaticSteps(trainer, self.loops, runner, self.accumulator)
        else:  # its patch of `step` must enclose the one that `begin` makes for `before_update`
            self.steps = ManualSteps(trainer, self.loops, runner, self.accumulator, self.optimizers)
            self.steps.install(self.patches)
        self._length_check.check_plan()
        self.forward_stop()

    def begin_batch(self) -> None:
        """Open the epoch and the step if they are not open, or keep the batch from running."""
        trainer = self.trainer
        runner = self.runner
        if self._logged_step is not None:
            self.loops.set_logged_step(self._logged_step)
            self._logged_step = None
        if not self.must_stop_host and not self.state.is_in_epoch:
            batch_count = trainer_config.get_batch_count(trainer)
            require_equal_batch_counts(self.session.communicator, self.state, batch_count)
            if not self.state.position.is_epoch_open:
                trainer_config.require_optimizers(trainer, self.optimizers)
                runner.update_length(trainer_config.get_length(trainer, self.options, len(self.optimizers)))
        self.steps.begin_epoch()
        if self.must_stop_host or not (runner.epoch_begin() and self.steps.begin_batch()):
            trainer.should_stop = True
            raise StopIteration  # should_stop alone lets the batch run

    def begin_validation(self) -> None:
        """Put the weights to evaluate in the model."""
        self._evaluation.enter_context(self.session.evaluation())

    def end_validation(self) -> bool:
        """Report a validation, unless it is the extra one that a stop causes. Returns whether it did."""
        self._evaluation.close()
        if self.state.is_stopping or (self.trainer.should_stop and not self.loops.is_validation_due()):
            return False
        self._validated_batch_count = self.loops.batch_progress.total.processed
        self.runner.eval_end(self._read_metrics(is_validation=True))
        self.forward_stop()
        return True

    def end_epoch(self) -> None:
        """Close the epoch. If the run's end cuts it short, a resume continues from the present position."""
        self.steps.end_finished_step()
        if self.state.is_in_epoch:
            self._position_at_epoch_end = self._get_position()
            if self._position_at_epoch_end["last_batch"]:
                self.runner.set_data_done()
            self.runner.epoch_end(self._read_metrics(is_validation=False), interrupted=self.loops.is_ending())
            self._log_buffer.flush()
            self.forward_stop()

    def end(self) -> None:
        """End the run."""
        self._length_check.check_end()
        self.runner.end()
        self._log_buffer.flush()
        self.session.backend.optimizer.set_training(False)

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._evaluation.close()
        finally:
            super().close(error)

    def forward_stop(self) -> None:
        """Tell Lightning if the run is over."""
        if self.must_stop_host:
            self.trainer.should_stop = True
            if not self.state.is_stopping:  # length= is reached, so no further update can be scheduled
                self.loops.remove_minimum_length()

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state, with Lightning's position and any unfinished accumulation."""
        runner = self.runner
        if self.state.is_running:
            self.steps.end_finished_step()
            self.forward_stop()
            runner.before_checkpoint()
            if self.state.is_in_epoch and self._get_position()["last_batch"]:
                runner.add_training_metrics(self._read_metrics(is_validation=False))
        state = runner.state_dict()
        position = (self._position_at_epoch_end if runner.ctx.cut_short else None) or self._get_position()
        position = {
            **position,
            "epoch": state["position"]["epoch"],
            "step_owed": self.steps.has_finished_step,
        }
        if not state["position"]["epoch_open"]:
            position |= {"batches": 0, "last_batch": False, "validation_owed": False, "validated": False}
        return {**state, "lightning": position, "window": self.accumulator.state_dict()}

    def _load(self, saved: SavedRun) -> None:
        path = self.trainer.ckpt_path
        trainer_config.require_restored_step(self.trainer, saved.state["position"]["step"])
        self.session.load_persistent_snapshots(saved.snapshots)
        self.resume(saved.state, f"The checkpoint {path}" if path else None)
        self.accumulator.load_state_dict(saved.state["window"])
        position: FitPosition = saved.state["lightning"]
        self.resumed_position = position
        self._validated_batch_count = -1 if position["validation_owed"] else position["total_batches"]
        self._logged_step = position["logged_step"]  # set again at the first batch, after Lightning's restart
        self.loops.set_logged_step(position["logged_step"])

    def _get_position(self) -> FitPosition:
        loops = self.loops
        progress = loops.batch_progress
        epoch = self.state.position.epoch
        total = progress.total.processed
        is_validated = self._validated_batch_count == total
        start = self.resumed_position
        if start and (start["epoch"], start["total_batches"]) == (epoch, total):
            return {**start, "validation_owed": start["validation_owed"] and not is_validated}
        is_between_batches = 0 < progress.current.processed == progress.current.ready
        is_automatic = self.trainer.lightning_module.automatic_optimization
        return FitPosition(
            epoch=epoch,
            batches=progress.current.processed,
            total_batches=total,
            last_batch=is_between_batches and loops.is_at_last_batch(),
            validated=is_validated,
            validation_owed=is_between_batches and not is_validated and loops.is_validation_due(),
            step_owed=False,
            logged_step=self.trainer.global_step if is_automatic else total,
        )

    def _read_metrics(self, *, is_validation: bool) -> dict[str, Any]:
        needs_metrics = self.runner.step_plan.needs_metrics
        return self.loops.read_metrics(is_validation=is_validation) if needs_metrics else {}
