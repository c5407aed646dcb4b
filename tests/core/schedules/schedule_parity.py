"""Strategies and assertions for comparing schedules with their source libraries."""

import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from epochend.core import schedules as S

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=25)
STEPS = 45
LR = 0.3
sizes = st.integers(1, 20)
counts = st.integers(0, 20)
flags = st.booleans()
fractions = st.integers(1, 999).map(lambda n: n / 1000)
small_rates = fractions.map(lambda fraction: fraction * LR)
functions = fractions.map(lambda fraction: lambda t: 1 / (1 + fraction * t / 10))
anneals = st.sampled_from(["cos", "linear"])
eases = st.sampled_from(["linear", "cosine", "1-sqrt"])
cyclic_options = {
    "step_size_down": sizes,
    "mode": st.sampled_from(["triangular", "triangular2", "exp_range"]),
    "scale_fn": functions,
    "scale_mode": st.sampled_from(["cycle", "iterations"]),
}
momentum_options = {"cycle_momentum": flags, "base_momentum": fractions, "max_momentum": fractions}


def create_arguments(required=(), **optional):
    return st.fixed_dictionaries(dict(required), optional=optional)


def assert_same_values(schedule, rates, momentum=None):
    """Compare in a shuffled order. A negative value, which one-cycle reaches by overshooting, is skipped."""
    lr = schedule.rate or LR
    curve = schedule.bind(S.Run(lr=lr))
    steps = [
        t
        for t in random.Random(0).sample(range(len(rates)), len(rates))
        if t < len(rates) - 1 or rates[t] >= 0
    ]
    assert [lr * curve.at(t) for t in steps] == pytest.approx([rates[t] for t in steps], rel=1e-9, abs=1e-15)
    if momentum:
        actual = curve.params.get("momentum", lambda t: 0.5)
        steps = [t for t in steps if momentum[t] >= 0]
        assert [actual(t) for t in steps] == pytest.approx([momentum[t] for t in steps], rel=1e-9, abs=1e-15)


def count_defined_steps(name, kwargs):
    """One-cycle raises after one step past its end. With an empty last phase, that step is undefined."""
    if name != "OneCycleLR":
        return STEPS
    total = kwargs["total_steps"]
    return total + (not kwargs.get("three_phase") or 2 * kwargs.get("pct_start", 0.3) * total - 2 < total - 1)
