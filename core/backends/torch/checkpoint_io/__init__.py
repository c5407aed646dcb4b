"""torch checkpoints: a `.pt` file, or a `.dcp` directory for a sharded model."""

from .backend import TorchCheckpointIO as TorchCheckpointIO
