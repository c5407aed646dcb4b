"""One call of `Trainer.train`: translates its steps, evaluations and epochs into the runner's events."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

from accelerate.utils.memory import should_reduce_batch_size

from ....core.backends.registry import create_backend
from ....core.distributed.communicator import Communicator
from ....core.session import Session
from ....core.state.position import Position
from ....core.utils.patching import PatchSet, run_at_next_call
from ..base import FitDriver
from ..options import AdapterOptions
from . import trainer_config
from .base_rates import BaseRates, DeclaredGroups, read_initial_rates
from .batches import BatchCollector
from .checkpoint_io import TrainerCheckpointIO, read_run_state
from .data_order import DataOrder
from .epoch_plan import EpochPlan
from .private_api import LoopVariables, run_due_actions, run_epoch
from .scheduler import TrainerSchedule


class _Stage(Enum):
    """Where the trainer is."""

    CREATED = auto()
    BEFORE_FIRST_EPOCH = auto()
    """The run has begun. An evaluation here is that of `eval_on_start`."""
    IN_EPOCH = auto()
    AFTER_EPOCH = auto()
    """`on_epoch_end` has fired. The epoch's evaluation follows, so the runner's epoch may still be open."""


class _StepCancelled(Exception):
    """Leaves the trainer's epoch from `on_step_begin`, where a stop flag would let one more batch run."""


