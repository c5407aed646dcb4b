"""The backend of a torch optimizer."""

from .backend import TorchOptimizerBackend

__all__ = ["TorchOptimizerBackend"]
