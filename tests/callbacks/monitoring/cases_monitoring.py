"""`History` and the metric callbacks on two ranks."""

from pathlib import Path

from hosts import by_epoch, run
from one_weight import Weight

from epochend.callbacks import EarlyStopping, History, LoopHook


def test_start_in_tokens_counts_all_ranks(rank):
    stopping = EarlyStopping("val_loss", 1, start="80 tokens")
    job = run("torch", [stopping], epochs=9, val=by_epoch([1, 2]), tokens=lambda batch: 10 * rank)
    assert len(job.moves) == 12


def test_history_protects_the_steps_of_a_state_that_one_rank_saved(rank):
    def train(state, end_step):
        history = History("history.jsonl")
        hook = LoopHook(Weight().optimizer, [history])
        if state is not None:
            hook.load_state_dict(state)
        states = []
        while hook.step < end_step:
            hook.step_end(rank + 1.0)
            states.append(hook.state_dict() if rank == 0 else None)
        states = hook.ctx.session.gather(states)[0]
        assert set(history.loss) == {rank + 1}
        hook.ctx.session.gather(None)
        hook.close()
        return states

    train(train(None, 4)[1], 3)
    if rank == 0:
        assert [len(History.load(path).lr) for path in sorted(Path().glob("*.jsonl"))] == [4, 3]
