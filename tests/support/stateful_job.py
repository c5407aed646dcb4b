"""The jobs behind the format samples in which every stateful callback has non-default state."""

import math

from hosts import by_epoch, run
from operating import Clock, inject_actions

from epochend.callbacks import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    History,
    LoopHook,
    LRScheduler,
    ReduceOnPlateau,
    Rollback,
    Steering,
    TimeBudget,
)
from epochend.core import UPDATE, schedules

CRASH_STEP = 15
NAN_STEP = 13
ANNEAL_STEP = 9


class CountingRule:
    """Scales the rate by a factor that depends on its own call count."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, lr, epoch):
        self.call_count += 1
        return UPDATE(lr * (1 - 0.01 * self.call_count))

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


def create_schedules():
    """One schedule from each module that defines any."""
    return [
        schedules.cosine(warmup="5%"),
        schedules.sequence(schedules.ramp(0.0, 1.0, "3 steps"), schedules.linear()) * 0.5,
        schedules.get("StepLR", step_size=2, gamma=0.5, interval="step"),
        schedules.get("paddle.NoamDecay", d_model=64, warmup_steps=4, interval="step"),
        schedules.get("transformers.cosine", num_warmup_steps=2),
        schedules.get("warmup_noam", warmup_steps=4),
        schedules.get("Polynomial", learning_rate=0.1, epochs=2, step_each_epoch=6),
        schedules.from_decay(("inverse time", 0.5)),
    ]


def run_stateful_job(host, *, crash):
    """Runs until `CRASH_STEP` if `crash`, else resumes from the directory "run". A step takes 1 s."""
    clock, rollback = Clock(), Rollback("4 steps")
    callbacks = [
        clock,
        LRScheduler(schedules.cosine(warmup="2 steps")),
        LRScheduler(CountingRule()),
        ReduceOnPlateau("val_loss", factor=0.5, patience=1, cooldown=1),
        EarlyStopping("val_loss", patience=9, restore_best_weights=True),
        rollback,
        TimeBudget("30 s", anneal="20 s"),
        Steering("run", every="1 step"),
        Checkpoint("run", "1 step", keep=1, monitor="val_loss"),
        History("run/history.jsonl"),
    ]
    advance_clock, faults = clock.advance_on_call(1), {NAN_STEP: math.nan} if crash else {}
    call_indices = iter(range(1000))

    def compute_loss(done, batch):
        index = next(call_indices)
        if crash and index == CRASH_STEP:
            raise InterruptedError
        return faults.get(index, advance_clock(done))

    commands = {ANNEAL_STEP: ["--anneal", "18 steps"]} if crash else {}
    job = run(
        host,
        callbacks,
        epochs=10,
        val=by_epoch([2.0, 1.0, 1.5]),
        loss=inject_actions(commands, compute_loss),
        resume=Checkpoint.latest("run"),
    )
    return {"moves": job.moves, "weight": job.weight, "incident_count": rollback.incidents}


def run_network_job(crash_step=None):
    """Adam, batch norm, dropout, a seeded shuffle and a `state=` object. Returns samples and results."""
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 2)]
    model = torch.nn.Sequential(*layers).double()
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer, accuracy, samples = torch.optim.Adam(model.parameters(), 0.01), AccuracyMonitor(False), []
    generator = torch.Generator().manual_seed(1)
    loader = torch.utils.data.DataLoader(range(12), batch_size=2, shuffle=True, generator=generator)
    callbacks = [accuracy, Checkpoint("run", "1 step", keep=1)]
    options = {"model": model, "state": {"average": average}, "resume": Checkpoint.latest("run")}
    hook = LoopHook(optimizer, callbacks, epochs=3, steps_per_epoch=6, **options)
    for _ in hook.epochs():
        for batch in hook.batches(loader):
            if hook.step == crash_step:
                return None
            samples.append(batch.tolist())
            outputs = model(batch.double().unsqueeze(1))
            loss = torch.nn.functional.cross_entropy(outputs, batch % 2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            average.update_parameters(model)
            hook.step_end(loss, outputs=outputs, labels=batch % 2)
    weights = average.module[-1].weight.flatten().tolist()
    return {"samples": samples, "accuracies": accuracy.accuracies, "average": weights}
