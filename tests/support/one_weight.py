"""A torch optimizer with one weight in each group, whose updates are measured."""

import torch


class Weight:
    """Every gradient is 1, so under SGD each weight moves by its group's rate.

    Args:
        lrs: Each group's rate. Several groups are named "g0", "g1" and so on.
        default: The constructor's rate when there are several groups; by default the largest.
        kind: The optimizer's class, which also receives `options`.
    """

    def __init__(self, *lrs, default=None, kind=torch.optim.SGD, **options):
        lrs = lrs or (0.1,)
        self.weights = [self._create_weight() for _ in lrs]
        if len(lrs) == 1:
            self.optimizer = kind(self.weights, lrs[0], **options)
        else:
            groups = [
                {"params": [weight], "lr": lr, "name": f"g{index}"}
                for index, (weight, lr) in enumerate(zip(self.weights, lrs, strict=True))
            ]
            self.optimizer = kind(groups, max(lrs) if default is None else default, **options)
        self.moves = []
        """Each update's move; with several groups, a list of each group's."""

    def add(self, **group):
        """Add a parameter group with one new weight."""
        self.weights.append(self._create_weight())
        self.optimizer.add_param_group({"params": self.weights[-1:], **group})

    def update(self, step=None):
        """Make one update, through `step` if it is given, and record its move."""
        before = [each.item() for each in self.weights]
        for each in self.weights:
            each.grad = torch.ones_like(each)
        (step or self.optimizer.step)()
        moves = [old - each.item() for old, each in zip(before, self.weights, strict=True)]
        self.moves.append(moves if len(moves) > 1 else moves[0])

    def train(self, hook, steps, **counts):
        """Make `steps` updates in a loop that only calls `step_end`, and return their moves."""
        for _ in range(steps):
            self.update()
            hook.step_end(**counts)
        return self.moves[-steps:]

    @staticmethod
    def _create_weight():
        return torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
