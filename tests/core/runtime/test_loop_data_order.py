"""A resumed loop trains on the samples of the uninterrupted one, and ends with its weights."""

import gc
import random
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from ordered_data import (
    BATCH_COUNT,
    LOADERS,
    WORKERS,
    WRAPPERS,
    AugmentedDataset,
    compute_loss,
    create_accelerate_loader,
    create_loader,
    create_network,
    draw_noise,
    get_weights,
    seed_everything,
)
from torch.utils.data import DataLoader

from epochend.callbacks import Checkpoint, LoopHook
from epochend.core import STOP_TRAINING, LambdaCallback

EPOCH_COUNT = 3


class Script:
    """One process's run. A `loop` function decides how it reads its data."""

    def __init__(self, callbacks, resume, seed, accumulation=1):
        seed_everything(seed)
        self.network = create_network()
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.1, momentum=0.9)
        self.options = {"callbacks": callbacks, "model": self.network, "resume": resume}
        self.accumulation = accumulation
        self.samples = []

    def create_hook(self, **options):
        self.hook = LoopHook(self.optimizer, **self.options, **options)
        self.batch_count = 0
        return self.hook

    def train(self, item):
        *indices, batch = item if isinstance(item, tuple) else (item,)
        self.samples.append((self.hook.step, *indices, batch.tolist()))
        compute_loss(self.network, batch).backward()
        self.batch_count += 1
        if self.batch_count % self.accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.hook.step_end()

    def validate(self, loader=(0,)):
        self.hook.eval_end(
            {"val_loss": sum(float(torch.as_tensor(each).sum()) for each in loader) + draw_noise()}
        )


def run(loop, callbacks=(), resume=None, seed=0, accumulation=1):
    script = Script(list(callbacks), resume, seed, accumulation)
    loop(script)
    return script.samples, get_weights(script.network)


def assert_resumes_exactly(loop, caplog, accumulation=1, seed=0, resume_count=None):
    """Resume from the files of an uninterrupted run, and through a chain of stopped runs."""
    rng = random.Random(seed)
    samples, weights = run(loop, accumulation=accumulation)
    assert run(loop, [Checkpoint("uninterrupted", "1 step", keep=None)], None, 0, accumulation) == (
        samples,
        weights,
    )
    paths = sorted(Path("uninterrupted").glob("step-*"))
    for path in rng.sample(paths, resume_count or len(paths)):
        step = int(path.name.split("-")[1])
        expected = [sample for sample in samples if sample[0] >= step]
        assert run(loop, resume=path, seed=7, accumulation=accumulation) == (expected, weights), path.name
    chained = []
    for stop in [*sorted(rng.sample(range(samples[-1][0]), 3)), None]:
        stopper = LambdaCallback(step_end=lambda ctx, stop=stop: STOP_TRAINING if ctx.step == stop else None)
        callbacks = [Checkpoint("chain", "100 steps"), stopper]
        part, last_weights = run(loop, callbacks, Checkpoint.latest("chain"), 0, accumulation)
        chained += part
    assert (chained, last_weights) == (samples, weights)
    assert not [message for message in caplog.messages if "data order" in message]


def create_epoch_loop(kind, wrapper):
    def loop(script):
        loader = LOADERS[kind]()
        validation = create_loader(shuffle=True)
        hook = script.create_hook(epochs=EPOCH_COUNT, state={"loader": loader} if kind == "stateful" else {})
        for epoch in hook.epochs():
            if kind == "set_epoch":
                loader.sampler.set_epoch(epoch)
            for item in hook.batches(WRAPPERS[wrapper](loader)):
                script.train(item)
            script.validate(validation)

    return loop


def list_combinations():
    """Every loader meets several wrappers, and every wrapper several loaders."""
    rng = random.Random(0)
    for kind in LOADERS:
        is_slow = "workers" in kind or "persistent" in kind
        count = 2 if is_slow else len(WRAPPERS) if kind in ("own generator", "stateful") else 3
        for wrapper in rng.sample(list(WRAPPERS), count):
            yield kind, wrapper, rng.choice([1, 2]), rng.randrange(1000)


@pytest.mark.parametrize(("kind", "wrapper", "accumulation", "seed"), list(list_combinations()))
def test_resume_keeps_samples_and_weights(kind, wrapper, accumulation, seed, caplog):
    assert_resumes_exactly(create_epoch_loop(kind, wrapper), caplog, accumulation, seed, resume_count=3)


