"""Users' rules, schedules and callbacks, with type aliases and deferred annotations."""

import sys
from typing import TYPE_CHECKING

import pytest
from hosts import rates, run

from epochend.callbacks import LambdaCallback, LRScheduler, config, from_config
from epochend.callbacks.config import ConfigError
from epochend.core import UPDATE, Callback, schedules

if TYPE_CHECKING:
    from epochend.core import Context, Schedule

type Rate = float
type MaybeRate = Rate | None

pytestmark = pytest.mark.usefixtures("own_registry")


def test_config_is_checked_against_a_type_alias():
    @config.register("Floor")
    class Floor(Callback):
        def __init__(self, minimum: MaybeRate):
            self.minimum = minimum

    assert [from_config([{"type": "Floor", "minimum": each}])[0].minimum for each in ("1e-5", None)] == [
        1e-5,
        None,
    ]
    with pytest.raises(ConfigError, match="minimum must be a valid number"):
        from_config([{"type": "Floor", "minimum": "low"}])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_type_checkers_import():
    seen = []

    def halve(lr: float, epoch: int, ctx: Context):
        return UPDATE(lr / 2)

    def note(ctx: Context):
        seen.append(ctx.step)

    @schedules.register("flat")
    def flat(level: float) -> Schedule:
        return lambda step: level

    @config.register("Noting")
    class Noting(Callback):
        def __init__(self, scale: float, ctx: Context | None = None):
            seen.append(scale)

    entries = [{"type": "Noting", "scale": "1e1"}, LRScheduler(schedules.get("flat", level="5e-1"))]
    job = run("numpy", [*entries, LRScheduler(halve), LambdaCallback(end=note)], epochs=2, batches=1)
    assert job.moves == rates([0.05, 0.025])
    assert seen == [10.0, 2]