class TrainDriver(FitDriver):
    """Created in `on_train_begin`. The run begins at the trainer's next call, where errors can be caught.

    Args:
        trainer: The trainer.
        loop: The variables of its training loop.
        options: The adapter's arguments.
        declared: On a resume, the code's values in the optimizer, if they were read before the load.
        retry_state: The state to start from if `auto_find_batch_size` is repeating the run.
    """

    def __init__(
        self,
        trainer: Any,
        loop: LoopVariables,
        options: AdapterOptions,
        declared: DeclaredGroups | None,
        retry_state: Mapping[str, Any] | None,
    ) -> None:
        trainer_config.require_supported_setup(trainer, options.callbacks)
        args = trainer.args
        self._trainer = trainer
        self._loop = loop
        self._checkpoint = None if loop.resume_from_checkpoint is None else Path(loop.resume_from_checkpoint)
        self._saved = retry_state if self._checkpoint is None else read_run_state(self._checkpoint)
        backend = create_backend(trainer.optimizer, loop.model)
        if args.world_size == 1:  # the process may belong to a group that the trainer does not use
            backend = backend._replace(communicator=Communicator())
        self._base_rates = self._get_base_rates(backend.optimizer.get_default_rate(), declared)
        self._epochs = self._plan_epochs()
        trainer.state.max_steps = self._epochs.max_steps

        scheduler_changes = PatchSet()
        schedule = TrainerSchedule(trainer, backend.optimizer, self._epochs.step_offset, scheduler_changes)
        if schedule.is_adopted:
            backend.optimizer.read_rates()
            backend.optimizer.write_rates(self._base_rates.rates)
        for index, settings in enumerate(declared.settings if declared else ()):
            for name, value in settings.items():
                backend.optimizer.write_setting(index, name, value)
        host = options.create_host(
            length=self._epochs.get_length(options),
            lr=max(self._base_rates.rates) if options.lr is None else options.lr,
            validates=args.eval_strategy != "no",
            scheduler=None if schedule.is_adopted else schedule.description,
            rank_restriction=trainer_config.get_rank_restriction(args, backend.communicator.size),
            shows_progress=not args.disable_tqdm,
            runs_deferred_actions=True,
            replays_validation=False,
            log=self._hold_logged_value,
            log_every=trainer_config.get_log_interval(trainer, loop),
        )
        super().__init__(options, Session(backend), host, [*options.callbacks, schedule])
        self.patches.add_cleanup(scheduler_changes.undo)
        self._data_order = DataOrder(trainer, backend.data, self.state, self.patches)
        self._io = TrainerCheckpointIO(trainer, loop, self.session, self._data_order, self._get_run_state)
        self.session.set_checkpoint_writer(self._io)

        self._stage = _Stage.CREATED
        self._observes_steps = False
        """Whether steps need more than a new rate. If not, no method that a step calls is patched."""
        self._owes_evaluation = bool(self._saved and self._saved["transformers"]["owes_evaluation"])
        """Whether an evaluation by steps was due after the last step, and a stop prevented it."""
        self._logged_values: dict[str, Any] = {}
        self._initial_state: Mapping[str, Any] | None = None
        self._failed_batch_size: int | None = None
        self.patches.patch(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        self.patches.patch(trainer, "_run_epoch", self._run_epoch)
        self.patches.patch(trainer, "_evaluate", self._evaluate)
        self.patches.patch(trainer, "_finalize_training", self._end_run)
        self.patches.patch(trainer, "log", self._log)

    # The run

    def close(self, error: BaseException | None = None) -> None:
        """Undo the patches and close the run. `error` is the exception that ended it, if any."""
        is_retried = self._trainer.args.auto_find_batch_size and should_reduce_batch_size(error)
        if error is not None and is_retried:
            self._failed_batch_size = self._trainer._train_batch_size
            traceback.clear_frames(error.__traceback__)  # `ctx.error` would keep the activations alive
        super().close(error)

    def get_retry_state(self, trainer: Any) -> Mapping[str, Any] | None:
        """Return the state at step 0 if `trainer` repeats this run with a smaller batch.

        The repetition keeps the run's identity, so that it may use the same directories and files.
        """
        if trainer is not self._trainer or trainer._train_batch_size >= (self._failed_batch_size or 0):
            return None
        return self._initial_state if self.state.progress.steps or self._saved else None

    def _get_base_rates(self, default_rate: float | None, declared: DeclaredGroups | None) -> BaseRates:
        trainer = self._trainer
        rates = BaseRates(read_initial_rates(trainer.optimizer), trainer.args.learning_rate, default_rate)
        if self._saved is None:
            return rates
        if declared is not None:
            return rates._replace(rates=declared.rates)
        return rates.derive_from(BaseRates.from_dict(self._saved["transformers"]["base_rates"]))

    def _plan_epochs(self) -> EpochPlan:
        if self._saved is None:
            return EpochPlan(self._trainer, self._loop, Position(), step=0, sample_count=0)
        position = Position.from_dict(self._saved["position"])
        step = self._saved["position"]["step"]
        return EpochPlan(self._trainer, self._loop, position, step, self._saved["transformers"]["samples"])

    def _begin_run(self) -> None:
        if self._stage is not _Stage.CREATED:
            return
        self._stage = _Stage.BEFORE_FIRST_EPOCH
        trainer = self._trainer
        runner = self.runner
        if self._checkpoint is not None:
            self._io.load(self._checkpoint)
        if self._saved is not None:
            self.resume(self._saved, f"The checkpoint {self._checkpoint}" if self._checkpoint else None)
        # The RNG state is loaded above, and `DataOrder` skips the consumed batches.
        self.patches.patch(trainer, "_load_rng_state", lambda *_: None)
        self.patches.patch(trainer, "get_resumed_dataloader", lambda _, loader, skip_count: loader)
        self.patches.patch(trainer, "_save_checkpoint", self._save_checkpoint)
        self.session.backend.optimizer.set_training(True)
        runner.begin()
        self._observes_steps = (
            runner.has_hooks() or runner.step_plan.needs_loss or bool(self.options.counters)
        )
        if self._observes_steps:
            collector = BatchCollector(trainer, runner, self.accumulator)
            self.patches.patch(trainer, "training_step", collector.training_step)
            self.patches.patch(trainer, "_maybe_log_save_evaluate", self._log_evaluate_save)
        if (
            self.session.saves_checkpoints
            or trainer.args.save_strategy != "no"
            or trainer.args.enable_jit_checkpoint
        ):
            self._data_order.start(can_cancel_steps=runner.has_hooks("step_begin"))
        if trainer.args.auto_find_batch_size and self._checkpoint is None:
            self._initial_state = self._get_run_state()

    def _catch_up(self) -> None:
        """Begin the run, and do what the saved run had left to do before its next batch."""
        self._begin_run()
        if self._stage is not _Stage.BEFORE_FIRST_EPOCH:
            return
        self._stage = _Stage.IN_EPOCH
        trainer = self._trainer
        state = self.state
        control = trainer.control
        # `restore_callback_states_from_checkpoint` brings back the flags of the saved step.
        control.should_log = False
        control.should_save = False
        control.should_evaluate = False
        if state.is_stopping or not state.must_reenter_epoch:
            return
        if self._owes_evaluation:
            self.runner.epoch_begin()
            control.should_evaluate = True
            run_due_actions(trainer, self._loop)
        if state.position.data_done and self.runner.epoch_begin():
            self._finish_trainer_epoch()

    def _end_run(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`end` precedes `load_best_model_at_end`, so that the last checkpoint holds the last weights."""
        with self.closing_on_error:
            self._catch_up()
            trainer = self._trainer
            handler = trainer.callback_handler
            # The trainer's own count of the remaining epochs may be too low; see `EpochPlan`.
            while not (trainer.control.should_training_stop or self.state.is_finished):
                trainer.control = handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
                trainer._run_epoch()
            self.runner.end()
            self.session.backend.optimizer.set_training(False)
            result = original(*args, **kwargs)
        self.close()
        return result

    def _pass_on_stop(self) -> None:
        if self.must_stop_host:
            self._trainer.control.should_training_stop = True

    # Epochs

    def _begin_epoch(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        with self.closing_on_error:
            self._catch_up()
            return original(args, state, self._trainer.control)

    def _run_epoch(self, original: Callable[..., Any], **_: Any) -> None:
        with self.closing_on_error:
            runner = self.runner
            control = self._trainer.control
            self._stage = _Stage.IN_EPOCH
            runner.run_deferred_actions()
            if control.should_training_stop or self.state.is_finished:
                control.should_training_stop = True
                return
            runner.epoch_begin()
            if runner.should_continue(run_actions=True):
                skip_count = self._epochs.get_batch_count(self.state.progress.steps)
                loader = self._data_order.create_epoch_loader(self._loop.train_dataloader, skip_count)
                with suppress(_StepCancelled):
                    run_epoch(original, self._loop, loader, self.state.position.epoch, skip_count)
                    return
            self._pass_on_stop()
            self._finish_trainer_epoch()

    def note_epoch_end(self) -> None:
        """`on_epoch_end` has fired. The runner's epoch ends after the evaluation that follows."""
        self._stage = _Stage.AFTER_EPOCH
        if not self._trainer.control.should_training_stop:
            self.runner.set_data_done()
        if not self._observes_steps:
            self.patches.add_cleanup(
                run_at_next_call(self._trainer, "_maybe_log_save_evaluate", self._close_epoch)
            )

    def _finish_trainer_epoch(self) -> None:
        """Run the end of `Trainer._run_epoch`, which the trainer itself does not reach."""
        trainer = self._trainer
        trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        run_due_actions(trainer, self._loop)

    def _close_epoch(self) -> None:
        if self.state.is_in_epoch:
            self.runner.epoch_end(interrupted=self._trainer.control.should_training_stop)
            if not self.runner.ctx.cut_short:
                self._data_order.end_epoch()
                self._epochs.begin_epoch(self.state.progress.steps)
            self._pass_on_stop()

    # Steps

    def cancel_step(self) -> NoReturn:
        """The run stops before the step that the trainer has announced."""
        self._data_order.undo_fetch()
        raise _StepCancelled

    def end_step(self) -> None:
        """Report the update that the trainer has just counted, unless that is done."""
        step = self._trainer.state.global_step
        if step == self.state.progress.steps:
            return
        if self._observes_steps:
            self.accumulator.end_step(scale=len(self.accumulator.losses))
        else:
            self.runner.step_end()
        if step == self._epochs.last_step:
            self.runner.set_data_done()
        if not self.runner.fast_path and self.must_stop_host:
            control = self._trainer.control
            control.should_training_stop = True
            if not self.state.is_stopping:  # `length=` is reached: do as the trainer does at `max_steps`
                args = self._trainer.args
                control.should_evaluate |= args.eval_strategy == "steps" and args.eval_delay <= step
                control.should_save |= args.save_strategy == "steps"

    # What follows a step or an epoch

    def _log_evaluate_save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        runner = self.runner
        control = self._trainer.control
        if control.should_evaluate and self.state.is_stopping:
            self._owes_evaluation |= self._stage is _Stage.IN_EPOCH
            control.should_evaluate = False
        original(*args, **kwargs)
        if self._stage is _Stage.AFTER_EPOCH:
            self._close_epoch()
        elif runner.fast_path or self.state.position.data_done or control.should_training_stop:
            return
        runner.run_deferred_actions()
        self._pass_on_stop()

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.closing_on_error:
            self._begin_run()
            state = self.state
            is_initial = self._stage is _Stage.BEFORE_FIRST_EPOCH
            # Another callback stopped the trainer in mid-epoch, which causes an evaluation by epoch.
            is_extra = self._stage is _Stage.AFTER_EPOCH and not (
                state.position.data_done or state.is_finished
            )
            # A resumed run must not see that an evaluation outside the plan has drawn its loader's seed.
            is_hidden = is_extra or (is_initial and self._checkpoint is not None)
            randomness = self._data_order.preserve_random_state() if is_hidden else nullcontext()
            with randomness, self.session.evaluation():
                metrics = original(*args, **kwargs)
            if not (is_initial or is_extra):
                self._owes_evaluation = False
                self.runner.eval_end(trainer_config.convert_metrics(metrics))
                self._pass_on_stop()
            return metrics

    def _save_checkpoint(self, original: Callable[..., Any], model: Any, trial: Any) -> None:
        trainer = self._trainer
        self.end_step()  # `enable_jit_checkpoint` saves before the adapter's `on_step_end`
        if self._stage is _Stage.AFTER_EPOCH and not trainer.control.should_evaluate:
            self._close_epoch()
        self._io.save_with_trainer(original, model, trial)

    def _get_run_state(self) -> dict[str, Any]:
        self.runner.before_checkpoint()
        trainer = self._trainer
        is_evaluation_due = trainer.control.should_evaluate and trainer.args.eval_strategy == "steps"
        own_state = {
            "base_rates": self._base_rates.to_dict(),
            "samples": self._epochs.get_sample_count(self.state.progress.steps),
            "owes_evaluation": bool(self._owes_evaluation or is_evaluation_due),
        }
        return {**self.runner.state_dict(), "transformers": own_state}

    # Logging

    def _hold_logged_value(self, name: str, value: Any) -> None:
        self._logged_values[name] = self.session.hold_loss(value)

    def _log(self, original: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Add the latest logged values to a training log, for which the trainer has waited already."""
        if self._logged_values and ("loss" in logs or "train_loss" in logs):
            values = self.session.read_losses(list(self._logged_values.values()))
            logs = dict(zip(self._logged_values, values, strict=True)) | logs
            self._logged_values = {}
        return original(logs, *args, **kwargs)