def draw_permutations(script):
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in hook.epochs():
        order = torch.randperm(6)[np.random.permutation(6)][random.sample(range(6), 6)]
        for batch in hook.batches(order.split(2)):
            script.train(batch)
        script.validate()


def draw_permutations_without_epoch_events(script):
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in range(hook.epoch, EPOCH_COUNT):
        for batch in hook.batches(torch.randperm(6).split(2)):
            script.train(batch)
        script.validate()
        if hook.should_stop:
            break
    hook.end()


def shuffle_objects_of_state(script):
    generator = np.random.default_rng(1)
    indices = list(range(3))
    hook = script.create_hook(epochs=EPOCH_COUNT, state={"generator": generator, "indices": indices})
    for _ in hook.epochs():
        generator.shuffle(indices)
        for index in hook.batches(indices):
            script.train(torch.tensor(index + generator.random()))


def shuffle_local_variables(script):
    generator = np.random.default_rng(1)
    indices = np.arange(3)
    samples = [torch.tensor(float(index)) for index in range(4)]
    for _ in script.create_hook(epochs=EPOCH_COUNT).epochs():
        np.random.shuffle(indices)
        random.shuffle(samples)
        for index in script.hook.batches(range(3)):
            script.train(samples[indices[index]] + generator.random())


class BucketSampler:
    def __init__(self, buckets):
        self.buckets = buckets

    def __iter__(self):
        for bucket in self.buckets.values():
            random.shuffle(bucket)
        return map(list, zip(*self.buckets.values(), strict=True))


def shuffle_buckets_in_place(script):
    buckets = {"short": [0, 1, 2], "long": [3, 4, 5]}
    loader = DataLoader(range(6), batch_sampler=BucketSampler(buckets))
    for _ in script.create_hook(epochs=EPOCH_COUNT).epochs():
        for batch in script.hook.batches(loader):
            script.train(batch)


def make_several_passes(script):
    loader = LOADERS["own generator"]()
    hook = script.create_hook(epochs=2)
    for _ in hook.epochs():
        for item in hook.batches(enumerate(islice(loader, 2))):
            script.train(item)
        for batch in hook.batches(torch.randperm(4).split(2)):
            script.train(batch)
        for item in hook.batches(enumerate(islice(loader, 3))):
            script.train(item)


def seed_a_new_loader_for_each_epoch(script):
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for epoch in hook.epochs():
        for batch in hook.batches(
            DataLoader(range(6), 2, True, generator=torch.Generator().manual_seed(epoch))
        ):
            script.train(batch)


def share_a_generator_among_loaders(script):
    generator = torch.Generator().manual_seed(1)
    validation = DataLoader(range(2), generator=generator)
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in hook.epochs():
        for batch in hook.batches(DataLoader(range(6), 2, True, generator=generator)):
            script.train(batch)
        script.validate(validation)


def validate_with_persistent_workers(script):
    validation = DataLoader(range(2), persistent_workers=True, **{**WORKERS, "num_workers": 1})
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in hook.epochs():
        for batch in hook.batches(DataLoader(range(4), 2, True)):
            script.train(batch)
        script.validate(validation)


def repeat_loader(loader):
    while True:
        yield from loader


def fetch_inside_steps(script):
    batches = repeat_loader(LOADERS["own generator"]())
    hook = script.create_hook(steps=14)
    for _ in hook.steps():
        script.train(next(batches))


def fetch_accelerates_batches_inside_steps(script):
    batches = repeat_loader(LOADERS["accelerate"]())
    hook = script.create_hook(steps=14)
    for _ in hook.steps():
        script.train(next(batches))


def restart_the_loader_by_step(script):
    loader = LOADERS["shuffled"]()
    batches = None
    for step in script.create_hook(steps=14).steps():
        if batches is None or step % BATCH_COUNT == 0:
            batches = iter(loader)
        script.train(next(batches))


def zip_steps_with_batches(script):
    hook = script.create_hook(steps=14)
    for batch, _ in zip(repeat_loader(LOADERS["shuffled"]()), hook.steps(), strict=False):
        script.train(batch)


def pass_an_endless_generator(script):
    hook = script.create_hook(steps=14)
    for batch in hook.batches(repeat_loader(DataLoader(range(4), 2, True))):
        script.train(batch)


def slice_an_endless_generator(script):
    batches = repeat_loader(LOADERS["shuffled"]())
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in hook.epochs():
        for batch in hook.batches(islice(batches, 4)):
            script.train(batch)


