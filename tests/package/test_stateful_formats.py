"""Format-1 samples that hold every stateful callback. `expected.json` is how their release continued them."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import stateful_job
from hosts import rates

from epochend.callbacks import Checkpoint
from epochend.callbacks.checkpointing.state_reader import read_states

SAMPLES = Path(__file__).parents[1] / "formats/1/stateful"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize("host", ["lightning", "torch", "paddle", "numpy"])
def test_resume_continues_anneals_cuts_incidents_and_best_weights(host):
    shutil.copytree(SAMPLES / host, "run")
    result = stateful_job.run_stateful_job(host, crash=False)
    assert result["moves"] == rates(EXPECTED[host]["moves"])
    assert result["weight"] == pytest.approx(EXPECTED[host]["weight"], rel=1e-12)
    assert result["incident_count"] == EXPECTED[host]["incident_count"] == 1


def test_sample_holds_state_of_every_stateful_callback():
    states = read_states(Checkpoint.latest(SAMPLES / "torch"))["run"]["callbacks"]
    assert {key.partition("(")[0].partition("[")[0] for key in states} == {
        *("Checkpoint", "EarlyStopping", "History", "LRScheduler"),
        *("ReduceOnPlateau", "Rollback", "Steering", "TimeBudget"),
    }
    assert states["Steering"]["anneal"] and states["TimeBudget"]["anneal"]


def test_resume_continues_shuffle_dropout_optimizer_and_state_objects():
    shutil.copytree(SAMPLES / "network", "run")
    result, expected = stateful_job.run_network_job(), EXPECTED["network"]
    assert result["samples"] == expected["samples"]
    assert result["accuracies"] == pytest.approx(expected["accuracies"])
    assert result["average"] == pytest.approx(expected["average"], rel=1e-6)


def test_pickled_schedules_load():
    loaded = pickle.loads((SAMPLES / "schedules.pickle").read_bytes())
    assert loaded == stateful_job.create_schedules()
    for schedule, values in zip(loaded, EXPECTED["schedules"], strict=True):
        assert schedule.values(12, lr=0.1) == rates(values)
