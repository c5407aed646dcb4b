"""TransformersCallback on two ranks."""

import os
import signal
from pathlib import Path

import pytest
import reference_job
import torch.distributed as dist
from hosts import Recorder, rates, run
from tiny_transformers import collate_with_masking, create_samples, train_model

from epochend.callbacks import Checkpoint, LRScheduler, Preemption, ReduceOnPlateau
from epochend.core import STOP_TRAINING, LambdaCallback, schedules

OPTIONS = {"train_dataset": create_samples(20), "data_collator": collate_with_masking}


def create_callbacks():
    return [
        LRScheduler(schedules.cosine(warmup="2 steps", final=0.1)),
        ReduceOnPlateau("val_loss", factor=0.5, patience=1, threshold=0.9),
    ]


def test_reference_job(rank):
    job = run("transformers", reference_job.callbacks(), **reference_job.JOB)
    assert job.moves == rates(reference_job.expected())


def test_stop_on_one_rank_stops_both(rank):
    recorder = Recorder({("step_begin", 5): STOP_TRAINING} if rank == 1 else {})
    job = run("transformers", [recorder], epochs=2, loss=lambda update_count, batch: float(rank))
    assert len(job.moves) == 5
    assert recorder.of("epoch_end", "metrics")[0] == {"loss": 0.5}


def test_resume_from_every_checkpoint(rank):
    arguments = {"eval_strategy": "steps", "eval_steps": 2}
    saving = [*create_callbacks(), Checkpoint("run", "1 step", keep=None)]
    whole = train_model(saving, arguments | {"save_strategy": "steps", "save_steps": 1}, **OPTIONS)
    dist.barrier()
    for step in range(1, 7):
        for checkpoint in (f"trainer_output/checkpoint-{step}", *Path("run").glob(f"step-{step:08}*")):
            train_model(create_callbacks(), arguments, resume=checkpoint, **OPTIONS).assert_continues(
                whole, step
            )
    assert len(list(Path("run").glob("step-*"))) == 6


def test_sigterm_on_one_rank_saves_both(rank):
    def send_sigterm(ctx):
        if (rank, ctx.step) == (1, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    whole = train_model(create_callbacks(), **OPTIONS)
    guarded = [*create_callbacks(), Checkpoint("run", "9 epochs"), Preemption()]
    with pytest.raises(SystemExit, match="75"):
        train_model([*guarded, LambdaCallback(step_begin=send_sigterm)], **OPTIONS)
    dist.barrier()
    resumed = train_model(guarded, resume=Checkpoint.latest("run"), **OPTIONS)
    resumed.assert_continues(whole, min(resumed.rates))
    assert min(resumed.rates) in (2, 3)
