"""A plan and output parsers for the tests of the `epochend` command."""

import csv
import io
from pathlib import Path

from hosts import cosine

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "plan.yaml")
PLAN = """\
lr: 0.1
epochs: 6
steps_per_epoch: 4
callbacks:
  - {type: LRScheduler, schedule: {type: cosine, warmup: 4 steps}}
  - {type: ReduceOnPlateau, monitor: val_loss, factor: 0.5, patience: 2}
  - {type: EarlyStopping, monitor: val_loss, patience: 4}
  - {type: Checkpoint, dir: run, every: 2 steps}
metrics: {val_loss: 1}
"""
RATES = [0.1 * cosine(step, 24, 4) * (0.5 if step >= 12 else 1) for step in range(20)]
BASE_INSTALL = """\
import sys
sys.modules.update(dict.fromkeys(["torch", "paddle", "lightning", "pytorch_lightning"]))
from epochend.callbacks.cli import main
"""


def split_lines(text):
    """The lines of `text`, with each run of whitespace reduced to one space."""
    return [" ".join(line.split()) for line in text.splitlines()]


def get_column(text, name="lr"):
    """The column `name` of the CSV `text`, as floats."""
    return [float(row[name]) for row in csv.DictReader(io.StringIO(text))]
