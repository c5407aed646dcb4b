"""One list of callbacks trains a digit classifier in Lightning, a torch loop and paddle's Model.fit.

All three start from the same weights and see the same batches, so their plateaus are the same.
"""

import logging
import warnings

import lightning as L
import numpy as np
import paddle
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from epochend.callbacks import (
    EarlyStopping,
    History,
    LightningCallback,
    LoopHook,
    LossMonitor,
    LRScheduler,
    PaddleCallback,
    ReduceOnPlateau,
)
from epochend.core import schedules

EPOCHS = 20
LR = 0.2
MOMENTUM = 0.9
history = History()
callbacks = [
    LRScheduler(schedules.cosine(warmup="5%")),
    ReduceOnPlateau("val_loss", factor=0.5, patience=2, threshold=0.05),
    EarlyStopping("val_loss", patience=6, threshold=0.05),
    LossMonitor(),
    history,
]

rng = np.random.default_rng(0)
pixels, labels = load_digits(return_X_y=True)
order = rng.permutation(len(labels))
pixels = (pixels[order] / 16).astype("float32")
labels = labels[order].astype("int64")
HIDDEN_WEIGHTS = rng.normal(0, 0.1, (64, 48)).astype("float32")
OUTPUT_WEIGHTS = rng.normal(0, 0.1, (48, 10)).astype("float32")


def create_batches(to_tensor):
    """Return the training batches, the validation batches and the test set."""
    spans = [*((first, first + 50) for first in range(0, 1200, 50)), (1200, 1500), (1500, None)]
    *train, val, test = [(to_tensor(pixels[a:b]), to_tensor(labels[a:b])) for a, b in spans]
    return train, [val], test


def compute_accuracy(net, test):
    return np.mean(net(test[0]).argmax(-1).numpy() == test[1].numpy())


def create_torch_net():
    net = torch.nn.Sequential(torch.nn.Linear(64, 48, False), torch.nn.ReLU(), torch.nn.Linear(48, 10, False))
    net.load_state_dict(
        {"0.weight": torch.tensor(HIDDEN_WEIGHTS.T), "2.weight": torch.tensor(OUTPUT_WEIGHTS.T)}
    )
    return net


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = create_torch_net()

    def training_step(self, batch, index):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR, MOMENTUM)


def train_with_lightning():
    train, val, test = create_batches(torch.tensor)
    module = Classifier()
    disabled_features = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = L.Trainer(
        max_epochs=EPOCHS, accelerator="cpu", callbacks=[LightningCallback(callbacks)], **disabled_features
    )
    trainer.fit(module, *(torch.utils.data.DataLoader(data, batch_size=None) for data in (train, val)))
    return compute_accuracy(module.net, test)


def train_in_loop():
    train, [val], test = create_batches(torch.tensor)
    net = create_torch_net()
    optimizer = torch.optim.SGD(net.parameters(), LR, MOMENTUM)
    hook = LoopHook(optimizer, callbacks, epochs=EPOCHS, steps_per_epoch=len(train), model=net)
    for _ in hook.epochs():
        for x, y in hook.batches(train):
            loss = cross_entropy(net(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hook.step_end(loss)
        hook.eval_end({"val_loss": cross_entropy(net(val[0]), val[1])})
    return compute_accuracy(net, test)


def train_with_paddle():
    paddle.set_device("cpu")
    train, val, test = create_batches(paddle.to_tensor)
    layers = [paddle.nn.Linear(*weight.shape, bias_attr=False) for weight in (HIDDEN_WEIGHTS, OUTPUT_WEIGHTS)]
    net = paddle.nn.Sequential(layers[0], paddle.nn.ReLU(), layers[1])
    net.set_state_dict({"0.weight": HIDDEN_WEIGHTS, "2.weight": OUTPUT_WEIGHTS})
    model = paddle.Model(net)
    model.prepare(paddle.optimizer.Momentum(LR, MOMENTUM, net.parameters()), paddle.nn.CrossEntropyLoss())
    model.fit(train, val, epochs=EPOCHS, verbose=0, callbacks=[PaddleCallback(callbacks)])
    return compute_accuracy(net, test)


warnings.filterwarnings("ignore", module="lightning")
logging.disable(logging.INFO)  # Lightning's banners

accuracies = {}
applied_rates = {}
for host, train in {
    "Lightning": train_with_lightning,
    "torch loop": train_in_loop,
    "paddle": train_with_paddle,
}.items():
    print(f"\n{host}")
    accuracies[host] = train()
    applied_rates[host] = np.array(history.lr)

print()
for host, accuracy in accuracies.items():
    print(f"{host:<11} test accuracy {accuracy:.1%} after {len(applied_rates[host])} updates")
common_length = min(map(len, applied_rates.values()))
difference = np.ptp([rates[:common_length] for rates in applied_rates.values()], axis=0).max()
print(f"Largest difference between their applied rates: {difference:g}")

figure = Figure(figsize=(8, 3.5), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "update", "ylabel": "applied learning rate"})
for (host, rates), width in zip(applied_rates.items(), (7, 4, 1.5), strict=True):
    axes.plot(rates, label=host, linewidth=width)
axes.legend()
figure.savefig("three_hosts.png", dpi=110)
print("The rates are drawn in three_hosts.png")
