"""Optimizers by name for torch and paddle, and an SGD that needs only NumPy."""

from typing import TYPE_CHECKING

from ..utils.lazy_exports import create_lazy_getattr

if TYPE_CHECKING:
    from .factory import get as get
    from .factory import is_external_optimizer as is_external_optimizer
    from .sgd import SGD as SGD
    from .sgd import Parameter as Parameter

_MODULES = {
    "Parameter": ".sgd",
    "SGD": ".sgd",
    "get": ".factory",
    "is_external_optimizer": ".factory",
}
__all__ = list(_MODULES)
__getattr__ = create_lazy_getattr(__name__, _MODULES)
