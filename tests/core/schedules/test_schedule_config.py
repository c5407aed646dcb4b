"""Schedules by name and from plain data."""

import pickle
import pickletools
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from epochend.core import schedules as S

METADATA = {"__help_info__": {}, "__cfg_check_funcs__": [], "is_ready_for_run": True, "warmup_ratio": 0.0}


@S.register("test_halving")
def halving(gamma=0.5, first=1.0):
    """Halves at every step."""
    return lambda t: first * gamma**t


@S.register("test_warmed")
def warmed(inner, warmup="2 steps"):
    return inner * S.constant(warmup=warmup)


def test_yaml_with_nested_schedules_and_numbers_as_text():
    config = yaml.safe_load("""
        type: sequence
        phases:
          - {type: ramp, start: 1e-1, end: 1, length: 1 step}
          - {type: linear, min_lr: 2e-2, length: 2 steps}
    """)
    assert S.from_config(config).values(4, lr=0.1) == pytest.approx([0.01, 0.1, 0.06, 0.02])
    assert S.from_config(OmegaConf.create(config)) == S.from_config(config)
    assert S.from_config("cosine") == S.cosine()


def test_registered_functions_build_by_name_and_round_trip():
    schedule = S.get("test_warmed", inner={"type": "test_halving", "gamma": "25e-2"})
    assert schedule == warmed(halving(0.25))
    assert schedule.values(3) == [0.5, 0.25, 0.0625]
    assert S.from_config(schedule.to_config()) == pickle.loads(pickle.dumps(schedule)) == schedule
    assert S.describe("test_halving")[1:] == ("registered", "(gamma=0.5, first=1.0)", "Halves at every step.")


@pytest.mark.parametrize("name", ["cosine", "StepLR", "", "test_halving"])
def test_duplicate_name_is_rejected(name):
    with pytest.raises(ValueError, match="is taken"):
        S.register(name)(lambda: S.constant())


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"type": ""}, [1, 1, 1, 1]),
        ({"type": "warmup_step", "warmup_ratio": 0.6}, [0, 0.5, 1, 0.5]),
        ({"type": "warmup_noam", "warmup_ratio": 0.25}, [1, 1, 2**-0.5, 3**-0.5]),
        ({"type": "StepLR", "step_size": 2, "warmup_steps": 0, "total_steps": 4}, [1, 1, 0.1, 0.1]),
        ({"type": "test_halving"}, [1, 0.5, 0.25, 0.125]),
        ({"type": "linear"}, [1, 0.75, 0.5, 0.25]),
    ],
)
def test_federatedscope_configs_load_unchanged(config, expected):
    assert S.get(**{**METADATA, **config}, interval="step").values(4) == pytest.approx(expected)


def test_polynomial_takes_its_sizes_from_the_run():
    given = S.get("Polynomial", learning_rate=0.1, epochs=3, step_each_epoch=4, warmup_epoch=0.75)
    taken = S.get("Polynomial", learning_rate=0.1, warmup_epoch=0.75)
    assert taken.values(epochs=3, steps_per_epoch=4) == given.values(12)


def test_polynomial_warns_of_a_warm_up_that_it_cuts(caplog):
    S.get("Polynomial", learning_rate=0.1, epochs=3, warmup_epoch=10)
    assert "warmup_epoch=10" in caplog.text


def test_nested_names_share_the_interval():
    parts = [{"type": "ConstantLR", "factor": 0.5}, {"type": "ExponentialLR", "gamma": 0.1}]
    schedule = S.get("SequentialLR", schedulers=parts, milestones=[1], interval="epoch")
    assert schedule.values(epochs=3, steps_per_epoch=2) == [0.5, 0.5, 1, 1, 0.1, 0.1]
    assert S.from_config(schedule.to_config()) == pickle.loads(pickle.dumps(schedule)) == schedule


def test_every_name_is_described():
    assert all(S.describe(name).summary for name in S.names() if S.describe(name).source != "registered")


def test_no_name_imports_its_library():
    code = (
        "import sys; from epochend.core import optimizers, schedules;"
        "assert 'epochend.core.schedules.compat.torch' not in sys.modules; schedules.names();"
        "print(sorted({'torch', 'paddle', 'transformers', 'numpy', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_importing_the_base_class_loads_no_builder():
    code = (
        "import sys; from epochend.core.schedules import Schedule;"
        "print([name for name in sys.modules if name.startswith('epochend.core.schedules.')])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        == "['epochend.core.schedules.base']\n"
    )


def test_pickle_refers_only_to_public_names():
    schedule = S.multistep(["1.5 epochs"]) * S.get("StepLR", step_size=2, interval="step")
    strings = {
        argument for _, argument, _ in pickletools.genops(pickle.dumps(schedule)) if type(argument) is str
    }
    assert {text for text in strings if text.startswith(("epochend", "_"))} == {"epochend.core.schedules"}
    assert pickle.loads(pickle.dumps(schedule)) == schedule
