"""A resumed fit trains on the samples of the uninterrupted one, and ends with its weights."""

import contextlib
import random
from pathlib import Path

import lightning
import pytest
import torch
from host_lightning import trainer
from hosts import Job, Killed
from lightning.pytorch.callbacks import ModelCheckpoint
from ordered_data import (
    BATCH_SIZE,
    LOADERS,
    SAMPLE_COUNT,
    WORKERS,
    AugmentedDataset,
    compute_loss,
    create_loader,
    create_network,
    draw_noise,
    get_weights,
    seed_everything,
)
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

from epochend.callbacks import Checkpoint, LightningCallback
from epochend.core import STOP_TRAINING, LambdaCallback


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLE_COUNT))


class StatefulStream(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < SAMPLE_COUNT:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


DATA = {
    **{kind: create for kind, create in LOADERS.items() if kind not in ("accelerate", "workers")},
    "stateful stream": lambda: StatefulDataLoader(StatefulStream(), BATCH_SIZE),
    "plain stream": lambda: DataLoader(Stream(), BATCH_SIZE),
    "two loaders": lambda: [create_loader(shuffle=True), create_loader(AugmentedDataset(8), shuffle=True)],
    "random split": lambda: create_loader(random_split(range(20), [12, 8])[0], shuffle=True),
}


class Module(lightning.LightningModule):
    def __init__(self, kind, crash_batch):
        super().__init__()
        self.network = create_network()
        self.kind = kind
        self.crash_batch = crash_batch
        self.samples = []

    def train_dataloader(self):
        return DATA[self.kind]()

    def val_dataloader(self):
        options = {**WORKERS, "num_workers": 1, "persistent_workers": True}
        return DataLoader(range(2), shuffle=True, **(options if self.kind == "persistent workers" else {}))

    def on_train_epoch_start(self):
        draw_noise()

    def training_step(self, batch, index):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        loss = compute_loss(self.network, batch)
        if self.trainer.fit_loop.total_batch_idx == self.crash_batch:
            raise Killed
        self.samples.append(batch.tolist())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", draw_noise(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def fit(kind, options, callbacks=(), others=(), path=None, seed=0, crash_batch=None):
    """Return the samples and the final weights. With `callbacks=None` there is no adapter."""
    seed_everything(seed)
    module = Module(kind, crash_batch)
    adapters = [] if callbacks is None else [LightningCallback(list(callbacks))]
    with contextlib.suppress(Killed):
        trainer(Job(epochs=3), [*adapters, *others], **options).fit(module, ckpt_path=path, weights_only=True)
    return module.samples, get_weights(module)


def list_cases():
    rng = random.Random(0)
    settings = [
        {},
        {"val_check_interval": 3},
        {"reload_dataloaders_every_n_epochs": 1},
        {"limit_train_batches": 4},
        {"max_epochs": -1, "max_steps": 8},
    ]
    for index, kind in enumerate([*DATA, "shuffled", "random split", "own generator"]):
        options = {**settings[index % len(settings)], "accumulate_grad_batches": rng.choice([1, 2])}
        yield pytest.param(kind, options, rng.randrange(1000), id=f"{kind} {options}")


@pytest.mark.parametrize(("kind", "options", "seed"), list(list_cases()))
def test_resume_keeps_samples_and_weights(kind, options, seed, caplog):
    rng = random.Random(seed)
    samples, weights = fit(kind, options, None)
    savers = [
        ModelCheckpoint("files", "step-{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint("files", "epoch-{step}", save_top_k=-1, save_on_train_epoch_end=rng.random() < 0.5),
    ]
    assert fit(kind, options, [Checkpoint("files/ours", "1 step", keep=None)], savers) == (samples, weights)
    for pattern in ("step-*", "epoch-*", "ours/step-*"):
        path = rng.choice(sorted(Path("files").glob(pattern)))
        done = torch.load(path, weights_only=True)["callbacks"]["epochend"]["lightning"]["total_batches"]
        assert fit(kind, options, path=path, seed=7) == (samples[done:], weights), path.name
    chained = []
    for stop in [*sorted(rng.sample(range(5), 2)), None]:
        stopper = LambdaCallback(step_end=lambda ctx, stop=stop: STOP_TRAINING if ctx.step == stop else None)
        part, last_weights = fit(
            kind, options, [Checkpoint("chain"), stopper], path=Checkpoint.latest("chain")
        )
        chained += part
    assert (chained, last_weights) == (samples, weights)
    assert "data order" not in caplog.text


@pytest.mark.parametrize("kind", ["shuffled", "stream", "stateful"])
@pytest.mark.parametrize("crash_batch", [6, 9])
def test_a_checkpoint_from_inside_a_batch_or_an_accumulation_resumes_exactly(kind, crash_batch, recwarn):
    options = {"accumulate_grad_batches": 2}
    saver = ModelCheckpoint("files", save_last=True, save_on_exception=True)
    first_samples, _ = fit(kind, options, others=[saver], crash_batch=crash_batch)
    samples, weights = fit(kind, options, path="files/last.ckpt", seed=7)
    assert (first_samples + samples, weights) == fit(kind, options)
    assert not [each for each in recwarn if "not resumable" in str(each.message)]


def test_a_checkpoint_without_a_data_order_skips_the_batches_that_were_done():
    fit("stateful stream", {}, [Checkpoint("run", "2 steps", keep=None)])
    path = min(Path("run").glob("step-*"))
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["epochend data order"], checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, "old.ckpt")
    samples, _ = fit("plain stream", {}, path="old.ckpt")
    assert samples == [[index, index + 1] for index in [4, 6, 8, 10, *range(0, 12, 2), *range(0, 12, 2)]]
