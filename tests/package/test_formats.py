"""What earlier releases saved still opens. The samples are the reference job, killed after 10 steps."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import reference_job
from hosts import rates, run
from one_weight import Weight

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler, MultiplicativeLRLambda

SAMPLES = Path(__file__).parents[1] / "formats/1"
STATE = json.loads((SAMPLES / "state.json").read_text())


def create_hook(weight):
    return LoopHook(weight.optimizer, reference_job.callbacks(), epochs=10, steps_per_epoch=3)


def test_format_1_state_resumes():
    weight = Weight()
    hook = create_hook(weight)
    hook.load_state_dict(STATE)
    for epoch in hook.epochs():
        for _ in hook.batches(range(3)):
            weight.train(hook, 1)
        hook.eval_end({"val_loss": reference_job.VALUES[epoch]})
    assert weight.moves == rates(reference_job.expected()[10:])


@pytest.mark.parametrize("host", ["lightning", "torch", "paddle", "numpy"])
def test_format_1_checkpoint_and_history_resume(host, caplog):
    shutil.copytree(SAMPLES / host, "run")
    history = History("run/history.jsonl")
    callbacks = [*reference_job.callbacks(), Checkpoint("run", "1 step", keep=1), history]
    job = run(host, callbacks, resume=Checkpoint.latest("run"), **reference_job.JOB)
    assert job.moves == rates(reference_job.expected()[10:])
    assert history.lr[:] == rates(reference_job.expected())
    assert not [record for record in caplog.records if record.name == "epochend"]


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/resume.md").read_text(encoding="utf-8")
    state = create_hook(Weight()).state_dict()
    keys = [*state, *(key for part in ("position", "clocks", "plan", "rates") for key in state[part])]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(epochend=2), "newer state format 2.*Upgrade"),
        (lambda state: state.pop("epochend"), "holds no epochend state"),
        (lambda state: state["position"].pop("step"), "damaged: position.step"),
        (lambda state: state["rates"].update(peaks=[-1.0]), "damaged"),
    ],
)
def test_state_that_cannot_be_read_changes_nothing(change, message):
    weight, state = Weight(), copy.deepcopy(STATE)
    hook = create_hook(weight)
    change(state)
    with pytest.raises(ValueError, match=message):
        hook.load_state_dict(state)
    assert weight.train(hook, 2) == rates(reference_job.expected()[:2])


def test_state_stays_small():
    cuts = LRScheduler(MultiplicativeLRLambda(0.9999), "1 step")
    hook = LoopHook(
        Weight().optimizer, [*reference_job.callbacks(), cuts, History("history.jsonl")], steps=9000
    )
    for epoch in hook.epochs():
        for _ in hook.batches(range(1 + epoch % 3)):
            hook.step_end(1.0)
        hook.eval_end({"val_loss": -epoch})
    assert hook.step == 9000
    assert len(json.dumps(hook.state_dict())) < 10_000
