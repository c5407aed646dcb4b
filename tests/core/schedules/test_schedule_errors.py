"""Bad input is rejected early, with the value and the fix."""

import math
import pickle
from functools import reduce

import pytest

from epochend.core import schedules as S
from epochend.core.schedules.binding import bind_groups
from epochend.core.units.run_length import RunLength


def get_by_step(name, **arguments):
    return S.get(name, interval="step", **arguments)


def create_nested(depth):
    return reduce(lambda inner, _: {"type": "sequence", "phases": [inner]}, range(depth), {"type": "linear"})


def create_doubled(depth):
    return reduce(
        lambda inner, _: {"type": "sequence", "phases": [inner] * 2}, range(depth), {"type": "linear"}
    )


BUILD_ERRORS = [
    (lambda: S.get("cosin"), "Did you mean 'cosine'"),
    (lambda: S.get("NoamDecay"), "Did you mean 'paddle.NoamDecay'"),
    (lambda: S.get("get_cosine_schedule_with_warmup"), "Did you mean 'transformers.cosine'"),
    (lambda: S.get("Polynomial", learning_rate=1e-320, end_lr=1), "at least 1e-50"),
    (lambda: S.restarts("2 steps", growth=1e200), "growth of restarts must be at most"),
    (lambda: S.get("os.system"), "Unknown schedule"),
    (lambda: S.cosine(warmpu="5%"), "Did you mean 'warmup'"),
    (lambda: S.get("cosine", warmup_steps=5), "Did you mean 'warmup'"),
    (lambda: get_by_step("StepLR", stepsize=2), "Did you mean 'step_size'"),
    (lambda: get_by_step("PolynomialLR", total_steps=2), "Did you mean 'total_iters'"),
    (lambda: get_by_step("StepLR"), "needs the argument step_size"),
    (lambda: get_by_step("StepLR", step_size=2.5), "whole number.*2.5"),
    (lambda: S.get("StepLR", step_size=2), 'interval="step" or interval="epoch"'),
    (lambda: S.get("paddle.NoamDecay", d_model=8, warmup_steps=2), "needs interval="),
    (lambda: S.get("warmup_step", interval="epoch"), "must be 'step'; got 'epoch'"),
    (lambda: S.get("warmup_noam", warmup_steps=0), "at least 1 warm-up step"),
    (lambda: get_by_step("StepLR", step_size=2, warmup_ratio=0.1), "warmup_ratio=0.1.*would ignore"),
    (lambda: S.get("transformers.constant", num_warmup_steps=5), "constant_with_warmup"),
    (lambda: S.cosine(warmup=500), "bare number 500"),
    (lambda: S.cosine(final=math.nan), "final of cosine.*nan"),
    (lambda: S.cosine(final=-1), "0 or more; got -1"),
    (lambda: S.cosine(final=0.1, min_lr=0.1), "not both"),
    (lambda: S.cosine(warmup="9 steps", length="8 steps"), "'9 steps', is longer than"),
    (lambda: S.wsd(ease="cosin"), "Did you mean 'cosine'"),
    (lambda: S.step("0 steps"), "more than 0"),
    (lambda: S.multistep(["9 steps", "3 steps"]), "rising order.*9 steps"),
    (lambda: S.multistep("9 steps"), "must be a list"),
    (lambda: get_by_step("paddle.MultiStepDecay", learning_rate=1, milestones=[9, 3]), r"\[9.0, 3.0\]. Sort"),
    (lambda: S.inverse_sqrt(), "warmup= or timescale="),
    (lambda: get_by_step("LambdaLR", lr_lambda="lambda t: 1"), "must be a function"),
    (
        lambda: get_by_step("OneCycleLR", max_lr=0.1) * get_by_step("OneCycleLR", max_lr=0.1),
        "both name an absolute",
    ),
    (
        lambda: get_by_step("ChainedScheduler", schedulers=[get_by_step("LambdaLR", lr_lambda=abs)]),
        r"write a \* b",
    ),
    (lambda: get_by_step("SequentialLR", schedulers=[S.linear()], milestones=[1]), "one milestone fewer"),
    (lambda: S.sequence(S.linear(), abs), "from_function"),
    (lambda: S.from_function(abs).to_config(), "only plain data"),
    (lambda: S.from_config({"name": "cosine"}), r"the keys \['name'\]"),
    (lambda: S.from_config(create_nested(5000)), "nested 32 deep"),
    (lambda: S.from_config(create_doubled(30)), "at most 20000"),
    (lambda: S.from_decay(("inverse_time", 1)), "Did you mean 'inverse time'"),
    (lambda: S.from_decay(("step", 1)), "step_size, gamma"),
    (
        lambda: get_by_step("CyclicLR", base_lr=[0.1, 0.2], max_lr=[1, 2, 3]),
        "one value for each parameter group",
    ),
    (lambda: get_by_step("OneCycleLR", max_lr=[]), "empty list"),
    (lambda: get_by_step("StepLR", step_size="2.000"), "thousands separator"),
    (lambda: S.from_decay("step"), "is a tuple"),
]


@pytest.mark.parametrize(("build", "message"), BUILD_ERRORS, ids=[row[1] for row in BUILD_ERRORS])
def test_invalid_arguments_raise_at_build(build, message):
    with pytest.raises(ValueError, match=message):
        build()


