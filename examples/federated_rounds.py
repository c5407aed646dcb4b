"""Federated averaging from a FederatedScope config. Optimizers are kept; curves restart each round."""

import copy

import torch

from epochend.callbacks import History, LoopHook, LRScheduler
from epochend.core import schedules

CONFIG = {"type": "warmup_step", "warmup_ratio": 0.25, "__help_info__": {}, "is_ready_for_run": True}
LOCAL_STEPS = 8

torch.manual_seed(0)
true_weights = torch.randn(5, 1)
server = torch.nn.Linear(5, 1)


class Client:
    def __init__(self, shift):
        self.x = torch.randn(64, 5) + shift  # each client has its own input distribution
        self.y = self.x @ true_weights
        self.net = copy.deepcopy(server)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05, momentum=0.5)
        self.history = History()
        self.callbacks = [LRScheduler(schedules.get(**CONFIG, interval="step")), self.history]

    def compute_loss(self, net):
        return torch.nn.functional.mse_loss(net(self.x), self.y)

    def train(self):
        self.net.load_state_dict(server.state_dict())
        # Each hook is a new run, which starts from the declared rate.
        hook = LoopHook(self.optimizer, self.callbacks, steps=LOCAL_STEPS)
        for _ in hook.steps():
            self.optimizer.zero_grad()
            loss = self.compute_loss(self.net)
            loss.backward()
            self.optimizer.step()
            hook.step_end(loss)
        return self.net.state_dict()


clients = [Client(shift) for shift in (-1, 0, 1)]
for round_index in range(5):
    client_states = [client.train() for client in clients]
    server.load_state_dict(
        {key: torch.stack([state[key] for state in client_states]).mean(0) for key in client_states[0]}
    )
    loss = sum(client.compute_loss(server).item() for client in clients) / len(clients)
    print(f"round {round_index}  loss {loss:.4f}  rates", *(f"{lr:.3f}" for lr in clients[0].history.lr))
