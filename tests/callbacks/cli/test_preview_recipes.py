"""`epochend preview FILE --from SOURCE`."""

import json
import math
import os
from pathlib import Path

import pytest
from command_line import get_column
from hosts import rates

PADDLEOCR = """\
Global:
  epoch_num: &epochs 3
  image_shape: !!python/tuple [3, 48, 320]
  debug: !!python/object/apply:os.mkdir [executed]
  save_dir: ${output}/model
  debug: false
Optimizer:
  name: Adam
  lr: {name: Piecewise, decay_epochs: [1], values: [0.3, 3e-2]}
"""


def preview_rates(epochend, content, source, *flags, name="config.yml"):
    Path(name).write_text(content)
    return get_column(epochend("preview", name, "--from", source, "--csv", *flags))


def test_ocr_config_is_read_as_data(epochend):
    assert preview_rates(epochend, PADDLEOCR, "paddleocr", "--steps-per-epoch", 2) == rates(
        [0.3] * 2 + [0.03] * 4
    )
    assert not os.path.exists("executed")


def test_transformers_arguments_need_no_flag_with_max_steps(epochend):
    config = {"learning_rate": 0.2, "lr_scheduler_type": "linear", "warmup_ratio": 0.2, "max_steps": 10}
    expected = [0.2 * min(step / 2, (10 - step) / 8) for step in range(10)]
    assert preview_rates(epochend, json.dumps(config), "transformers", name="config.json") == rates(expected)


def test_mmengine_config_takes_its_rate_from_the_optimizer(epochend):
    config = {
        "optim_wrapper": {"optimizer": {"lr": 0.4}},
        "param_scheduler": [{"type": "CosineAnnealingLR", "T_max": 5, "by_epoch": False}],
        "train_cfg": {"max_iters": 5},
    }
    expected = [0.2 * (1 + math.cos(math.pi * step / 5)) for step in range(5)]
    assert preview_rates(epochend, json.dumps(config), "mmengine") == rates(expected)


@pytest.mark.parametrize(
    ("content", "name", "source", "fragments"),
    [
        (PADDLEOCR, "a.yml", "paddleocr", ["a.yml", "3 epochs", "--steps-per-epoch N"]),
        (PADDLEOCR.replace("epoch_num", "x"), "a.yml", "paddleocr", ["--steps N"]),
        (
            PADDLEOCR.replace("Piecewise", "Piecwise"),
            "a.yml",
            "paddleocr",
            ["a.yml, line 9", "Optimizer.lr.name", "'Piecewise'"],
        ),
        (PADDLEOCR, "a.yml", "padleocr", ["Did you mean 'paddleocr'"]),
        ("import os; os.mkdir('executed')", "a.py", "mmengine", ["a.py", "not executed", "JSON"]),
        ("#" * 1_000_001, "a.yml", "transformers", ["at most 1,000,000 bytes"]),
    ],
    ids=["epoch size", "length", "name", "source", "python", "size"],
)
def test_error_names_the_file_and_the_fix(epochend, content, name, source, fragments):
    Path(name).write_text(content)
    message = epochend("preview", name, "--from", source, code=1)
    assert [fragment for fragment in fragments if fragment not in message] == []
    assert not os.path.exists("executed")


def test_plan_with_a_length_in_tokens(epochend):
    Path("tokens.yaml").write_text(
        "{lr: 1, length: 4K tokens, callbacks: [{type: LRScheduler, schedule: linear}]}"
    )
    text = epochend("preview", "tokens.yaml", "--csv", "--tokens-per-step", 1000)
    assert get_column(text) == rates([1, 0.75, 0.5, 0.25])
    text = epochend("preview", "tokens.yaml", "--csv", "--length", "2 steps")
    assert get_column(text) == rates([1, 0.5])
    assert "tokens_per_step" in epochend("preview", "tokens.yaml", code=1)
