"""Which sequences of losses are anomalies, at any scale."""

import math
import random

import pytest

from epochend.callbacks.stability.spike_detector import SpikeDetector


def find_first_anomaly(losses):
    detector = SpikeDetector()
    anomalies = ((step, detector.add_loss(loss)) for step, loss in enumerate(losses))
    return next(((step, anomaly.name.lower()) for step, anomaly in anomalies if anomaly), None)


def create_losses(steps, seed=0, noise=0.05):
    sample = random.Random(seed).lognormvariate
    return [(0.2 + 2 * math.exp(-step / 30)) * sample(0, noise) for step in range(steps)]


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([*create_losses(100), 50], (100, "leap")),
        ([*(loss - 3 for loss in create_losses(100)), -2800], (100, "leap")),
        ([*create_losses(100), 2, 3, 4], (102, "spike")),
        ([2.3] * 10 + [2.0] * 50 + [2.3] * 10, (69, "relapse")),
        ([2.3, 3.5, 9, 8, 4] + [2.35, 2.3] * 30, (49, "stall")),
        ([2.3, 3.5, 9, 8, 4, *create_losses(100)[20:]], None),
        ([2.3, 3.5, 9, 8, 4] + [2.35, 2.3] * 12 + create_losses(100), None),
        ([*create_losses(100), 3, *create_losses(200)[100:]], None),
        ([*create_losses(200), *create_losses(200)[40:]], None),
        ([0.0] * 50 + [1.0], None),
        ([2300, 2250, *create_losses(20)], (7, "initial_outlier")),
        ([0.2**step for step in range(20)], None),
    ],
    ids=[
        "leap",
        "negative",
        "spike",
        "relapse",
        "stall",
        "recovered",
        "late start",
        "hard batch",
        "warm restart",
        "zeros",
        "first losses",
        "fast convergence",
    ],
)
def test_first_anomaly_is_independent_of_scale(losses, expected, scale):
    assert find_first_anomaly(scale * loss for loss in losses) == expected


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_noise_is_rarely_an_anomaly(noise):
    assert sum(find_first_anomaly(create_losses(300, seed, noise)) is not None for seed in range(50)) <= 1


@pytest.mark.parametrize("noise", [0.05, 0.1, 0.2])
def test_constant_noisy_loss_is_no_stall(noise):
    sample = random.Random(0).lognormvariate
    assert sum(find_first_anomaly(sample(0, noise) for _ in range(60)) is not None for _ in range(100)) <= 1
