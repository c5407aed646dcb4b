"""The weights and losses of a torch model."""

from .backend import TorchModelBackend as TorchModelBackend
