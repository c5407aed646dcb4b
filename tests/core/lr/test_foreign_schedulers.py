"""Another library's scheduler is either served or rejected when the run begins."""

import pytest
from hosts import rates
from one_weight import Weight
from timm.scheduler import CosineLRScheduler
from torch.optim import lr_scheduler

from epochend.callbacks import Checkpoint, History, LoopHook, LRScheduler, ReduceOnPlateau
from epochend.core import schedules

SCHEDULERS = {
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.StepLR(optimizer, 1)], [2]
    ),
    "ReduceLROnPlateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2),
    "CosineLRScheduler": lambda optimizer: CosineLRScheduler(optimizer, 8),
}


def step_scheduler(scheduler, step):
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        scheduler.step(1.0)
    elif isinstance(scheduler, CosineLRScheduler):
        scheduler.step(step + 1)
    else:
        scheduler.step()


@pytest.mark.parametrize("callback", [LRScheduler(schedules.linear()), ReduceOnPlateau("val_loss")], ids=repr)
def test_timm_scheduler_is_rejected_beside_a_callback_that_sets_the_rate(callback):
    weight = Weight()
    scheduler = CosineLRScheduler(weight.optimizer, 8)
    with pytest.raises(ValueError, match=f"{type(scheduler).__name__} is a second scheduler"):
        LoopHook(weight.optimizer, [callback], steps=8).begin()


def test_stale_initial_lr_is_not_a_scheduler():
    weight = Weight()
    weight.optimizer.param_groups[0]["initial_lr"] = 0.1
    assert weight.train(LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=2), 2) == rates(
        [0.1, 0.05]
    )


def test_cuts_of_torchs_plateau_scheduler_multiply_a_schedule():
    weight = Weight()
    scheduler = SCHEDULERS["ReduceLROnPlateau"](weight.optimizer)
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear())], steps=8)
    for step in hook.steps():
        weight.train(hook, 1)
        step_scheduler(scheduler, step)
    assert weight.moves == rates(0.1 * (1 - step / 8) * 0.5 ** ((step > 3) + (step > 6)) for step in range(8))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_beside_a_checkpoint_must_be_listed_and_then_resumes(name):
    def train(directory, *, is_listed=True, last_step=None):
        weight = Weight()
        scheduler = SCHEDULERS[name](weight.optimizer)
        state = {"scheduler": scheduler} if is_listed else {}
        callbacks = [Checkpoint(directory, "1 step")]
        hook = LoopHook(
            weight.optimizer, callbacks, steps=8, state=state, resume=Checkpoint.latest(directory)
        )
        for step in hook.steps():
            if step == last_step:
                break
            weight.update()
            step_scheduler(scheduler, step)
            hook.step_end()
        return weight.moves

    with pytest.raises(ValueError, match=f"has a {name},.* state="):
        train("unlisted", is_listed=False)
    assert train("run", last_step=3) + train("run") == rates(train("whole"))


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("loop", ["steps", "step_end", "scheduler built last"])
@pytest.mark.parametrize("is_scheduler_first", [True, False])
def test_history_records_the_rate_of_the_update(name, loop, is_scheduler_first):
    weight = Weight()
    history = History()
    scheduler = None if loop == "scheduler built last" else SCHEDULERS[name](weight.optimizer)
    hook = LoopHook(weight.optimizer, [history], steps=6)
    scheduler = scheduler or SCHEDULERS[name](weight.optimizer)
    for step in hook.steps() if loop == "steps" else range(6):
        weight.update()
        if is_scheduler_first:
            step_scheduler(scheduler, step)
        hook.step_end()
        if not is_scheduler_first:
            step_scheduler(scheduler, step)
    assert history.lr[:] == rates(weight.moves)


def test_declared_host_scheduler_is_rejected_unless_it_keeps_cuts():
    weight = Weight()
    session = LoopHook(weight.optimizer).ctx.session
    session.backend.optimizer.add_host_scheduler(lr_scheduler.ReduceLROnPlateau(weight.optimizer))
    session.require_lr_control("A rule")
    session.backend.optimizer.add_host_scheduler("StochasticWeightAveraging")
    with pytest.raises(ValueError, match="StochasticWeightAveraging is a second scheduler"):
        session.require_lr_control("A rule")


def test_passive_scheduler_is_ignored():
    class PassiveLR(lr_scheduler.LambdaLR):
        is_passive = True

    weight = Weight()
    scheduler = PassiveLR(weight.optimizer, lambda step: 1.0)
    hook = LoopHook(scheduler.optimizer, [LRScheduler(schedules.linear()), Checkpoint("run")], steps=2)
    assert weight.train(hook, 2) == rates([0.1, 0.05])


def test_write_after_the_update_belongs_to_the_next_step():
    weight = Weight()
    history = History()
    hook = LoopHook(weight.optimizer, [LRScheduler(schedules.linear()), history], steps=4)
    for step in hook.steps():
        weight.update()
        if step == 1:
            weight.optimizer.param_groups[0]["lr"] /= 2
        hook.step_end()
    assert history.lr[:] == rates([0.1, 0.075, 0.025, 0.0125]) == weight.moves
    assert history.changes == [(2, 0.1, pytest.approx(0.05), "outside write")]


@pytest.mark.parametrize("lr", [0.1, 0.2])
def test_new_rate_that_a_saved_scheduler_overrides_is_reported(lr, caplog):
    for weight in (Weight(0.1), Weight(lr)):
        state = {"scheduler": SCHEDULERS["LambdaLR"](weight.optimizer)}
        resume = Checkpoint.latest("run")
        with LoopHook(weight.optimizer, [Checkpoint("run")], steps=8, state=state, resume=resume) as hook:
            assert weight.train(hook, 1) == rates([0.1])
    assert ("new rate 0.2 is not applied" in caplog.text) == (lr == 0.2)
