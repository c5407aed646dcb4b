"""Durations whose number has an ambiguous separator."""

import pytest

from epochend.core.durations import Duration, parse_duration


@pytest.mark.parametrize(
    "text",
    [
        "2.000 steps",
        "10.000steps",
        "1.234 tokens",
        "250.000 samples",
        "1.500B tokens",
        "3.600 s",
        "1.000 epochs",
    ],
)
def test_dot_that_may_group_thousands_is_rejected(text):
    with pytest.raises(ValueError, match=r"warmup is ambiguous.*thousands separator"):
        parse_duration(text, "warmup")


@pytest.mark.parametrize(
    "text", ["2,000 steps", "2,5 epochs", "1.000.000 tokens", "2 000 steps", "2'000 steps"]
)
def test_other_digit_grouping_is_rejected(text):
    with pytest.raises(ValueError, match="2_000 steps"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("2_000 steps", 2000, "steps"),
        ("2.0 steps", 2, "steps"),
        ("2.000e3 steps", 2000, "steps"),
        ("1.125 epochs", 1.125, "epochs"),
        ("0.500 epochs", 0.5, "epochs"),
        ("1.125B tokens", 1_125_000_000, "tokens"),
        ("12.500%", 12.5, "%"),
    ],
)
def test_unambiguous_numbers_are_parsed(text, amount, unit):
    assert parse_duration(text) == Duration(amount, unit)
