"""TransformersCallback beside the Trainer's own scheduler, logs, evaluations and callbacks."""

import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from host_transformers import MeasuredSGD, create_trainer, train_job
from hosts import Job, Killed, Recorder, by_epoch, cosine, rates
from tiny_transformers import create_gpt, create_samples, train_model
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LRScheduler,
    Preemption,
    ReduceOnPlateau,
    TransformersCallback,
)
from epochend.core import DONT_UPDATE, SKIP_UPDATE, UPDATE, LambdaCallback, schedules

LOG_EACH_STEP = {"logging_strategy": "steps", "logging_steps": 1}


def train(callbacks, arguments=None, options=None, **settings):
    job = Job(**settings)
    adapters = [] if callbacks is None else [TransformersCallback(callbacks, **job.adapter)]
    options = dict(options or {})
    job.trainer = train_job(job, adapters + options.pop("callbacks", []), arguments, **options)
    return job


def get_logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def halve_after_epoch_0():
    return LRScheduler(lambda lr, epoch: UPDATE(lr / 2) if epoch == 0 else DONT_UPDATE)


def create_with_scheduler(create_scheduler):
    def create_optimizers(model):
        optimizer = MeasuredSGD([model.w], 0.1, model)
        return optimizer, create_scheduler(optimizer)

    return {"optimizers": create_optimizers}


# The rate


@pytest.mark.parametrize("kind", ["linear", "constant"])
def test_schedule_replaces_the_default_and_is_logged(kind):
    job = train(
        [LRScheduler(schedules.cosine(warmup="2 steps"))], {"lr_scheduler_type": kind, **LOG_EACH_STEP}
    )
    assert job.moves == rates(0.1 * cosine(step, 16, 2) for step in range(16))
    assert get_logged(job.trainer, "learning_rate") == rates(job.moves)


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr_scheduler_type": "linear"},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.25},
        {"lr_scheduler_type": "polynomial", "warmup_steps": 6},
    ],
    ids=str,
)
def test_cut_multiplies_the_trainers_curve(arguments):
    own = train(None, arguments).moves
    job = train([halve_after_epoch_0()], arguments | LOG_EACH_STEP)
    assert job.moves == rates(move / (2 if step >= 4 else 1) for step, move in enumerate(own))
    assert get_logged(job.trainer, "learning_rate") == rates(job.moves)


def test_cut_multiplies_the_users_lambda_scheduler():
    options = create_with_scheduler(lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda step: step))
    job = train([halve_after_epoch_0()], options=options, epochs=2)
    assert job.moves == rates([0, 0.1, 0.2, 0.3, 0.2, 0.25, 0.3, 0.35])


def test_trainers_plateau_scheduler_keeps_control():
    arguments = {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"factor": 0.1, "patience": 0},
        "metric_for_best_model": "loss",
    }
    history = History()
    job = train([halve_after_epoch_0(), history], arguments, batches=1, val=lambda done: 1.0)
    assert job.moves == rates([0.1, 0.05, 0.005, 0.0005]) == history.lr[:]


def test_second_train_call_is_a_new_run_and_patches_are_undone():
    job = Job(epochs=1)
    trainer = create_trainer(job, [])
    trainer.add_callback(TransformersCallback([LRScheduler(schedules.linear()), History()]))
    for _ in range(2):
        trainer.train()
    assert job.moves == rates([0.1, 0.075, 0.05, 0.025] * 2)
    assert type(trainer.lr_scheduler) is torch.optim.lr_scheduler.LambdaLR
    assert not {"training_step", "log", "_run_epoch", "get_batch_samples"} & vars(trainer).keys()


def test_adapter_is_picklable_after_a_run():
    adapter = TransformersCallback([LRScheduler(schedules.linear())])
    train_job(Job(epochs=1), [adapter])
    job = Job(epochs=1)
    train_job(job, [pickle.loads(pickle.dumps(adapter))])
    assert job.moves == rates([0.1, 0.075, 0.05, 0.025])


# The length


def test_fractional_epochs():
    job = train([LRScheduler(schedules.linear())], {"num_train_epochs": 1.5})
    assert job.moves == rates(0.1 * (1 - step / 6) for step in range(6))


def test_length_in_tokens_ends_with_the_trainers_last_evaluation_and_save():
    seen = Recorder()
    adapter = {"length": "50 tokens", "tokens": lambda batch: 10}
    arguments = {"eval_strategy": "steps", "save_strategy": "steps"}
    job = train([LRScheduler(schedules.linear()), seen], arguments, adapter=adapter, val=float)
    assert job.moves == rates([0.1, 0.08, 0.06, 0.04, 0.02])
    assert seen.events[-3:] == [("eval_end", 5, 1), ("epoch_end", 5, 1), ("end", 5, 1)]
    assert [path.name for path in Path("trainer_output").iterdir()] == ["checkpoint-5"]


