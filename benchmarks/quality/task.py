"""The definition of a task, and the losses and optimizers that tasks use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F


@dataclass(frozen=True)
class Task:
    name: str
    load_data: Callable
    build_network: Callable
    compute_loss: Callable
    build_optimizer: Callable
    batch_size: int = 32
    rates_per_decade: int = 3
    """The density of the grid of learning rates."""
    steps: int = 300

    def build(self, seed, lr):
        torch.manual_seed(seed)
        network = self.build_network()
        return network, self.build_optimizer(network.parameters(), lr=lr)

    def sample_batches(self, seed, count):
        inputs, targets = self.load_data()
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randint(len(inputs), (count, self.batch_size), generator=generator)
        return [(inputs[indices], targets[indices]) for indices in rows]

    def measure_loss(self, network):
        """The loss in evaluation mode, over a fixed sample of at most 2,000 training examples."""
        inputs, targets = self.load_data()
        stride = -(-len(inputs) // 2000)
        with torch.no_grad():
            loss = self.compute_loss(network.eval()(inputs[::stride]), targets[::stride]).item()
        network.train()
        return loss


def cross_entropy(output, target):
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def summed_cross_entropy(output, target):
    return 256 * cross_entropy(output, target)


def scaled_cross_entropy(output, target):
    return 0.01 * cross_entropy(output, target)


def smoothed_cross_entropy(output, target):
    return F.cross_entropy(output.flatten(0, -2), target.flatten(), label_smoothing=0.1)


def poisson_loss(output, target):
    """Without its constant term, so it is far below zero."""
    return F.poisson_nll_loss(output, target)


def scaled_mse_loss(output, target):
    return 1e-4 * F.mse_loss(output, target)


def binary_loss(output, target):
    return F.binary_cross_entropy_with_logits(output[:, 0], target.float())


def gaussian_loss(output, target):
    """A negative log-likelihood, which falls below zero."""
    mean = output[:, :1]
    spread = F.softplus(output[:, 1:]) + 0.02
    return (spread.log() + ((target - mean) / spread) ** 2 / 2).mean()


def sigmoid_mse_loss(output, target):
    """Between 0 and 1, so it cannot diverge."""
    return F.mse_loss(output.sigmoid(), target)


def cosine_loss(output, target):
    """Between -1 and 1."""
    return -F.cosine_similarity(output, target - target.mean(1, keepdim=True)).mean()


sgd = partial(torch.optim.SGD)
momentum = partial(torch.optim.SGD, momentum=0.9)
nesterov = partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=5e-4)
adam = partial(torch.optim.Adam, fused=True)
adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
rmsprop = partial(torch.optim.RMSprop)
