"""The tasks that are only reported. One that has influenced a rule or a constant moves to `tuning`."""

from functools import partial

from data import (
    VOCABULARY_SIZE,
    load_blobs,
    load_hastie,
    load_linear_system,
    load_long_source,
    load_phase,
    load_quantiles,
    load_shifted_digits,
    load_source,
    load_swiss_roll,
    load_topics,
)
from networks import (
    LanguageModel,
    Recurrent,
    Transformer,
    build_cnn,
    build_mlp,
    build_residual_mlp,
    build_text_cnn,
    build_window_mlp,
)
from task import (
    Task,
    adam,
    adamw,
    binary_loss,
    cross_entropy,
    gaussian_loss,
    momentum,
    nesterov,
    rmsprop,
    scaled_cross_entropy,
    sgd,
    smoothed_cross_entropy,
    summed_cross_entropy,
)
from torch import nn
from torch.nn import functional as F

load_pickle = partial(load_source, "pickle")
load_mailbox = partial(load_source, "mailbox")
load_calendar = partial(load_source, "calendar", last_only=True)
load_smtplib = partial(load_source, "smtplib", last_only=True)

TASKS = [
    Task("blobs, MLP, Adam", load_blobs, lambda: build_mlp(12, 48, 8), cross_entropy, adam),
    Task(
        "blobs, batch-norm MLP, momentum",
        load_blobs,
        lambda: build_mlp(12, 32, 32, 8, norm=nn.BatchNorm1d),
        cross_entropy,
        momentum,
        48,
    ),
    Task("blobs, linear, SGD", load_blobs, lambda: build_mlp(12, 8), smoothed_cross_entropy, sgd, 64),
    Task(
        "quantiles, GELU MLP, AdamW",
        load_quantiles,
        lambda: build_mlp(6, 48, 48, 3, activation=nn.GELU),
        cross_entropy,
        adamw,
        64,
    ),
    Task(
        "quantiles, residual MLP, Nesterov",
        load_quantiles,
        lambda: build_residual_mlp(6, 3, nn.LayerNorm),
        cross_entropy,
        nesterov,
    ),
    Task("Hastie, MLP, SGD", load_hastie, lambda: build_mlp(10, 64, 1), binary_loss, sgd, 64),
    Task(
        "Hastie, MLP with dropout, RMSprop",
        load_hastie,
        lambda: build_mlp(10, 64, 1, dropout=0.1),
        binary_loss,
        rmsprop,
        48,
    ),
    Task(
        "topics, MLP, Adam",
        load_topics,
        lambda: build_mlp(40, 48, 6),
        F.binary_cross_entropy_with_logits,
        adam,
        24,
    ),
    Task(
        "topics, tanh MLP, momentum",
        load_topics,
        lambda: build_mlp(40, 32, 6, activation=nn.Tanh),
        F.binary_cross_entropy_with_logits,
        momentum,
    ),
    Task("swiss roll, MLP, Adam", load_swiss_roll, lambda: build_mlp(3, 48, 48, 1), F.mse_loss, adam),
    Task(
        "swiss roll, SiLU MLP, SGD, absolute error",
        load_swiss_roll,
        lambda: build_mlp(3, 48, 1, activation=nn.SiLU),
        F.l1_loss,
        sgd,
    ),
    Task(
        "phase, layer-norm MLP, momentum",
        load_phase,
        lambda: build_mlp(4, 32, 32, 1, norm=nn.LayerNorm),
        F.mse_loss,
        momentum,
        64,
    ),
    Task(
        "phase, MLP, AdamW, negative loss",
        load_phase,
        lambda: build_mlp(4, 32, 2, activation=nn.Tanh),
        gaussian_loss,
        adamw,
        64,
    ),
    Task(
        "linear system, MLP, SGD, raw squares",
        load_linear_system,
        lambda: build_mlp(24, 48, 3),
        F.mse_loss,
        sgd,
    ),
    Task(
        "linear system, residual MLP, Adam, Huber loss",
        load_linear_system,
        lambda: build_residual_mlp(24, 3),
        F.huber_loss,
        adam,
        16,
    ),
    Task(
        "shifted digits, batch-norm CNN, Adam",
        load_shifted_digits,
        lambda: build_cnn(norm=True),
        cross_entropy,
        adam,
    ),
    Task(
        "shifted digits, CNN, momentum",
        load_shifted_digits,
        lambda: build_cnn(activation=nn.SiLU),
        cross_entropy,
        momentum,
    ),
    Task(
        "shifted digits, MLP, SGD, loss x256",
        load_shifted_digits,
        lambda: build_mlp(64, 96, 10),
        summed_cross_entropy,
        sgd,
        48,
    ),
    Task("shifted digits, RNN, AdamW", load_shifted_digits, lambda: Recurrent(nn.RNN), cross_entropy, adamw),
    Task("shifted digits, transformer, Adam", load_shifted_digits, Transformer, cross_entropy, adam, 16),
    Task(
        "pickle, LSTM, AdamW",
        load_pickle,
        lambda: Recurrent(nn.LSTM, VOCABULARY_SIZE),
        cross_entropy,
        adamw,
        16,
    ),
    Task(
        "mailbox, transformer, Nesterov",
        load_mailbox,
        lambda: Transformer(VOCABULARY_SIZE),
        cross_entropy,
        nesterov,
        16,
    ),
    Task(
        "calendar, text CNN, SGD",
        load_calendar,
        lambda: build_text_cnn(VOCABULARY_SIZE),
        cross_entropy,
        sgd,
        48,
    ),
    Task(
        "smtplib, window MLP, Adam, loss x0.01",
        load_smtplib,
        lambda: build_window_mlp(VOCABULARY_SIZE, 8),
        scaled_cross_entropy,
        adam,
        48,
    ),
]

LONG_TASK = Task(
    "source, two-block transformer, AdamW",
    load_long_source,
    lambda: LanguageModel(VOCABULARY_SIZE),
    cross_entropy,
    adamw,
    batch_size=8,
    rates_per_decade=2,
    steps=3000,
)
