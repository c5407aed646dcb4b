"""The picture of a history."""

import math
from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from epochend.callbacks import EarlyStopping, History, LoopHook
from epochend.callbacks.monitoring.history_plot import plot_histories, smooth_losses
from epochend.callbacks.monitoring.history_summary import downsample
from epochend.core import optimizers

LONG_NAME = "val_" + "a_very_long_evaluation_set_name_" * 3 + "score"


def record_run(step_count, event_steps=(), metric_names=("val_loss",), monitor="val_loss"):
    history = History()
    optimizer = optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1)
    hook = LoopHook(optimizer, [history, EarlyStopping(monitor, 99, mode="min")], steps=step_count)
    for step in hook.steps():
        hook.step_end(50.0 if step == 500 else 1 + math.sin(step) / 10)
        if step in event_steps:
            hook.ctx.record(f"Callback{step % 13}: " + "a long explanation " * 20)
        if step % 100 == 0:
            hook.eval_end(dict.fromkeys(metric_names, 1.0))
    return history


def test_raw_loss_keeps_a_spike_that_the_smoothed_loss_ignores():
    figure = record_run(9000).plot()
    assert [axes.get_ylabel() for axes in figure.axes] == [
        "training loss",
        "applied learning rate",
        "val_loss",
    ]
    raw, smoothed = figure.axes[0].lines
    assert len(raw.get_xdata()) < 5000
    assert (raw.get_xdata()[np.argmax(raw.get_ydata())], max(raw.get_ydata())) == (500, 50)
    assert smoothed.get_ydata()[1:] == pytest.approx(np.ones(len(smoothed.get_ydata()) - 1), abs=0.02)


def test_monitored_metric_comes_first_and_runtime_figures_are_left_out():
    names = ("val_runtime", "val_samples_per_second", "val_f1", "val_bleu", "val_loss", "val_wer")
    figure = record_run(200, metric_names=names, monitor="eval_wer").plot()
    assert [axes.get_ylabel() for axes in figure.axes[2:]] == ["val_wer", "val_loss", "val_f1"]


@pytest.mark.parametrize("run_count", [1, 3])
def test_labels_do_not_overlap_with_long_names_and_50_events(run_count):
    event_steps = [*range(990, 1000), *range(7, 807, 20)]
    data = record_run(1000, event_steps, (LONG_NAME, f"{LONG_NAME}2"), LONG_NAME).data
    figure = plot_histories({f"{'runs/long/' * 20}{index}": data for index in range(run_count)})
    FigureCanvasAgg(figure).draw()
    texts = [text for text in figure.axes[0].texts if text.get_text()]
    texts += [axes.title if axes.get_title() else axes.yaxis.label for axes in figure.axes]
    texts += [text for legend in figure.legends for text in legend.get_texts()]
    boxes = [text.get_window_extent() for text in texts]
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert set(figure.axes[0].collections[0].get_offsets()[:, 0]) == {step + 1 for step in event_steps}


@pytest.mark.parametrize("losses", [[], [math.nan], [0.0], [-1.0, 1.0], [1.0, math.inf, math.nan, 1e300]])
def test_degenerate_losses_are_drawn(losses):
    history = History()
    with LoopHook(optimizers.SGD([optimizers.Parameter(np.zeros(1))], 0.1), [history]) as hook:
        for loss in losses:
            hook.step_end(loss)
    figure = history.plot("history.png")
    assert (figure.axes[0].get_ylabel() == "training loss") == any(map(math.isfinite, losses))


def test_nonfinite_values_hide_no_extreme():
    values = [math.nan, 1.0, 9.0, math.inf, -3.0, 1.0] * 10
    assert {values[index] for index in downsample(values, 4)} == {9, -3, 1}
    assert np.isfinite(smooth_losses(np.array(values))[1]).all()
