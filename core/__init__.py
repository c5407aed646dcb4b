"""The callback protocol, sessions, durations and schedules. It knows no trainer."""

from typing import TYPE_CHECKING

from .callback import Callback
from .durations import Duration, epochs, steps
from .signals import CONTINUE, DONT_UPDATE, EXIT, SKIP_UPDATE, STOP_TRAINING, UPDATE, Signal
from .utils.errors import TrainingAborted
from .utils.lazy_exports import create_lazy_getattr

if TYPE_CHECKING:
    from . import optimizers as optimizers
    from . import schedules as schedules
    from .context import Context as Context
    from .lambda_callback import LambdaCallback as LambdaCallback
    from .session import Session as Session

_MODULES = {
    "Context": ".context",
    "LambdaCallback": ".lambda_callback",
    "Session": ".session",
    "optimizers": "",
    "schedules": "",
}
__all__ = [
    "CONTINUE",
    "DONT_UPDATE",
    "EXIT",
    "SKIP_UPDATE",
    "STOP_TRAINING",
    "UPDATE",
    "Callback",
    "Duration",
    "Signal",
    "TrainingAborted",
    "epochs",
    "steps",
]
__all__ += _MODULES
__getattr__ = create_lazy_getattr(__name__, _MODULES)
