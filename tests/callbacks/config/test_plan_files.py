"""Callbacks from dicts, files, OmegaConf and LightningCLI, and back."""

import json
import os
from pathlib import Path

import pytest
import yaml
from hosts import Job, cosine, every_host, rates, run

import epochend.callbacks as stock
from epochend.callbacks import LambdaCallback, LRScheduler, config, from_config, preview, to_config
from epochend.callbacks.config import ConfigError, load_plan
from epochend.core import UPDATE, Callback, schedules

PLAN = """\
lr: 0.0003
epochs: 20
steps_per_epoch: 1000
callbacks:
  - type: LRScheduler
    schedule: {type: cosine, warmup: 5%, length: 10000 steps, min_lr: 0.00003}
  - {type: ReduceOnPlateau, monitor: val_loss, factor: 0.5, patience: 2, min_lr: 0.0001}
metrics:
  val_loss: [2.1, 1.7]
"""
ENTRIES = [
    {"type": "LRScheduler", "schedule": {"type": "cosine", "warmup": "25%"}},
    {"type": "ReduceOnPlateau", "monitor": "val_loss", "factor": 0.5, "patience": 1},
]
MOVES = [0.1 * cosine(step, 16, 4) * 0.5 ** max(0, step // 4 - 1) for step in range(16)]
EVERY_KIND = """\
- {type: LRScheduler, schedule: {type: sequence, phases: [{type: constant, length: 3 steps}, {type: linear}]}}
- {type: LRScheduler, schedule: {type: StepLR, step_size: 2, interval: epoch}, groups: [0, head]}
- {type: LRScheduler, rule: {type: StepLRLambda, step_size: 2, gamma: 0.5}, every: 10 steps}
- {type: LRScheduler, rule: {type: MultiplicativeLRLambda, factor: 0.9}}
- {type: ParamScheduler, name: weight_decay, schedule: {type: ramp, start: 0.04, end: 0.4, length: 100%}}
- {type: ReduceOnPlateau, monitor: acc, mode: max, cooldown: 2, name: first}
- {type: EarlyStopping, monitor: val_loss, restore_best_weights: yes}
- {type: Checkpoint, dir: runs/a, every: 30 min, keep: null, monitor: val_loss}
- {type: History, path: runs/a/history.jsonl}
- {type: LossMonitor, show: false}
- {type: AccuracyMonitor}
- {type: StopOnNaN}
- {type: EMA, half_life: 100 steps, start: 50%}
- {type: GradientGuard, tolerance: 2, max_skips: 20}
- {type: Rollback, tolerance: .inf, every: 50 steps}
- {type: LRFinder, steps: 50, min_lr: 1e-7}
- {type: Preemption, signals: [SIGTERM], after: 230 min}
- {type: TimeBudget, duration: 4 h, anneal: 20%}
- {type: Steering, dir: runs/a, every: 5 steps}
"""


def write_file(content, name="plan.yaml"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def summarize_plan(plan):
    return {**vars(plan), "callbacks": [(type(each), each.settings()) for each in plan.callbacks]}


@every_host
def test_entries_train_in_every_host(host):
    assert run(host, ENTRIES, val=lambda done: 1.0).moves == rates(MOVES)


def test_one_file_previews_and_trains():
    write_file(json.dumps({"lr": 0.1, "epochs": 4, "steps_per_epoch": 4, "callbacks": ENTRIES}), "plan.json")
    assert load_plan("plan.json").preview(metrics={"val_loss": 1}).lr == rates(MOVES)
    assert run("numpy", from_config(Path("plan.json")), val=lambda done: 1.0).moves == rates(MOVES)


SPELLINGS = {
    "exponents": PLAN.replace("0.0003", "3e-4").replace("0.00003", "3E-5").replace("0.0001", "1.e-4"),
    "quoted numbers": PLAN.replace("0.0003", "'3e-4'").replace(": 20", ': "20"').replace("2.1", "'2.1'"),
    "underscores": PLAN.replace("10000", "10_000").replace("1000\n", "1_000\n"),
    "counts as exponents": PLAN.replace("1000\n", "1e3\n"),
    "leading zero": PLAN.replace(": 20", ": 020"),
    "loose durations": PLAN.replace("5%", "5 %").replace("10000 steps", "10K Steps"),
    "mark": b"\xef\xbb\xbf" + PLAN.encode(),
    "UTF-16": PLAN.encode("utf-16"),
    "CRLF": PLAN.replace("\n", "\r\n"),
    "comments": "# plan\n\n---\n" + PLAN.replace("\n", "  # why\n\n") + "...\n",
    "anchors": "x-cut: &cut {type: ReduceOnPlateau, factor: 0.5, patience: 9}\n"
    + PLAN.replace("type: ReduceOnPlateau", "<<: *cut").replace(" factor: 0.5,", ""),
    "JSON": json.dumps(yaml.safe_load(PLAN), indent="\t"),
    "compact JSON": json.dumps(yaml.safe_load(PLAN), separators=(",", ":")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_plan_spellings_give_the_same_plan(spelling):
    plan = load_plan(write_file(SPELLINGS[spelling]))
    assert summarize_plan(plan) == summarize_plan(load_plan(yaml.safe_load(PLAN)))
    assert (plan.lr, plan.epochs, plan.steps_per_epoch, plan.metrics) == (
        3e-4,
        20,
        1000,
        {"val_loss": [2.1, 1.7]},
    )
    assert plan.callbacks[0].schedule == schedules.cosine(warmup="5%", length="10000 steps", min_lr=3e-5)


@pytest.mark.parametrize("spelling", ["exponents", "underscores", "counts as exponents"])
def test_numeric_strings_from_pyyaml_are_converted(spelling):
    assert summarize_plan(load_plan(yaml.safe_load(SPELLINGS[spelling]))) == summarize_plan(
        load_plan(write_file(PLAN))
    )


def test_every_built_in_callback_round_trips_through_config():
    callbacks = from_config(write_file(EVERY_KIND))
    exported = [getattr(stock, name) for name in stock.__all__ if not name.endswith("Callback")]
    kinds = {each for each in exported if isinstance(each, type) and issubclass(each, Callback)}
    assert {type(each) for each in callbacks} == kinds
    entries = json.loads(json.dumps(to_config(callbacks), allow_nan=False))
    rebuilt = from_config(write_file(yaml.safe_dump(entries)))
    assert [each.settings() for each in rebuilt] == [each.settings() for each in callbacks]
    assert [each.state_key for each in rebuilt] == [each.state_key for each in callbacks]
    assert to_config(from_config(entries)) == entries and os.listdir() == ["plan.yaml"]


def test_json_escape_of_a_character_past_the_basic_plane():
    entries = [{"type": "History", "name": "\U0001f680 \\ud83d\\ude80"}]
    assert from_config(write_file(json.dumps(entries), "plan.json"))[0].name == entries[0]["name"]


def test_bad_mode_is_located_at_its_key():
    with pytest.raises(ConfigError, match=r"at \[0\]\.mode: .*minimum"):
        from_config(write_file("- {type: EarlyStopping, monitor: val_loss, mode: minimum}"))


def test_functions_have_no_config():
    for callback in (LRScheduler(lambda lr, epoch: UPDATE(lr)), LambdaCallback(end=print)):
        with pytest.raises(ValueError, match=r"config\.register"):
            to_config([callback])


@config.register("Floor")
class Floor(Callback):
    def __init__(self, least: float, steps: list[int] | None = None):
        self.least, self.steps = least, steps

    def epoch_end(self, ctx):
        ctx.session.set_learning_rate(max(self.least, ctx.session.get_learning_rate()))


@config.register("Minus")
class Minus:
    def __init__(self, amount=0.01):
        self.amount = amount

    def __call__(self, lr, epoch):
        return UPDATE(lr - self.amount)


def test_registered_callbacks_and_rules():
    entries = [
        {"type": "LRScheduler", "rule": {"type": "Minus", "amount": "4e-2"}},
        {"type": "Floor", "least": "5e-2"},
    ]
    rebuilt = to_config(from_config(entries))
    assert preview(rebuilt, lr=0.1, epochs=4, steps_per_epoch=1).lr == rates([0.1, 0.06, 0.05, 0.05])
    with pytest.raises(ConfigError, match=r"steps\[1\]: steps must be a valid integer"):
        from_config([{"type": "Floor", "least": 1, "steps": [1, "two"]}])
    with pytest.raises(ValueError, match="is taken"):
        config.register("Checkpoint")(Floor)


@pytest.mark.parametrize(
    ("original", "replacement", "location", "message"),
    [
        ("epochs:", "epoch:", "line 2, column 1, at epoch", "Did you mean 'epochs'"),
        ("patience", "patiense", "line 7, column 61, at callbacks[1].patiense", "Did you mean 'patience'"),
        ("ReduceOnPlateau", "ReduceOnPlato", "line 7, column 6, at callbacks[1].type", "'ReduceOnPlateau'"),
        ("type: LRS", "typ: LRS", "line 5, column 5, at callbacks[0].typ", "Did you mean 'type'"),
        ("cosine", "cosin", "line 6, column 16, at callbacks[0].schedule.type", "Did you mean 'cosine'"),
        ("warmup", "warm_up", "line 6, column 30, at callbacks[0].schedule.warm_up", "Did you mean 'warmup'"),
        ("5%", "500", "line 6, column 30, at callbacks[0].schedule.warmup", "must name its unit"),
        (
            "10000 steps",
            "9 stpes",
            "line 6, column 42, at callbacks[0].schedule.length",
            "Did you mean 'step'",
        ),
        ("factor: 0.5", "factor: 5", "line 7, column 48, at callbacks[1].factor", "below 1"),
        ("patience: 2", "patience: 2.5", "line 7, column 61, at callbacks[1].patience", "valid integer"),
        ("patience: 2", "patience: yes", "line 7, column 61, at callbacks[1].patience", "no true or false"),
        ("monitor: val_loss, ", "", "line 7, column 5, at callbacks[1]", "needs the key 'monitor'"),
        ("0.0003", "0,0003", "line 1, column 1, at lr", "valid number"),
        ("0.0003", "-1", "line 1, column 1, at lr", "0 or more"),
        ("0.0003", "${base}", "line 1, column 5, at lr", "OmegaConf"),
        ("1.7]", "high]", "line 9, column 19, at metrics.val_loss[1]", "valid number"),
        ("metrics:", "lr: 1\nmetrics:", "line 8, column 1, at lr", "duplicate of the one on line 1"),
        ("factor: 0.5", "patience: 1", "line 7, column 61, at callbacks[1].patience", "duplicate"),
        ("type: LRScheduler", "type: cosine", "line 5, column 5, at callbacks[0].type", "It is a schedule"),
        ("  val_loss", "\tval_loss", "line 9, column 1", "spaces, not tabs"),
        ("lr: ", "lr:\xa0", "line 2, column 7", "no-break space"),
        ("lr: ", "```yaml\nlr: ", "line 1, column 1", "Remove the ```"),
        ("1.7]", "1.7", "line 10, column 1", "from line 9"),
        ("metrics:", "---\nmetrics:", "line 8, column 1", "a second starts here"),
    ],
)
def test_error_reports_line_column_and_key_path(original, replacement, location, message):
    with pytest.raises(ConfigError) as caught:
        from_config(write_file(PLAN.replace(original, replacement)))
    assert str(caught.value).startswith(f"plan.yaml, {location}: ") and message in str(caught.value)


DOUBLING = "x-0: &a0 [1, 1]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
INVALID_FILES = {
    "size": ("#" * 1_000_001, "at most 1,000,000 bytes"),
    "nesting": ("[" * 200 + "]" * 200, "nested 80 deep"),
    "endless nesting": ("[" * 200_000, "nest"),
    "aliases": (DOUBLING, "aliases expanded"),
    "a cycle": ("callbacks: &a [*a]", "needs a whole &a"),
    "empty": ("# nothing\n", "empty"),
    "Latin-1": (b"# caf\xe9\nlr: 1", "UTF-8"),
    "a tag": ("callbacks: !!python/object/apply:os.mkdir [ran]", "takes no tag"),
    "an import": ("- {type: os.mkdir, path: ran}", "Unknown callback"),
    "a target": ("- {_target_: os.mkdir, path: ran}", "mapping with a type"),
    "a lambda": ("- {type: LRScheduler, rule: \"lambda lr, e: open('ran', 'w')\"}", "A rule is a mapping"),
    "text": ("just words", "A plan is a mapping"),
}


@pytest.mark.parametrize("case_name", INVALID_FILES)
def test_file_past_the_limits_or_with_code_is_rejected(case_name):
    content, message = INVALID_FILES[case_name]
    with pytest.raises(ConfigError, match=message):
        from_config(write_file(content))
    assert os.listdir() == ["plan.yaml"]


def test_self_referencing_list_is_rejected():
    entries = []
    entries.append(entries)
    with pytest.raises(ConfigError, match="hold itself"):
        from_config(entries)


def test_omegaconf_containers():
    from omegaconf import OmegaConf

    whole = OmegaConf.create({"cut": 0.9, "train": {"callbacks": ENTRIES}})
    whole.train.callbacks[1].factor = "${cut}"
    whole = OmegaConf.merge(whole, OmegaConf.from_dotlist(["cut=5e-1"]))
    for callbacks in (whole.train.callbacks, from_config(whole.train), from_config(whole.train.callbacks)):
        assert run("numpy", callbacks, val=lambda done: 1.0).moves == rates(MOVES)
    whole.train.callbacks[1].factor = "half"
    with pytest.raises(ConfigError, match=r"callbacks\[1\]\.factor"):
        from_config(whole.train)


CLI_FILE = """\
trainer:
  max_epochs: 4
  accelerator: cpu
  enable_progress_bar: false
  enable_model_summary: false
  enable_checkpointing: false
  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: epochend.callbacks.LightningCallback
      init_args:
        callbacks:
          - type: LRScheduler
            schedule: {type: cosine, warmup: 25%}
          - PLATEAU
"""


@pytest.mark.parametrize(
    "plateau",
    [
        "{type: ReduceOnPlateau, monitor: val_loss, factor: 5e-1, patience: 1}",
        "{class_path: epochend.callbacks.ReduceOnPlateau, "
        "init_args: {monitor: val_loss, factor: 0.5, patience: 1}}",
    ],
    ids=["entry", "class_path"],
)
def test_lightning_cli_and_the_config_that_it_saves(plateau, monkeypatch):
    import torch
    from host_lightning import Module
    from lightning.pytorch.cli import LightningCLI

    jobs = []

    class Model(Module):
        def __init__(self):
            super().__init__(Job(val=lambda done: 1.0))
            jobs.append(self.job)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(4))

        def val_dataloader(self):
            return torch.utils.data.DataLoader([0])

    monkeypatch.setattr("sys.argv", ["train.py"])
    for file in (
        write_file(CLI_FILE.replace("PLATEAU", plateau)),
        "logs/lightning_logs/version_0/config.yaml",
    ):
        LightningCLI(Model, args=["fit", "--config", file], seed_everything_default=False)
        assert jobs.pop().moves == rates(MOVES)
