"""Datasets, loaders and wrappers whose order or content depends on some state."""

import random
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler
from tqdm import tqdm

SAMPLE_COUNT = 12
BATCH_SIZE = 2
BATCH_COUNT = SAMPLE_COUNT // BATCH_SIZE
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def seed_everything(seed):
    for seed_library in (torch.manual_seed, np.random.seed, random.seed):
        seed_library(seed)


def draw_noise():
    return (torch.rand(()).item() + np.random.rand() + random.random()) / 3


def create_network():
    return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def compute_loss(network, batch):
    return network(batch.float().reshape(-1, 1) / 100).tanh().square().mean()


def get_weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).tolist()


class AugmentedDataset(Dataset):
    """Each sample is its index plus noise from the three global generators and a private one."""

    def __init__(self, size=SAMPLE_COUNT):
        self.size = size
        self.generator = np.random.default_rng(5)
        self.loaded_indices = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded_indices.append(index)
        return index + (draw_noise() + self.generator.random()) / 2


class ShuffledStream(IterableDataset):
    """It has no length, and draws its order from the generator of the process that reads it."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        indices = range(worker.id, SAMPLE_COUNT, worker.num_workers) if worker else range(SAMPLE_COUNT)
        for index in random.sample(indices, len(indices)):
            yield index + draw_noise()


class InPlaceSampler:
    """Its order depends on every earlier pass."""

    def __init__(self):
        self.indices = list(range(SAMPLE_COUNT))
        self.pass_count = 0

    def __len__(self):
        return SAMPLE_COUNT

    def __iter__(self):
        self.pass_count += 1
        random.Random(self.pass_count).shuffle(self.indices)
        return iter(self.indices)


class CustomLoader:
    """It is no `DataLoader`, and has a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return BATCH_COUNT

    def __iter__(self):
        yield from torch.as_tensor(self.generator.permutation(SAMPLE_COUNT)).split(BATCH_SIZE)


def create_loader(dataset=None, **options):
    return DataLoader(AugmentedDataset() if dataset is None else dataset, BATCH_SIZE, **options)


def create_stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(SAMPLE_COUNT), BATCH_SIZE, shuffle=True)


def create_accelerate_loader(dataset=None, **options):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    loader = create_loader(dataset or AugmentedDataset(2 * SAMPLE_COUNT), shuffle=True)
    return prepare_data_loader(loader, num_processes=2, process_index=0, **options)


LOADERS = {
    "shuffled": lambda: create_loader(shuffle=True),
    "own generator": lambda: create_loader(shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: create_loader(sampler=WeightedRandomSampler([1.0] * SAMPLE_COUNT, SAMPLE_COUNT)),
    "set_epoch": lambda: create_loader(sampler=DistributedSampler(range(SAMPLE_COUNT), 1, 0)),
    "in-place sampler": lambda: create_loader(sampler=InPlaceSampler()),
    "stream": lambda: create_loader(ShuffledStream()),
    "custom": CustomLoader,
    "stateful": create_stateful_loader,
    "accelerate": create_accelerate_loader,
    "workers": lambda: create_loader(shuffle=True, **WORKERS),
    "persistent workers": lambda: create_loader(shuffle=True, persistent_workers=True, **WORKERS),
    "persistent stream": lambda: create_loader(ShuffledStream(), persistent_workers=True, **WORKERS),
}

WRAPPERS = {
    "none": lambda loader: loader,
    "tqdm": lambda loader: tqdm(loader, disable=True),
    "enumerate": enumerate,
    "enumerate(tqdm)": lambda loader: enumerate(tqdm(loader, disable=True)),
    "zip": lambda loader: zip(range(100), loader, strict=False),
    "islice": lambda loader: islice(loader, 4),
    "map": lambda loader: map(torch.neg, loader),
    "generator": lambda loader: (batch + 1 for batch in loader),
}
