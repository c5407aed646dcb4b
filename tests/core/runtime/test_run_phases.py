"""The run's state machine, under arbitrary sequences of a loop's calls."""

import json
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from hosts import Recorder

from epochend.callbacks import LoopHook, LRScheduler
from epochend.core import STOP_TRAINING, optimizers, schedules

EVENT_CODES = {
    "begin": "B",
    "epoch_begin": "(",
    "step_begin": "[",
    "step_end": "]",
    "eval_end": "v",
    "epoch_end": ")",
    "end": "E",
}
STEP_COUNT = 50


def create_hook(callbacks):
    optimizer = optimizers.SGD([optimizers.Parameter(np.zeros(1))], 1.0)
    return LoopHook(optimizer, [LRScheduler(schedules.linear()), *callbacks], steps=STEP_COUNT), optimizer


def choose_calls(seed):
    calls = ["step_begin", "step_end", "step_end", "eval_end", "epoch_begin", "epoch_end", "begin"]
    return random.Random(seed).choices(calls, k=30)


def apply_call(hook, name):
    getattr(hook, name)(*[{f"metric_{hook.step}": 1.0}] * (name == "eval_end"))


@pytest.mark.parametrize("seed", range(40))
def test_any_calls_give_events_in_the_documented_order(seed):
    stop_event = random.Random(seed).choice(list(EVENT_CODES))
    recorder = Recorder({(stop_event, seed % 8): STOP_TRAINING})
    hook, optimizer = create_hook([recorder])
    with hook:
        for name in choose_calls(seed):
            if hook.should_stop:
                break
            apply_call(hook, name)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(1 - hook.step / STEP_COUNT)
    # A step that was opened and never reported has no `step_end`.
    assert re.fullmatch(
        r"B(\((\[v*\]|v)*(\[v*)?\))*E", "".join(EVENT_CODES[name] for name in recorder.names())
    )
    assert recorder.closed == 1


@pytest.mark.parametrize("seed", range(40))
def test_state_saved_between_any_calls_continues_with_the_same_events(seed):
    calls = choose_calls(seed)
    # A resume drops a repeated validation of the saved step, so the test makes one for each step at most.
    steps_done = [calls[:index].count("step_end") for index in range(len(calls))]
    calls = [
        name
        for index, name in enumerate(calls)
        if name != "eval_end" or "eval_end" not in calls[steps_done.index(steps_done[index]) : index]
    ]
    split = seed % len(calls)
    recorders = [Recorder() for _ in range(3)]
    uninterrupted, first, second = (create_hook([recorder])[0] for recorder in recorders)
    for name in calls:
        apply_call(uninterrupted, name)
    for name in calls[:split]:
        apply_call(first, name)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for name in calls[split:]:
        apply_call(second, name)
    expected, before, after = ([event for event in each.events if event[0] != "begin"] for each in recorders)
    assert before + after == expected


def test_failed_run_accepts_no_further_step():
    hook, _ = create_hook([Recorder({("step_end", 0): "not a signal"})])
    with suppress(TypeError):
        hook.step_end()
    with pytest.raises(RuntimeError, match="The run failed after 1 steps"):
        hook.step_end()
