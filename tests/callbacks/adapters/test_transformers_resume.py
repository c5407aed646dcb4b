"""A resume under Trainer gives the rates, samples and weights of the uninterrupted run, with dropout on."""

import json
import os
import signal
from pathlib import Path

import fsspec
import pytest
import torch
import transformers
from host_transformers import MeasuredSGD, create_trainer, train_job
from hosts import Job, Killed, Recorder, by_epoch, cosine, rates
from tiny_transformers import (
    Stream,
    collate_with_masking,
    create_gpt,
    create_lora_gpt,
    create_samples,
    create_t5,
    train_model,
)

from epochend.callbacks import (
    EMA,
    Checkpoint,
    EarlyStopping,
    History,
    LRScheduler,
    Preemption,
    ReduceOnPlateau,
    TransformersCallback,
)
from epochend.core import STOP_TRAINING, LambdaCallback, schedules

SAVE_EACH_STEP = {"save_strategy": "steps", "save_steps": 1}
SEQ2SEQ = {
    "trainer_class": transformers.Seq2SeqTrainer,
    "arguments_class": transformers.Seq2SeqTrainingArguments,
}
SETUPS = {
    "evaluation by epoch": ({}, {}),
    "evaluation by steps": ({"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}, {}),
    "max_steps inside an epoch": ({"max_steps": 5, "eval_strategy": "steps", "eval_steps": 1}, {}),
    "random collator": (
        {"gradient_accumulation_steps": 1, "max_steps": 6},
        {"data_collator": collate_with_masking},
    ),
    "global shuffle": ({"train_sampling_strategy": "group_by_length"}, {}),
    "stream": (
        {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 1},
        {"train_dataset": Stream(create_samples(10)), "data_collator": collate_with_masking},
    ),
    "peft": ({"restore_callback_states_from_checkpoint": True}, {"model": create_lora_gpt}),
    "Seq2SeqTrainer": ({"predict_with_generate": True}, {"model": create_t5, **SEQ2SEQ}),
}


def create_callbacks():
    """The threshold is never met, so each evaluation but the first cuts the rate."""
    return [
        LRScheduler(schedules.cosine(warmup="2 steps", final=0.1)),
        ReduceOnPlateau("val_loss", factor=0.5, patience=1, threshold=0.9),
    ]


def get_step(checkpoint):
    return json.loads(Path(checkpoint, "trainer_state.json").read_text())["global_step"]


@pytest.mark.parametrize("setup", SETUPS)
def test_resume_from_every_checkpoint(setup):
    arguments, options = SETUPS[setup]
    history = History()
    saving = [*create_callbacks(), Checkpoint("run", "1 step", keep=None), history]
    whole = train_model(saving, arguments | SAVE_EACH_STEP, **options)
    assert history.changes
    checkpoints = [*Path("trainer_output").glob("checkpoint-*"), *Path("run").glob("*.hf")]
    assert len(checkpoints) == 2 * len(whole.rates)
    for checkpoint in checkpoints:
        resumed = train_model(create_callbacks(), arguments, resume=checkpoint, **options)
        resumed.assert_continues(whole, get_step(checkpoint))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_resume_with_random_workers(is_persistent):
    arguments = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    arguments |= {"dataloader_persistent_workers": is_persistent, "eval_strategy": "no"}
    options = {"data_collator": collate_with_masking}
    whole = train_model([], arguments | SAVE_EACH_STEP, **options)
    for step in (2, 3, 4):
        resumed = train_model([], arguments, resume=f"trainer_output/checkpoint-{step}", **options)
        resumed.assert_continues(whole, step)


def test_resume_restores_the_collators_own_generator():
    class Collator:
        def __init__(self):
            self.generator = torch.Generator().manual_seed(0)

        def __call__(self, samples):
            return collate_with_masking(samples, self.generator)

    whole = train_model([], SAVE_EACH_STEP, data_collator=Collator())
    for step in range(1, 6):
        resumed = train_model([], resume=f"trainer_output/checkpoint-{step}", data_collator=Collator())
        resumed.assert_continues(whole, step)


def test_late_resume_does_not_load_the_consumed_samples():
    class Dataset(list):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    def train(job, arguments):
        arguments = {"train_sampling_strategy": "random", **arguments}
        job.loss = lambda update_count, batch: batches.append(batch) or 1.0
        train_job(job, [TransformersCallback([])], arguments, train_dataset=Dataset(range(100)))

    loaded = []
    batches = []
    train(Job(epochs=1), {"save_strategy": "steps", "save_steps": 90})
    loaded.clear()
    train(Job(epochs=1, resume="trainer_output/checkpoint-90"), {})
    assert batches[100:] == batches[90:100]
    assert len(loaded) < 25


def test_repeated_resumes_continue_one_run():
    options = {"data_collator": collate_with_masking}
    whole = train_model(create_callbacks(), **options)
    for step in range(6):
        callbacks = [*create_callbacks(), Checkpoint("run"), Recorder({("step_end", step): STOP_TRAINING})]
        last = train_model(callbacks, resume=Checkpoint.latest("run"), **options)
        assert last.inputs == {step: whole.inputs[step]}
    last.assert_continues(whole, 5)


def test_saving_does_not_change_the_run():
    plain = train_model(None, data_collator=collate_with_masking)
    saving = train_model([Checkpoint("run", "1 step")], SAVE_EACH_STEP, data_collator=collate_with_masking)
    saving.assert_continues(plain, 0)


@pytest.mark.parametrize(
    ("event", "step"),
    [
        ("step_begin", 3),
        ("step_begin", 4),
        ("step_end", 1),
        ("step_end", 2),
        ("eval_end", 2),
        ("epoch_begin", 3),
    ],
)
def test_resume_after_a_stop(event, step):
    arguments = {"eval_strategy": "steps", "eval_steps": 2}
    options = {"data_collator": collate_with_masking}
    whole = train_model(create_callbacks(), arguments, **options)
    stop = Recorder({(event, step): STOP_TRAINING})
    train_model([*create_callbacks(), stop, Checkpoint("run", "9 epochs")], arguments, **options)
    checkpoint = Checkpoint.latest("run")
    resumed = train_model(create_callbacks(), arguments, resume=checkpoint, **options)
    resumed.assert_continues(whole, step + (event == "step_end"))


def test_sigterm_saves_and_exits():
    def send_sigterm(ctx):
        if ctx.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    whole = train_model(create_callbacks())
    handler = signal.getsignal(signal.SIGTERM)
    guarded = [*create_callbacks(), Checkpoint("run", "9 epochs"), Preemption()]
    with pytest.raises(SystemExit) as exit_info:
        train_model([*guarded, LambdaCallback(step_begin=send_sigterm)])
    assert exit_info.value.code == 75
    assert signal.getsignal(signal.SIGTERM) == handler
    train_model(guarded, resume=Checkpoint.latest("run")).assert_continues(whole, 4)


def test_jit_checkpoint_resumes():
    class RequestJitCheckpoint(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 1:
                manager = signal.getsignal(signal.SIGTERM).__self__
                manager.is_checkpoint_requested = True

    arguments = {"eval_strategy": "steps", "eval_steps": 2}
    whole = train_model(create_callbacks(), arguments)
    jit = arguments | {"enable_jit_checkpoint": True}
    train_model(create_callbacks(), jit, trainer_callbacks=[RequestJitCheckpoint()])
    train_model(create_callbacks(), arguments, resume=True).assert_continues(whole, 2)


def test_resume_from_a_url():
    url = "memory://trainer-run"
    try:
        whole = train_model([*create_callbacks(), Checkpoint(url, "4 steps", monitor="val_loss", mode="max")])
        with fsspec.open(f"{Checkpoint.best(url)}/trainer_state.json") as file:
            step = json.load(file)["global_step"]
        train_model(create_callbacks(), resume=Checkpoint.best(url)).assert_continues(whole, step)
    finally:
        fsspec.filesystem("memory").rm(url, recursive=True)


def test_checkpoint_is_a_trainer_directory_that_rotation_keeps():
    arguments = {"output_dir": "run", "save_total_limit": 1, "save_only_model": True, **SAVE_EACH_STEP}
    whole = train_model([Checkpoint("run", "2 steps", keep=None)], arguments)
    checkpoints = sorted(Path("run").glob("*.hf"))
    assert [get_step(each) for each in checkpoints] == [2, 4, 6]
    assert [each.name for each in Path("run").glob("checkpoint-*")] == ["checkpoint-6"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoints[-1])
    torch.testing.assert_close(loaded.state_dict(), whole.weights, rtol=0, atol=0)
    train_model(None, resume=checkpoints[1]).assert_continues(whole, 4)


def test_average_is_evaluated_and_resumes_exactly():
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, **SAVE_EACH_STEP}
    whole = train_model([EMA("2 steps"), Checkpoint("run", "9 epochs", monitor="val_loss")], arguments)
    state = whole.trainer.state
    assert whole.trainer.evaluate()["eval_loss"] == state.best_metric
    best = transformers.AutoModelForCausalLM.from_pretrained(Checkpoint.best("run"))
    torch.testing.assert_close(best.state_dict(), whole.weights, rtol=0, atol=0)
    assert state.best_metric != train_model([], arguments | {"output_dir": "plain"}).trainer.state.best_metric
    for step in (1, 4):
        resumed = train_model([EMA("2 steps")], arguments, resume=f"trainer_output/checkpoint-{step}")
        resumed.assert_continues(whole, step)


def test_schedule_free_optimizer_resumes_exactly():
    arguments = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
    whole = train_model([Checkpoint("run", "1 step", keep=None)], arguments | SAVE_EACH_STEP)
    assert not whole.trainer.optimizer.param_groups[0]["train_mode"]
    for checkpoint in ("trainer_output/checkpoint-2", *Path("run").glob("step-00000003*")):
        train_model([], arguments, resume=checkpoint).assert_continues(whole, get_step(checkpoint))


def test_background_checkpoint_holds_the_state_of_its_step():
    train_model([Checkpoint("run", "1 step", keep=None)], SAVE_EACH_STEP)
    for checkpoint in Path("run").glob("*.hf"):
        expected = Path(f"trainer_output/checkpoint-{get_step(checkpoint)}")
        assert sorted(os.listdir(checkpoint)) == sorted(os.listdir(expected))
        assert (checkpoint / "model.safetensors").read_bytes() == (
            expected / "model.safetensors"
        ).read_bytes()
        saved = [torch.load(each / "optimizer.pt")["state"] for each in (checkpoint, expected)]
        torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_engine_checkpoint_is_written_in_place(monkeypatch):
    whole = train_model(create_callbacks())
    checkpoint_io = "epochend.callbacks.adapters.transformers.checkpoint_io.TrainerCheckpointIO"
    monkeypatch.setattr(f"{checkpoint_io}._is_saved_by_engine", lambda self: True)
    train_model([*create_callbacks(), Checkpoint("run", "4 steps")])
    checkpoint = min(Path("run").glob("*.hf"))
    train_model(create_callbacks(), resume=checkpoint).assert_continues(whole, 4)


def test_trainable_only_omits_frozen_weights():
    def create_partly_frozen_gpt():
        model = create_gpt()
        model.transformer.h.requires_grad_(False)
        return model

    saving = [Checkpoint("run", "4 steps", trainable_only=True)]
    whole = train_model(saving, model=create_partly_frozen_gpt)
    checkpoint = min(Path("run").glob("*.hf"))
    assert b"transformer.h." not in (checkpoint / "model.safetensors").read_bytes()
    train_model([], model=create_partly_frozen_gpt, resume=checkpoint).assert_continues(whole, 4)


def test_best_weights_are_in_the_trainers_checkpoints():
    def create_adapter():
        return [TransformersCallback([EarlyStopping("eval_loss", 3, restore_best_weights=True)])]

    settings = {"epochs": 9, "batches": 1, "val": by_epoch([3, 1, 2], 1)}
    with pytest.raises(Killed):
        train_job(Job(kill_at=3, **settings), create_adapter(), {"save_strategy": "epoch"})
    job = Job(resume=True, **settings)
    train_job(job, create_adapter())
    assert (len(job.moves), job.weight) == (2, pytest.approx(-0.2))


def test_new_rates_of_the_users_optimizer_apply_on_resume():
    def train(group_rates, **settings):
        def create_optimizers(model):
            groups = [{"params": [model.w], "lr": group_rates[0]}, {"params": [], "lr": group_rates[1]}]
            return MeasuredSGD(groups, 1.0, model), None

        job = Job(**settings)
        adapter = TransformersCallback([LRScheduler(schedules.cosine())])
        train_job(job, [adapter], {"save_strategy": "epoch"}, optimizers=create_optimizers)
        return job

    with pytest.raises(Killed):
        train((0.1, 0.2), kill_at=9)
    assert train((0.05, 0.2), resume=True).moves == rates(0.05 * cosine(step, 16) for step in range(8, 16))


def test_new_learning_rate_argument_applies_on_resume():
    with pytest.raises(Killed):
        train_job(
            Job(epochs=1, kill_at=2),
            [TransformersCallback([])],
            {"lr_scheduler_type": "linear", **SAVE_EACH_STEP},
        )
    job = Job(epochs=1, lr=0.4, resume=True)
    train_job(job, [TransformersCallback([])], {"lr_scheduler_type": "linear"})
    assert job.moves == rates([0.2, 0.1])


def test_new_weight_decay_applies_on_resume():
    train_model([], {"weight_decay": 0.1, "adam_beta2": 0.9, "max_steps": 1, **SAVE_EACH_STEP})
    trainer = train_model([], {"weight_decay": 0.3, "adam_beta2": 0.8, "max_steps": 2}, resume=True).trainer
    groups = trainer.optimizer.param_groups
    assert [(group["weight_decay"], group["betas"][1]) for group in groups] == [(0.3, 0.8), (0, 0.8)]


def test_new_rate_applies_on_resume_with_an_adapter_that_was_added_later():
    def train(job):
        trainer = create_trainer(job, [], SAVE_EACH_STEP)
        trainer.add_callback(TransformersCallback([LRScheduler(schedules.linear(warmup="2 steps"))]))
        trainer.train(resume_from_checkpoint=job.resume)
        return job.moves

    with pytest.raises(Killed):
        train(Job(epochs=1, kill_at=1))
    assert train(Job(epochs=1, lr=0.4, resume=True)) == rates([0.4, 0.4, 0.2])


@pytest.mark.parametrize("has_schedule", [True, False])
@pytest.mark.parametrize(
    ("before", "kill_at", "after", "first_batch"),
    [(2, 5, 1, 10), (2, 4, 1, 8), (1, 14, 2, 14), (1, 13, 4, 12)],
)
def test_changed_accumulation_keeps_the_position(before, kill_at, after, first_batch, has_schedule):
    def train(**settings):
        batches = []
        job = Job(epochs=3, batches=8, loss=lambda done, batch: batches.append(batch) or 1.0, **settings)
        adapter = TransformersCallback([LRScheduler(schedules.linear())] if has_schedule else [])
        trainer = train_job(job, [adapter], {"lr_scheduler_type": "linear", **SAVE_EACH_STEP})
        assert (trainer.state.global_step, trainer.state.epoch) == (trainer.state.max_steps, 3)
        return job.moves, batches

    with pytest.raises(Killed):
        train(accumulate=before, kill_at=kill_at)
    with pytest.raises(Killed):
        train(accumulate=after, kill_at=kill_at + 1, resume=True)
    moves, batches = train(accumulate=after, resume=True)
    assert batches == [batch % 8 for batch in range(first_batch + after, 24)]
    expected = [0.1 * (1 - batch / 24) for batch in range(first_batch + after, 24, after)]
    assert moves == pytest.approx(expected)


def test_ignore_data_skip_starts_the_data_again_and_ends_at_max_steps():
    with pytest.raises(Killed):
        train_job(
            Job(epochs=2, kill_at=3),
            [TransformersCallback([LRScheduler(schedules.linear())])],
            SAVE_EACH_STEP,
        )
    batches = []
    job = Job(epochs=2, resume=True, loss=lambda done, batch: batches.append(batch) or 1.0)
    train_job(job, [TransformersCallback([LRScheduler(schedules.linear())])], {"ignore_data_skip": True})
    assert batches == [0, 1, 2, 3, 0]
    assert job.moves == rates(0.1 * (1 - step / 8) for step in range(3, 8))


def test_checkpoint_without_the_runs_state_is_rejected():
    train_job(Job(epochs=1), [], SAVE_EACH_STEP)
    job = Job(resume=True)
    with pytest.raises(ValueError, match="checkpoint-4 holds no epochend state"):
        train_job(job, [TransformersCallback([])])
    assert job.moves == []
