"""With every stock callback at once, a killed and resumed run equals the uninterrupted run."""

import math

import pytest
from combined_job import CombinedJob, run_combined_job

from epochend.callbacks import History

SWEEP_END = 24
SETTINGS = {
    "step_count": 50,
    "checkpoint_period": "4 steps",
    "loss_factors": {31: math.nan},
    "commands": {37: ["--scale", 0.7]},
}
# In the sweep, before any checkpoint; at its end; after the skipped update; in mid-epoch after the command.
KILL_STEPS = (5, SWEEP_END, 33, 45)


def read_record(job):
    """The history as text, in which NaN equals NaN."""
    data = History.load(job.history_path).data
    fields = vars(data) | {"lr": data.lr[:], "loss": data.loss[:]}
    fields |= {name: sorted(fields[name].items()) for name in ("metrics", "metric_steps")}
    return {name: repr(value) for name, value in fields.items()}


@pytest.mark.parametrize("host", ["torch", "lightning", "transformers", "paddle", "hapi"])
def test_resumed_run_in_reverse_callback_order_equals_uninterrupted_run(host):
    expected = run_combined_job(host, CombinedJob("uninterrupted", **SETTINGS))
    for kill_at in (*KILL_STEPS, None):
        job = run_combined_job(host, CombinedJob("resumed", is_reversed=True, kill_at=kill_at, **SETTINGS))
    assert job.weights == expected.weights
    assert read_record(job) == read_record(expected)
    history = History.load(job.history_path)
    assert (history.status, len(history.lr), history.data.sweep_end) == ("finished", 50, SWEEP_END)
    assert history.metric_steps["grad_norm"] == list(range(50))
    causes = {change.cause.partition(":")[0] for change in history.changes}
    assert causes == {"LRFinder", "ReduceOnPlateau(val_loss)", "GradientGuard", "Steering"}