def iterate_the_loader_directly(script):
    loader = LOADERS["shuffled"]()
    hook = script.create_hook(epochs=2)
    for _ in hook.epochs():
        for batch in loader:
            script.train(batch)
            if hook.should_stop:
                break


def use_accelerates_stateful_loader(script):
    loader = create_accelerate_loader(range(12), use_stateful_dataloader=True)
    hook = script.create_hook(epochs=EPOCH_COUNT, state={"loader": loader})
    for _ in hook.epochs():
        for batch in hook.batches(WRAPPERS["tqdm"](loader)):
            script.train(batch)


def draw_each_batch(script):
    hook = script.create_hook(steps=6)
    for batch in hook.batches(torch.randint(100, (2,)) for _ in range(100)):
        script.train(batch)


def read_a_second_loader(script):
    unlabelled = repeat_loader(DataLoader(range(5), shuffle=True))
    hook = script.create_hook(epochs=EPOCH_COUNT)
    for _ in hook.epochs():
        for batch in hook.batches(DataLoader(range(6), 2, True)):
            script.train(torch.cat([batch, next(unlabelled)]))


@pytest.mark.parametrize(
    "loop",
    [
        draw_permutations,
        draw_permutations_without_epoch_events,
        shuffle_objects_of_state,
        shuffle_local_variables,
        shuffle_buckets_in_place,
        make_several_passes,
        seed_a_new_loader_for_each_epoch,
        share_a_generator_among_loaders,
        validate_with_persistent_workers,
        fetch_inside_steps,
        fetch_accelerates_batches_inside_steps,
        restart_the_loader_by_step,
        zip_steps_with_batches,
        pass_an_endless_generator,
        slice_an_endless_generator,
        iterate_the_loader_directly,
        use_accelerates_stateful_loader,
        draw_each_batch,
        read_a_second_loader,
    ],
)
def test_resume_from_every_checkpoint_of_each_loop_style(loop, caplog):
    assert_resumes_exactly(loop, caplog)


def test_itertools_cycle_still_repeats_the_whole_pass():
    def loop(script):
        hook = script.create_hook(steps=11)
        batches = cycle(DataLoader(range(4), shuffle=True))
        for _ in hook.steps():
            script.train(next(batches))

    samples, weights = run(loop, [Checkpoint("run", "3 steps", keep=None)])
    assert run(loop, resume=min(Path("run").glob("step-*")), seed=7) == (samples[3:], weights)


def test_an_iterator_that_predates_the_hook_is_reported(caplog):
    def loop(script):
        batches = iter(DataLoader(range(4)))
        for _ in script.create_hook(steps=4).steps():
            script.train(next(batches))

    run(loop, [Checkpoint("run", "3 steps")])
    run(loop, resume=min(Path("run").glob("step-*")))
    assert caplog.text.count("Create the hook first") == 1


def test_a_pass_continues_through_processes_of_one_step_each():
    def loop(script):
        hook = script.create_hook(steps=4)
        batches = iter(DataLoader(range(4), shuffle=True))
        for _ in hook.steps():
            script.train(next(batches))

    callbacks = [Checkpoint("run", "1 step"), LambdaCallback(step_end=lambda ctx: STOP_TRAINING)]
    parts = [run(loop, callbacks, Checkpoint.latest("run"))[0] for _ in range(4)]
    assert [sample for part in parts for sample in part] == run(loop)[0]


def test_a_loop_that_skips_batches_by_itself_is_not_positioned_twice():
    def loop(script):
        hook = script.create_hook(steps=6)
        batches = islice(DataLoader(range(10)), hook.step, None)
        for _ in hook.steps():
            script.train(next(batches))

    samples, _ = run(loop, [Checkpoint("run", "1 step", keep=None)])
    for step, path in enumerate(sorted(Path("run").glob("step-*")), 1):
        assert run(loop, resume=path)[0] == samples[step:]


