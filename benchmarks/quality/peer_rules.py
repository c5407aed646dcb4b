"""Other clipping and skipping rules. Each takes the parameters and the loss, and returns False to skip."""

import math
from collections import deque

import numpy as np
import torch
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm


def compute_norm(parameters):
    return get_total_norm([parameter.grad for parameter in parameters])


class FixedClipping:
    """Clips to a norm of 1, and skips an update whose norm is not finite."""

    def __call__(self, parameters, loss):
        return math.isfinite(clip_grad_norm_(parameters, 1.0))


class ZClip:
    """ZClip (Kumar, Owen, Roy Chowdhury and Güra) with the defaults that its README lists.

    A norm whose z-score against moving statistics exceeds 2.5 is clipped to mean + 2.5^2 / z deviations.
    """

    DECAY = 0.97
    THRESHOLD = 2.5
    WARMUP_STEPS = 25

    def __init__(self):
        self.warmup_norms = []
        self.mean = 0.0
        self.variance = 0.0

    def __call__(self, parameters, loss):
        norm = compute_norm(parameters).item()
        if len(self.warmup_norms) < self.WARMUP_STEPS:
            self.warmup_norms.append(norm)
            self.mean = np.mean(self.warmup_norms)
            self.variance = np.var(self.warmup_norms)
            return True
        deviation = math.sqrt(self.variance)
        z_score = (norm - self.mean) / (deviation + 1e-6)
        if z_score > self.THRESHOLD:
            limit = self.mean + self.THRESHOLD**2 / z_score * deviation
            clip_grads_with_norm_(parameters, limit, torch.tensor(norm))
            norm = limit
        self.mean = self.DECAY * self.mean + (1 - self.DECAY) * norm
        self.variance = self.DECAY * self.variance + (1 - self.DECAY) * (norm - self.mean) ** 2
        return True


class SkipStep:
    """OLMo-core's rule: skips if the loss or the norm is 6 deviations from the mean of the last 128 steps.

    It applies from step 64.
    """

    WINDOW_SIZE = 128
    THRESHOLD = 6

    def __init__(self):
        self.window = deque(maxlen=self.WINDOW_SIZE + 1)

    def __call__(self, parameters, loss):
        self.window.append((loss.item(), compute_norm(parameters).item()))
        if len(self.window) < self.WINDOW_SIZE // 2:
            return True
        values = np.array(self.window)
        earlier = values[:-1]
        return bool((abs(values[-1] - earlier.mean(0)) <= self.THRESHOLD * earlier.std(0, ddof=1)).all())