# Logs and evaluations


def test_logged_values_join_the_trainers_logs():
    logging = LambdaCallback(
        step_end=lambda ctx: ctx.log("index", torch.tensor(ctx.step)), end=lambda ctx: ctx.log("last", 7.0)
    )
    trainer = train([logging], {"logging_strategy": "steps", "logging_steps": 2}, epochs=1).trainer
    assert get_logged(trainer, "index") == [1, 3]
    assert get_logged(trainer, "last") == [7]


@pytest.mark.parametrize("monitor", ["val_near_loss", "eval_near_loss"])
def test_several_evaluation_sets_are_one_validation(monitor):
    seen = Recorder()
    options = {"eval_dataset": {"near": [0], "far": [0]}}
    job = train([ReduceOnPlateau(monitor, 0.5, 1), seen], options=options, batches=1, val=lambda done: 1.0)
    assert seen.of("eval_end", "metrics") == [{"val_near_loss": 1, "val_far_loss": 1}] * 4
    assert job.moves == rates([0.1, 0.1, 0.05, 0.025])


def test_only_planned_evaluations_are_reported():
    class EvaluateEachStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **_):
            trainer.evaluate()

    seen = Recorder()
    callbacks = [TransformersCallback([seen]), EvaluateEachStep()]
    trainer = create_trainer(Job(epochs=2, val=float), callbacks, {"eval_on_start": True})
    trainer.train()
    trainer.evaluate()
    assert seen.of("eval_end", "metrics") == [{"val_loss": 4}, {"val_loss": 8}]


def test_step_loss_and_predictions_of_a_causal_model():
    def count_predictions(module, args, kwargs, outputs):
        if module.training:
            matches.append((outputs.logits[:, :-1].argmax(-1) == kwargs["labels"][:, 1:]).flatten())

    def create_observed_gpt():
        model = create_gpt()
        model.register_forward_hook(count_predictions, with_kwargs=True)
        return model

    matches = []
    seen = Recorder()
    accuracy = AccuracyMonitor(show=False)
    trace = train_model([seen, accuracy], {"learning_rate": 0.1, **LOG_EACH_STEP}, model=create_observed_gpt)
    assert seen.of("step_end", "loss") == pytest.approx(get_logged(trace.trainer, "loss"))
    expected = [torch.cat(matches[first : first + 5]).float().mean().item() for first in (0, 5)]
    assert accuracy.accuracies == pytest.approx(expected)
    assert expected[-1] > 0


@pytest.mark.parametrize("uses_scaler", [False, True])
def test_before_update_sees_unscaled_gradients_and_can_skip(uses_scaler):
    def skip_step_1(ctx):
        norms.append(ctx.grad_norm)
        return SKIP_UPDATE if ctx.step == 1 else None

    norms = []
    weights = []
    callback = LambdaCallback(
        before_update=skip_step_1, step_end=lambda ctx: weights.append(trainer.model.w.item())
    )
    arguments = {"optim": "sgd", "gradient_accumulation_steps": 2}
    trainer = create_trainer(
        Job(epochs=2), [TransformersCallback([callback])], arguments, optimizer_cls_and_kwargs=None
    )
    if uses_scaler:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
    trainer.train()
    assert norms == pytest.approx([1] * 4)
    assert weights == pytest.approx([-0.1, -0.1, -0.2, -0.3])


# The Trainer's own features


def test_trainers_early_stopping_ends_the_run():
    seen = Recorder()
    options = {"callbacks": [transformers.EarlyStoppingCallback(1)]}
    arguments = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"}
    train([seen], arguments, options, val=lambda done: 1.0)
    assert seen.events[-3:] == [("eval_end", 6, 1), ("epoch_end", 6, 1), ("end", 6, 1)]


def test_load_best_model_at_end_leaves_the_last_weights_in_the_last_checkpoint():
    arguments = {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1}
    settings = {"epochs": 9, "batches": 1, "val": by_epoch([3, 1, 2], 1)}
    job = train([EarlyStopping("val_loss", 2), Checkpoint("run", "1 step")], arguments, **settings)
    assert (len(job.moves), job.weight) == (4, pytest.approx(-0.2))
    resume = Checkpoint.latest("run")
    assert train([], resume=resume, **settings).weight == pytest.approx(-0.9)
    assert train([], arguments, resume=resume, **settings).weight == pytest.approx(-0.2)


