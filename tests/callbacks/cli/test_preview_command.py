"""`epochend preview` and `epochend list`."""

import os
import re
import sys
from pathlib import Path

import pytest
from command_line import EXAMPLE, PLAN, RATES, get_column, split_lines
from hosts import cosine, rates, run

from epochend.callbacks import (
    from_config,
)
from epochend.callbacks.config import registry as config_names
from epochend.core import schedules


def test_csv_has_the_rates_that_the_file_trains_with(epochend):
    text = epochend("preview", "plan.yaml", "--csv")
    assert text.startswith("step,epoch,lr\n") and os.listdir() == ["plan.yaml"]
    assert get_column(text) == rates(RATES)
    assert (get_column(text, "step"), get_column(text, "epoch")) == (
        list(range(20)),
        [t // 4 for t in range(20)],
    )
    assert run("numpy", from_config("plan.yaml"), epochs=6, val=lambda done: 1).moves == rates(
        get_column(text)
    )


def test_chart_and_the_table(epochend):
    text = epochend("preview", "plan.yaml")
    lines = split_lines(text)
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 110
    assert lines[0] == "applied learning rate" and "step" in lines and re.search(r"0\.1┤.* A +B│", text)
    assert lines[lines.index("plan.yaml: 20 steps in 5 epochs") + 2 :] == [
        "0 0 0.025 warm-up starts",
        "3 0 0.1 peak",
        "4 1 0.1 cosine starts",
        f"12 3 {RATES[12]:.4g} A ReduceOnPlateau(val_loss): lr 0.1 to 0.05",
        f"19 4 {RATES[19]:.4g} last step",
        "20 B ReduceOnPlateau(val_loss): lr 0.05 to 0.025",
        "20 B stopped by EarlyStopping(val_loss)",
        "Left out of the preview: Checkpoint",
    ]


def test_colour_only_on_a_terminal(epochend, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[" in epochend("preview", "plan.yaml")
    monkeypatch.setenv("NO_COLOR", "1")
    assert not re.search(r"\x1b\[[\d;]*3\d", epochend("preview", "plan.yaml"))


def test_flags_override_the_files_values(epochend):
    def get_rates(*flags):
        return get_column(
            epochend("preview", "plan.yaml", "--csv", "--metric", "val_loss=9,8,7,6,5,4,3,2", *flags)
        )

    assert get_rates("--lr", "3e-4") == rates(3e-4 * cosine(step, 24, 4) for step in range(24))
    assert get_rates("--epochs", 2, "--steps-per-epoch", 5) == rates(
        0.1 * cosine(step, 10, 4) for step in range(10)
    )
    assert get_rates("--steps", "3e1") == rates(0.1 * cosine(step, 30, 4) for step in range(30))
    Path("plan.yaml").write_text("{lr: {body: 1, head: 2}, steps: 8, steps_per_epoch: 2}")
    assert get_rates("--epochs", 5, "--lr", 0.5) == [0.5] * 10


def test_several_plans_are_overlaid(epochend):
    from matplotlib.image import imread

    text = epochend("preview", "plan.yaml", EXAMPLE, "--log", "--plot", "both.png")
    assert "(log scale)" in text and "1e-4┤" in text and "*** plan.yaml" in text and "ooo " in text
    assert imread("both.png").std() > 0
    table = epochend("preview", "plan.yaml", "plan.yaml", "--csv")
    assert get_column(table) == rates(RATES * 2) and get_column(table, "plan") == [1] * 20 + [2] * 20


@pytest.mark.parametrize("log", [[], ["--log"]])
@pytest.mark.parametrize(("lr", "steps"), [(0, 5), (1, 1), (1e-300, 3), (1e300, 3)])
def test_extreme_plans_are_drawn(epochend, lr, steps, log):
    Path("plan.yaml").write_text(f"{{lr: {lr}, steps: {steps}}}")
    assert f"{steps - 1} 0 {lr:.4g} last step" in split_lines(epochend("preview", "plan.yaml", *log))


def test_many_changes_make_a_short_table(epochend):
    rule = "{type: LRScheduler, rule: {type: MultiplicativeLRLambda, factor: 0.999}, every: 1 step}"
    Path("plan.yaml").write_text(f"{{lr: 1, steps: 2000, callbacks: [{rule}]}}")
    text = epochend("preview", "plan.yaml")
    assert "1,990 more changes" in text and len(text.splitlines()) < 40


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("preview plan.yaml --epochs 0", 2, "--epochs"),
        ("preview plan.yaml --steps 2.5", 2, "--steps"),
        ("preview plan.yaml --lr nan", 2, "--lr"),
        ("preview plan.yaml --metric val_loss", 2, "--metric"),
        ("preview absent.yaml", 1, "absent.yaml: No such file"),
        ("preview .", 1, "directory"),
        (
            "preview wrong.yaml",
            1,
            "wrong.yaml, line 2, column 1, at epoch: A plan has no key 'epoch'. Did you",
        ),
        ("preview plan.yaml --epochs 1e12", 1, "plan.yaml: A preview takes at most 20,000,000 steps"),
        ("preview plan.yaml --steps 2", 1, "plan.yaml: The warm-up of cosine"),
        ("preview plan.yaml --plot plan.yaml", 1, "'yaml' is not supported"),
        ("preview plan.yaml --resume .", 1, "holds no checkpoint"),
        ("preview plan.yaml --import absent", 1, "absent"),
        ("list cosnie", 1, "Did you mean 'cosine'"),
    ],
)
def test_failures_have_a_message_and_a_code(epochend, monkeypatch, arguments, code, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("wrong.yaml").write_text(PLAN.replace("epochs", "epoch"))
    assert message in epochend(*arguments.split(), code=code)
    assert Path("plan.yaml").read_text() == PLAN


def test_list_shows_every_name_with_its_arguments(epochend):
    text = epochend("list")
    for name in [*config_names.get_names("callback"), *config_names.get_names("rule"), *schedules.names()]:
        assert f"\n  {name or chr(34) * 2}(" in text
    assert "ReduceOnPlateau(monitor, factor=0.1, patience=10" in text
    assert "cooldown` values" in epochend("list", "ReduceOnPlateau") and "cooldown` values" not in text
    assert "OneCycleLR" in (found := epochend("list", "torch")) and "Checkpoint" not in found


def test_only_the_command_line_imports_a_users_module(epochend, monkeypatch, own_registry):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_shapes.py").write_text(
        "from epochend.core import schedules\n"
        "schedules.register('harmonic')(lambda: lambda step: 1 / (step + 1))\n"
    )
    Path("plan.yaml").write_text("{lr: 1, steps: 3, callbacks: [{type: LRScheduler, schedule: harmonic}]}")
    assert "Unknown schedule 'harmonic'" in epochend("preview", "plan.yaml", code=1)
    assert get_column(epochend("preview", "plan.yaml", "--import", "my_shapes", "--csv")) == [1, 1 / 2, 1 / 3]


def test_stopped_run_has_nothing_to_resume(epochend):
    run("numpy", from_config("plan.yaml"), epochs=6, val=lambda done: 1.0)
    text = epochend("preview", "plan.yaml", "--resume", "run", "--plot", "none.png")
    assert "0 steps, from step 20" in text and "stopped by EarlyStopping" in text
