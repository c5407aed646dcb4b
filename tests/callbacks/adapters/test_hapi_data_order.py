"""A resumed `Model.fit` trains on the samples of the uninterrupted one, and ends with its weights."""

import random
from pathlib import Path

import numpy as np
import paddle
import pytest

from epochend.callbacks import Checkpoint, PaddleCallback
from epochend.core import STOP_TRAINING, LambdaCallback


class Dataset(paddle.io.Dataset):
    def __init__(self, size=12, *, is_augmented=True):
        self.size = size
        self.is_augmented = is_augmented
        self.load_count = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.load_count += 1
        noise = (np.random.rand() + random.random()) / 2 if self.is_augmented else 0
        return np.array([index + noise], "float32"), np.zeros(1, "float32")


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return (Dataset()[index] for index in np.random.permutation(12))


class Permutation:
    """It is no loader, and draws its order from paddle's generator."""

    def __len__(self):
        return 6

    def __iter__(self):
        return ([batch, batch] for batch in paddle.randperm(12, "float32").reshape([6, 2, 1]))


class Network(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = paddle.nn.Sequential(
            paddle.nn.Linear(1, 8), paddle.nn.Dropout(0.3), paddle.nn.Linear(8, 1)
        )
        self.samples = []

    def forward(self, batch):
        if self.training:
            self.samples.append(batch.tolist())
        return self.layers(batch / 100).tanh()


DATA = {
    "dataset": Dataset,
    "shuffled loader": lambda: paddle.io.DataLoader(Dataset(), batch_size=2, shuffle=True),
    "plain shuffled loader": lambda: paddle.io.DataLoader(
        Dataset(is_augmented=False), batch_size=2, shuffle=True
    ),
    "stream": lambda: paddle.io.DataLoader(Stream(), batch_size=2),
    "permutation": Permutation,
}


def fit(data, accumulation, callbacks=(), path=None, seed=0):
    """Return the samples and the final weights. With `callbacks=None` there is no adapter."""
    for seed_library in (paddle.seed, np.random.seed, random.seed):
        seed_library(seed)
    network = Network()
    model = paddle.Model(network)
    model.prepare(paddle.optimizer.Momentum(0.1, parameters=network.parameters()), paddle.nn.MSELoss())
    adapters = [] if callbacks is None else [PaddleCallback(list(callbacks), resume=path)]
    model.fit(data, Dataset(2), 2, 3, verbose=0, callbacks=adapters, accumulate_grad_batches=accumulation)
    return network.samples, [each.tolist() for each in network.parameters()]


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(DATA)))
def test_resume_keeps_samples_and_weights(seed, kind, caplog):
    rng = random.Random(seed)
    accumulation = 1 if kind == "stream" else rng.choice([1, 2])
    samples, weights = fit(DATA[kind](), accumulation, [Checkpoint("run", "1 step", keep=None)])
    assert fit(DATA[kind](), accumulation) == (samples, weights)
    for path in rng.sample(sorted(Path("run").glob("step-*")), 5):
        done = int(path.name.split("-")[1]) * accumulation
        assert fit(DATA[kind](), accumulation, path=path, seed=7) == (samples[done:], weights), path.name
    chained = []
    for stop in [*sorted(rng.sample(range(8), 2)), None]:
        stopper = LambdaCallback(step_end=lambda ctx, stop=stop: STOP_TRAINING if ctx.step == stop else None)
        callbacks = [Checkpoint("chain"), stopper]
        part, last_weights = fit(DATA[kind](), accumulation, callbacks, Checkpoint.latest("chain"))
        chained += part
    assert (chained, last_weights) == (samples, weights)
    assert "data order" not in caplog.text


def test_a_dataset_that_draws_nothing_is_skipped_by_index():
    samples, weights = fit(Dataset(100, is_augmented=False), 1, [Checkpoint("run", "145 steps")])
    dataset = Dataset(100, is_augmented=False)
    assert fit(dataset, 1, path=min(Path("run").glob("step-*")), seed=7) == (samples[145:], weights)
    assert dataset.load_count < 60
