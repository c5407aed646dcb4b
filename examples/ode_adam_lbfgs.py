"""Solves y' = cos(x) - y with y(0) = 0 by a small network: Adam first, then L-BFGS for precision."""

import torch

from epochend.callbacks import LoopHook, LRScheduler, StopOnNaN
from epochend.core import optimizers

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).double()
x = torch.linspace(0, 4, 64, dtype=torch.float64).unsqueeze(1).requires_grad_()
exact = (torch.sin(x) + torch.cos(x) - torch.exp(-x)) / 2


def evaluate_solution():
    return x * net(x)  # 0 at x = 0, whatever the weights


def compute_loss():
    net.zero_grad()
    y = evaluate_solution()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss = (slope + y - torch.cos(x)).square().mean()
    loss.backward()
    return loss


def train_with(name, steps, **settings):
    optimizer, schedule = optimizers.get(net.parameters(), name, **settings)
    hook = LoopHook(optimizer, [LRScheduler(schedule), StopOnNaN()], steps=steps)
    for _ in hook.steps():
        hook.step_end(optimizer.step(compute_loss))
    print(f"after {name}: largest error {(evaluate_solution() - exact).abs().max().item():.1e}")


train_with("adam", 300, learning_rate=0.02, decay=("inverse time", 100, 0.5))
train_with("L-BFGS", 3, options={"maxiter": 100})
