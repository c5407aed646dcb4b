"""Callbacks to and from plain data. A config names registered classes only, and never runs code."""

from typing import TYPE_CHECKING

from ...core.utils.lazy_exports import create_lazy_getattr

if TYPE_CHECKING:
    from ..simulation.plan import RunPlan as RunPlan
    from ..simulation.plan import from_config as from_config
    from ..simulation.plan import load_plan as load_plan
    from .builder import callback_from_config as callback_from_config
    from .errors import ConfigError as ConfigError
    from .export import to_config as to_config
    from .registry import register as register

_MODULES = {
    "ConfigError": ".errors",
    "RunPlan": "..simulation.plan",
    "callback_from_config": ".builder",
    "from_config": "..simulation.plan",
    "load_plan": "..simulation.plan",
    "register": ".registry",
    "to_config": ".export",
}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