@pytest.mark.parametrize("failing_step", [0, 2])
def test_auto_find_batch_size_restarts_the_run(failing_step):
    def run_out_of_memory(module, args, kwargs):
        if (
            module.training
            and len(kwargs["input_ids"]) > 3
            and len(seen.of("step_end", "lr")) >= failing_step
        ):
            activation = torch.zeros(1)
            activations.append(weakref.ref(activation))
            raise RuntimeError("CUDA out of memory.")

    def create_large_gpt():
        model = create_gpt()
        model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
        return model

    def assert_memory_is_free(ctx):
        gc.collect(0)
        assert all(activation() is None for activation in activations)

    activations = []
    seen = Recorder()
    callbacks = [LRScheduler(schedules.linear()), Checkpoint("run", "1 step"), History("history.jsonl"), seen]
    callbacks.insert(0, LambdaCallback(before_begin=assert_memory_is_free))
    arguments = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    arguments["gradient_accumulation_steps"] = 1
    trace = train_model(callbacks, arguments, model=create_large_gpt, train_dataset=create_samples(12))
    expected = rates(0.01 * (1 - step / 8) for step in range(8))
    assert list(trace.rates.values()) == expected == History.load("history.jsonl").lr[:]
    assert (seen.closed, seen.names().count("end"), len(activations)) == (2, 1, 1)
    assert Checkpoint.latest("run").name.startswith("step-00000008")


@pytest.mark.parametrize("event", ["on_epoch_begin", "on_step_end", "on_evaluate", "on_epoch_end"])
def test_error_in_another_callback_closes_the_run(event):
    def fail(*args, **_):
        raise Killed

    failing = transformers.TrainerCallback()
    setattr(failing, event, fail)
    contexts = []
    seen = Recorder()
    with pytest.raises(Killed) as error:
        train([seen, LambdaCallback(begin=contexts.append)], options={"callbacks": [failing]}, val=float)
    assert (seen.closed, contexts[0].error) == (1, error.value)
    assert "end" not in seen.names()


# Rejected set-ups


def assert_rejected(message, callbacks, arguments=None, **options):
    job = Job(val=float)
    with pytest.raises(ValueError, match=message):
        train_job(job, callbacks, arguments, **options)
    assert job.moves == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"lr_scheduler_type": "cosine"}, "lr_scheduler_type='cosine'"),
        ({"lr_scheduler_type": "linear", "warmup_steps": 3}, "'linear' with warmup_steps=3"),
        ({"warmup_steps": 0.1}, "'constant' with warmup_steps=0.1"),
        (
            {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"},
            "reduce_lr_on_plateau",
        ),
    ],
)
def test_second_schedule_in_the_arguments_is_rejected(arguments, named):
    adapter = TransformersCallback([LRScheduler(schedules.linear())])
    assert_rejected(
        rf"{named}.* and LRScheduler\(linear\(\)\).*Remove lr_scheduler_type", [adapter], arguments
    )


def test_users_scheduler_is_rejected_beside_a_schedule_or_a_cut_that_it_would_undo():
    options = create_with_scheduler(lambda each: torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 16))
    adapter = TransformersCallback([LRScheduler(schedules.linear())])
    assert_rejected(r"linear\(\).*OneCycleLR", [adapter], **options)
    assert_rejected("OneCycleLR", [TransformersCallback([halve_after_epoch_0()])], **options)
    options = create_with_scheduler(transformers.get_constant_schedule)
    assert_rejected(r"LambdaLR .* LRScheduler\(linear.*\(optimizer, None\)", [adapter], **options)


def test_layerwise_optimizer_is_rejected():
    def create_optimizers(model):
        return LayerWiseDummyOptimizer({model.w: torch.optim.SGD([model.w], 0.1)}, lr=0.1), None

    assert_rejected("layer-wise.*without", [TransformersCallback([])], optimizers=create_optimizers)


def test_jit_checkpoint_is_rejected_beside_preemption(monkeypatch):
    monkeypatch.setattr("transformers.trainer_jit_checkpoint.CheckpointManager.setup_signal_handler", bool)
    adapter = TransformersCallback([Checkpoint("run"), Preemption()])
    assert_rejected("Set enable_jit_checkpoint=False", [adapter], {"enable_jit_checkpoint": True})


def test_two_adapters_are_rejected():
    assert_rejected("Two TransformersCallbacks", [TransformersCallback([]), TransformersCallback([])])


def test_missing_private_attribute_names_the_extra(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(RuntimeError, match=r"get_resumed_dataloader.*epochend\[transformers\]"):
        train([])
