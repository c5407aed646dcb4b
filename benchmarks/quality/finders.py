"""Runs that start from a wrong learning rate, under LRFinder(apply=True) and the peers' finders."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import lightning
import torch_lr_finder
from baselines import compute_score, get_baseline, get_best_rate, load_or_compute
from guards import train_with_callbacks
from ignite.engine import create_supervised_trainer
from ignite.handlers import FastaiLRFinder
from lightning.pytorch.callbacks import LearningRateFinder
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

from epochend.callbacks import LRFinder

SWEEP_STEPS = 100
MIN_RATE = 1e-7
MAX_RATE = 10.0
CONDITIONS = {"30x too high": 30, "30x too low": 1 / 30}


def create_loader(task, seed):
    return DataLoader(task.sample_batches(seed, SWEEP_STEPS), batch_size=None)


class TaskModule(lightning.LightningModule):
    def __init__(self, task, seed):
        super().__init__()
        self.task = task
        self.network = task.build(seed, MIN_RATE)[0]
        self.lr = MIN_RATE

    def training_step(self, batch):
        return self.task.compute_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.task.build_optimizer(self.parameters(), lr=self.lr)


def suggest_with_lightning(task, seed):
    module = TaskModule(task, seed)
    with tempfile.TemporaryDirectory() as directory:
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[LearningRateFinder()],
            max_steps=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=directory,
        )
        trainer.fit(module, create_loader(task, seed))
    return None if module.lr == MIN_RATE else module.lr


def suggest_with_torch_lr_finder(task, seed):
    finder = torch_lr_finder.LRFinder(*task.build(seed, MIN_RATE), task.compute_loss)
    finder.range_test(create_loader(task, seed), end_lr=MAX_RATE, num_iter=SWEEP_STEPS)
    return finder.plot(ax=Figure().subplots())[1]


def suggest_with_ignite(task, seed):
    network, optimizer = task.build(seed, MIN_RATE)
    finder = FastaiLRFinder()
    trainer = create_supervised_trainer(network, optimizer, task.compute_loss)
    with finder.attach(trainer, {"model": network, "optimizer": optimizer}, end_lr=MAX_RATE) as attached:
        attached.run(create_loader(task, seed))
    return finder.lr_suggestion()


PEERS = {
    "Lightning's `LearningRateFinder`": suggest_with_lightning,
    "torch-lr-finder": suggest_with_torch_lr_finder,
    "ignite": suggest_with_ignite,
}


def get_peer_suggestion(peer, task, seed):
    def compute_suggestion():
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            try:
                return PEERS[peer](task, seed)
            except RuntimeError:  # the peers raise it when the curve indicates no rate
                return None

    return load_or_compute(("suggestion", peer, task.name, seed), compute_suggestion)


def measure_peer(peer, task, seed, condition):
    """The score of a run at the peer's suggestion, or at the wrong rate if there is none."""
    lr = get_peer_suggestion(peer, task, seed) or CONDITIONS[condition] * get_best_rate(task)
    return compute_score(task, get_baseline(task, float(lr), seed), seed)


def measure_finder(task, seed, condition):
    """The run is longer by the steps of the sweep, which the peers also take in addition."""
    lr = CONDITIONS[condition] * get_best_rate(task)
    reduction = train_with_callbacks(task, lr, seed, [LRFinder(apply=True)], extra_steps=SWEEP_STEPS)
    return compute_score(task, reduction, seed)


OUR_METHODS = {"`LRFinder(apply=True)`": measure_finder}
PEER_METHODS = {peer: partial(measure_peer, peer) for peer in PEERS}
