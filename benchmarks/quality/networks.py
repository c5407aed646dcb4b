"""The small networks of the quality tasks."""

from itertools import pairwise

import torch
from torch import nn


def build_mlp(*widths, activation=nn.ReLU, norm=None, dropout=0.0):
    layers = []
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), *([norm(fan_out)] if norm else []), activation()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def build_cnn(norm=False, activation=nn.ReLU):
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for fan_in, fan_out, stride in ((1, 8, 1), (8, 16, 2)):
        layers += [
            nn.Conv2d(fan_in, fan_out, 3, stride),
            *([nn.BatchNorm2d(fan_out)] if norm else []),
            activation(),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))


def build_pooled_cnn(norm=False):
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for fan_in, fan_out in ((1, 6), (6, 12)):
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), *([nn.GroupNorm(2, fan_out)] if norm else [])]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 10))


class Transpose(nn.Module):
    def forward(self, x):
        return x.mT


def build_text_cnn(vocabulary_size):
    """Predicts the character that follows a window of eight."""
    layers = nn.Embedding(vocabulary_size, 12), Transpose(), nn.Conv1d(12, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, vocabulary_size))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def build_residual_mlp(inputs, outputs, norm=nn.Identity):
    blocks = [Residual(norm(32), build_mlp(32, 48, 32, activation=nn.SiLU)) for _ in range(2)]
    return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))


def build_window_mlp(vocabulary_size, length):
    """Predicts the character that follows a window."""
    return nn.Sequential(
        nn.Embedding(vocabulary_size, 8),
        nn.Flatten(),
        build_mlp(8 * length, 64, vocabulary_size, activation=nn.Tanh),
    )


class Recurrent(nn.Module):
    """Reads a digit row by row or, given `vocabulary_size`, predicts each next character."""

    def __init__(self, cell, vocabulary_size=None):
        super().__init__()
        self.is_text = vocabulary_size is not None
        self.embed = nn.Embedding(vocabulary_size, 16) if self.is_text else nn.Unflatten(1, (8, 8))
        self.cell = cell(16 if self.is_text else 8, 32, batch_first=True)
        self.head = nn.Linear(32, vocabulary_size or 10)

    def forward(self, x):
        states = self.cell(self.embed(x))[0]
        return self.head(states if self.is_text else states[:, -1])


class Transformer(nn.Module):
    """One block, over a digit's rows or, given `vocabulary_size`, causally over characters."""

    def __init__(self, vocabulary_size=None, pre_norm=True):
        super().__init__()
        self.is_text = vocabulary_size is not None
        rows = nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32))
        self.embed = nn.Embedding(vocabulary_size, 32) if self.is_text else rows
        self.position = nn.Parameter(0.1 * torch.randn(8, 32))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=pre_norm)
        self.head = nn.Linear(32, vocabulary_size or 10)
        self.mask = nn.Transformer.generate_square_subsequent_mask(8) if self.is_text else None

    def forward(self, x):
        states = self.block(self.embed(x) + self.position, self.mask, is_causal=self.is_text)
        return self.head(states if self.is_text else states.mean(1))


class LanguageModel(nn.Module):
    """A causal pre-norm transformer with two blocks."""

    def __init__(self, vocabulary_size, length=16, width=32):
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, width)
        self.position = nn.Parameter(0.1 * torch.randn(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary_size))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, x):
        states = self.embed(x) + self.position
        for block in self.blocks:
            states = block(states, self.mask, is_causal=True)
        return self.head(states)
