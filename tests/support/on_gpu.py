"""What the tests on a CUDA device share. They run only with TEST_GPU=1."""

import os
import warnings
from contextlib import contextmanager

import pytest
import torch

GPU = "cuda"
needs_gpu = pytest.mark.skipif(os.environ.get("TEST_GPU") != "1", reason="needs a CUDA device and TEST_GPU=1")


@contextmanager
def detect_waits(mode):
    """Make torch warn of each wait for the device, or raise. Yields a function that counts the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def capture_graph(work):
    """Return a CUDA graph of `work`, after one warm-up call that creates the optimizer's state."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def create_network(dropout=0.0, device=GPU):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers).to(device)


def create_batches(count, device=GPU):
    return torch.randn(count, 64, 8, generator=torch.Generator().manual_seed(0)).to(device)


def compute_loss(model, batch):
    return (model(batch).float() - batch.sum(1, keepdim=True)).square().mean()


def update_weights(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := compute_loss(model, batch)).backward()
    optimizer.step()
    return loss.detach()


def read_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