@pytest.mark.parametrize(
    ("options", "wrapper"),
    [({}, "none"), ({}, "enumerate(tqdm)"), ({**WORKERS, "persistent_workers": True}, "zip")],
)
def test_a_map_style_dataset_is_skipped_by_index(options, wrapper):
    class CountingDataset(AugmentedDataset):
        def __getitem__(self, index):
            load_counts[index] += 1
            return super().__getitem__(index)

    def loop(script):
        loader = DataLoader(CountingDataset(70), shuffle=True, **options)
        hook = script.create_hook(epochs=2)
        for _ in hook.epochs():
            for item in hook.batches(WRAPPERS[wrapper](loader)):
                script.train(item)

    load_counts = torch.zeros(70).share_memory_()
    samples, weights = run(loop, [Checkpoint("run", "135 steps")])
    load_counts.zero_()
    assert run(loop, resume=min(Path("run").glob("step-*")), seed=7) == (samples[135:], weights)
    assert load_counts.sum() < 25


def test_a_long_replay_shows_its_progress(caplog):
    def loop(script):
        hook = script.create_hook(steps=10_001)
        for step in hook.batches(index for index in range(20_000)):
            script.samples.append(step)
            hook.step_end()

    run(loop, [Checkpoint("run", "10000 steps")])
    assert not caplog.messages
    assert run(loop, resume=min(Path("run").glob("step-*")))[0] == [10_000]
    assert "of the 10000 batches that precede the saved position" in caplog.text


@pytest.mark.parametrize("is_loader", [False, True])
def test_an_order_that_cannot_be_restored_is_reported_once(is_loader, caplog):
    def loop(script):
        hook = script.create_hook(epochs=2)
        for _ in hook.epochs():
            values = torch.as_tensor(np.random.default_rng().random(4))
            for batch in hook.batches(DataLoader(values) if is_loader else iter(values.split(1))):
                script.train(batch)

    run(loop, [Checkpoint("run", "3 steps")])
    assert len(run(loop, resume=min(Path("run").glob("step-*")))[0]) == 5
    assert caplog.text.count("could not be restored at step 3") == 1


def test_loaders_are_left_as_they_were_after_the_run():
    def loop(script):
        hook = script.create_hook(epochs=1)
        for _ in hook.epochs():
            for batch in hook.batches(loader):
                script.train(batch)

    gc.collect()  # an earlier test's hook may not have been closed
    loader = DataLoader(range(4), 2, persistent_workers=True, **WORKERS)
    run(loop, [Checkpoint("run")])
    assert DataLoader.__iter__.__code__.co_filename == torch.utils.data.dataloader.__file__
    assert loader.worker_init_fn is None
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_other_loop_variables_are_left_alone():
    def loop(script):
        tensors = {"lazy": torch.nn.UninitializedParameter(), "scalar": torch.zeros(())}
        best_step = [0]
        counts = np.zeros(3, int)
        for step in script.create_hook(steps=2).steps():
            best_step[0] += 1
            counts[step] += len(tensors)
            script.train(torch.tensor([best_step[0], counts.sum()]))

    run(loop, [Checkpoint("run", "1 step")])
    assert run(loop, resume=min(Path("run").glob("step-*")))[0] == [(1, [1, 2])]


@pytest.mark.parametrize("shuffle", [False, True])
def test_another_shuffle_after_load_state_dict_is_reported_once(shuffle, caplog):
    state = None
    for seed in range(2):
        script = Script([], None, seed)
        hook = script.create_hook(epochs=2)
        if state is not None:
            hook.load_state_dict(state)
        for _ in hook.epochs():
            for batch in hook.batches(DataLoader(range(12), 4, shuffle)):
                script.train(batch)
                state = hook.state_dict() if hook.step == 2 else state
    assert len(script.samples) == 4
    assert ["files of Checkpoint" in message for message in caplog.messages] == [True] * shuffle


class PairedArrays:
    def __init__(self, create_labels):
        self.inputs = np.arange(8.0).reshape(8, 1) // 2
        self.labels = create_labels([index // 2 for index in range(8)])

    def __iter__(self):
        order = np.random.permutation(8)
        self.inputs[:] = self.inputs[order]
        self.labels[:] = [self.labels[index] for index in order]
        return iter(torch.tensor(np.c_[self.inputs, self.labels], dtype=torch.float32))


@pytest.mark.parametrize("create_labels", [list, np.array])
def test_labels_are_not_reordered_without_their_inputs(create_labels):
    def loop(script):
        data = PairedArrays(create_labels)
        for _ in script.create_hook(epochs=2).epochs():
            for batch in script.hook.batches(data):
                script.train(batch)

    run(loop, [Checkpoint("run")])
    samples, _ = run(loop, resume=min(Path("run").glob("step-*")))
    assert len(samples) == 8
    assert all(value == label for _, (value, label) in samples)