TEN_STEP_RUN = S.Run(RunLength(10), lr=0.1)
BIND_ERRORS = [
    (S.cosine(), S.Run(), "steps="),
    (S.constant(warmup="5%"), S.Run(), "steps="),
    (S.cosine(warmup="1 epoch"), TEN_STEP_RUN, "steps_per_epoch="),
    (S.cosine(warmup="11 steps"), TEN_STEP_RUN, r"'11 steps'.*longer than the run \(10 steps\)"),
    (S.constant(warmup="11 steps"), TEN_STEP_RUN, "longer than the run"),
    (S.sequence(S.ramp(0, 1, "11 steps"), S.cosine()), TEN_STEP_RUN, "phases before cosine"),
    (S.wsd(warmup="6 steps", decay="5 steps"), TEN_STEP_RUN, "does not fit"),
    (S.wsd(decay="5 tokens"), TEN_STEP_RUN, "same unit"),
    (S.multistep(["9 steps", "50%"]), TEN_STEP_RUN, "rising order"),
    (S.cosine(min_lr=0.2), TEN_STEP_RUN, "above the learning rate"),
    (S.cosine(min_lr=0.01), S.Run(RunLength(10)), "Give lr="),
    (S.sequence(S.constant(), S.linear()), TEN_STEP_RUN, "Give it length="),
    (S.repeat(S.linear()), TEN_STEP_RUN, "Give it length="),
    (S.repeat(S.linear(length="0 steps")), TEN_STEP_RUN, "length 0"),
    (S.repeat(S.linear(warmup="2 steps", length="9 tokens")), TEN_STEP_RUN, "one clock"),
    (
        get_by_step("ChainedScheduler", schedulers=[get_by_step("CosineAnnealingLR", T_max=5)]),
        TEN_STEP_RUN,
        "until T_max",
    ),
    (S.get("Polynomial", learning_rate=0.1, last_epoch=3), S.Run(RunLength(9), resumed=True), "count twice"),
]


@pytest.mark.parametrize(("schedule", "run", "message"), BIND_ERRORS, ids=[row[2] for row in BIND_ERRORS])
def test_unsuitable_run_raises_at_bind(schedule, run, message):
    with pytest.raises(ValueError, match=message):
        schedule.bind(run)


@pytest.mark.parametrize(
    "schedule",
    [
        S.from_function(lambda t: -1.0),
        S.from_function(lambda t: math.nan),
        S.from_function(lambda t: None),
        S.from_function(lambda t: 10.0**t),
        S.exponential(10, "1 step"),
        S.from_function(lambda t: 1e300) * 1e50,
        get_by_step("MultiplicativeLR", lr_lambda=lambda t: 10),
    ],
    ids=repr,
)
def test_invalid_factor_raises_at_its_step(schedule):
    with pytest.raises(ValueError, match=r"finite|too large"):
        schedule.at(1000)


@pytest.mark.parametrize(
    "name",
    [
        "ReduceLROnPlateau",
        "paddle.ReduceOnPlateau",
        "transformers.reduce_lr_on_plateau",
        "transformers.greedy",
    ],
)
def test_metric_driven_names_point_to_the_callback(name):
    with pytest.raises(ValueError, match=r"callback ReduceOnPlateau\("):
        S.get(name)


def test_per_group_list_must_match_the_group_count():
    schedule = 0.5 * get_by_step("OneCycleLR", max_lr=[0.1, 0.2])
    with pytest.raises(ValueError, match=r"list of 2 values.*applied to 3 groups"):
        bind_groups(schedule, TEN_STEP_RUN, [1.0, 1.0, 1.0])


@pytest.mark.parametrize(
    ("config", "key_path"),
    [
        ("cosin", ()),
        ({"type": "cosin"}, ("type",)),
        ({"type": "step"}, ()),
        ({"type": "cosine", "warmpu": "5%"}, ("warmpu",)),
        ({"type": "cosine", "warmup": "9 steps", "length": "8 steps"}, ("warmup",)),
        ({"type": "step", "every": "0 steps"}, ("every",)),
        ({"type": "multistep", "milestones": ["1 step", 2]}, ("milestones", 1)),
        ({"type": "sequence", "phases": [{"type": "linear"}, 3]}, ("phases", 1)),
        (
            {"type": "sequence", "phases": [{"type": "linear"}, {"type": "wsd", "ease": "x"}]},
            ("phases", 1, "ease"),
        ),
        ({"type": "repeat", "schedule": {"type": "lineal"}}, ("schedule", "type")),
        ({"type": "StepLR", "step_size": 1, "warmup_steps": 2, "interval": "step"}, ("warmup_steps",)),
        (
            {"type": "transformers.cosine", "scheduler_specific_kwargs": {"num_cycles": -1}},
            ("scheduler_specific_kwargs", "num_cycles"),
        ),
    ],
    ids=str,
)
def test_error_has_the_key_path_of_the_invalid_value(config, key_path):
    with pytest.raises(ValueError) as caught:
        S.from_config(config)
    assert caught.value.key_path == pickle.loads(pickle.dumps(caught.value)).key_path == key_path


@pytest.mark.usefixtures("own_registry")
def test_error_of_a_registered_builder_keeps_its_type_and_gets_a_key_path():
    S.register("test_broken")(lambda: 3)
    with pytest.raises(TypeError, match="must return a schedule") as caught:
        S.from_config({"type": "repeat", "schedule": {"type": "test_broken"}})
    assert caught.value.key_path == ("schedule",)
