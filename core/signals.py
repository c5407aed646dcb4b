"""What hooks and rules return."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Final, SupportsFloat


class Signal(Enum):
    """A hook's result: continue, stop gracefully, abort, or from `before_update` skip the update."""

    CONTINUE = "CONTINUE"
    STOP_TRAINING = "STOP_TRAINING"
    EXIT = "EXIT"
    SKIP_UPDATE = "SKIP_UPDATE"


CONTINUE: Final = Signal.CONTINUE
STOP_TRAINING: Final = Signal.STOP_TRAINING
EXIT: Final = Signal.EXIT
SKIP_UPDATE: Final = Signal.SKIP_UPDATE


@dataclass(frozen=True)
class UPDATE:
    """A rule's result: make `lr` the learning rate."""

    lr: SupportsFloat


class Keep(Enum):
    """The type of `DONT_UPDATE`, a rule's result that leaves the learning rate as it is."""

    DONT_UPDATE = "DONT_UPDATE"


DONT_UPDATE: Final = Keep.DONT_UPDATE
