"""Built-in callbacks, and the adapters that plug a list of them into a host."""

from typing import TYPE_CHECKING

from ..core.utils.lazy_exports import create_lazy_getattr

if TYPE_CHECKING:
    from ..core import Callback as Callback
    from ..core import LambdaCallback as LambdaCallback
    from .adapters.lightning.callback import LightningCallback as LightningCallback
    from .adapters.loop import LoopHook as LoopHook
    from .adapters.minimal_loop import fit as fit
    from .adapters.paddle.callback import PaddleCallback as PaddleCallback
    from .adapters.torch_scheduler import TorchScheduler as TorchScheduler
    from .adapters.transformers.callback import TransformersCallback as TransformersCallback
    from .averaging.ema import EMA as EMA
    from .checkpointing.checkpoint import Checkpoint as Checkpoint
    from .config.export import to_config as to_config
    from .monitoring.accuracy_monitor import AccuracyMonitor as AccuracyMonitor
    from .monitoring.early_stopping import EarlyStopping as EarlyStopping
    from .monitoring.history import History as History
    from .monitoring.loss_monitor import LossMonitor as LossMonitor
    from .operations.preemption import Preemption as Preemption
    from .operations.steering import Steering as Steering
    from .operations.time_budget import TimeBudget as TimeBudget
    from .scheduling.lr_finder import LRFinder as LRFinder
    from .scheduling.lr_scheduler import LRScheduler as LRScheduler
    from .scheduling.param_scheduler import ParamScheduler as ParamScheduler
    from .scheduling.reduce_on_plateau import ReduceOnPlateau as ReduceOnPlateau
    from .scheduling.rules import MultiplicativeLRLambda as MultiplicativeLRLambda
    from .scheduling.rules import StepLRLambda as StepLRLambda
    from .simulation.api import preview as preview
    from .simulation.plan import from_config as from_config
    from .stability.gradient_guard import GradientGuard as GradientGuard
    from .stability.rollback import Rollback as Rollback
    from .stability.stop_on_nan import StopOnNaN as StopOnNaN

_MODULES = {
    "AccuracyMonitor": ".monitoring.accuracy_monitor",
    "Callback": "..core",
    "Checkpoint": ".checkpointing.checkpoint",
    "EMA": ".averaging.ema",
    "EarlyStopping": ".monitoring.early_stopping",
    "GradientGuard": ".stability.gradient_guard",
    "History": ".monitoring.history",
    "LRFinder": ".scheduling.lr_finder",
    "LRScheduler": ".scheduling.lr_scheduler",
    "LambdaCallback": "..core",
    "LightningCallback": ".adapters.lightning.callback",
    "LoopHook": ".adapters.loop",
    "LossMonitor": ".monitoring.loss_monitor",
    "MultiplicativeLRLambda": ".scheduling.rules",
    "PaddleCallback": ".adapters.paddle.callback",
    "ParamScheduler": ".scheduling.param_scheduler",
    "Preemption": ".operations.preemption",
    "ReduceOnPlateau": ".scheduling.reduce_on_plateau",
    "Rollback": ".stability.rollback",
    "Steering": ".operations.steering",
    "StepLRLambda": ".scheduling.rules",
    "StopOnNaN": ".stability.stop_on_nan",
    "TimeBudget": ".operations.time_budget",
    "TorchScheduler": ".adapters.torch_scheduler",
    "TransformersCallback": ".adapters.transformers.callback",
    "fit": ".adapters.minimal_loop",
    "from_config": ".simulation.plan",
    "preview": ".simulation.api",
    "to_config": ".config.export",
}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
