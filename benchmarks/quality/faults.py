"""The faults that the study injects. Their steps depend only on the task and the seed."""

import math
import random
from dataclasses import dataclass

ONE_NAN = "One NaN batch"
BURST = "Loss x1000, 3 steps"
FREQUENT_NAN = "NaN in 4% of batches"
EARLY_BURST = "Loss x1000, 3 steps from step 0 to 9"
FAULT_NAMES = (ONE_NAN, BURST, FREQUENT_NAN, EARLY_BURST)


@dataclass(frozen=True)
class Fault:
    steps: frozenset[int]
    multiplier: float

    def compute_loss(self, task, network, inputs, targets, step):
        """A NaN enters through floating-point inputs, so that it also reaches batch-norm statistics."""
        if step not in self.steps:
            return task.compute_loss(network(inputs), targets)
        if math.isnan(self.multiplier) and inputs.is_floating_point():
            inputs = inputs * math.nan
        return task.compute_loss(network(inputs), targets) * self.multiplier


def create_fault(name, task, seed):
    """The fault `name`, or None if `name` is not in `FAULT_NAMES`."""
    generator = random.Random(f"{task.name} {seed}")
    start = generator.randrange(20, task.steps - 20)
    early_start = generator.randrange(10)
    frequent_steps = generator.sample(range(task.steps), task.steps // 25)
    return {
        ONE_NAN: Fault(frozenset([start]), math.nan),
        BURST: Fault(frozenset(range(start, start + 3)), 1000.0),
        FREQUENT_NAN: Fault(frozenset(frequent_steps), math.nan),
        EARLY_BURST: Fault(frozenset(range(early_start, early_start + 3)), 1000.0),
    }.get(name)
