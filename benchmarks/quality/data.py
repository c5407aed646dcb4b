"""Inputs and targets, from scikit-learn and from the text of Python's standard library."""

import inspect
from functools import cache, partial
from importlib import import_module

import torch
from sklearn import datasets

VOCABULARY_SIZE = 96


def standardize(values):
    return (values - values.mean(0)) / values.std(0)


@cache
def load_table(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return torch.tensor(x).float(), torch.tensor(y)


@cache
def load_classes(name):
    x, y = load_table(name)
    return x / 16 if name == "digits" else standardize(x), y


@cache
def load_diabetes(raw=False):
    x, y = load_table("diabetes")
    y = y.float()[:, None]
    return standardize(x), y if raw else standardize(y)


@cache
def load_pixels(scale=1.0):
    x = load_classes("digits")[0] * scale
    return x, x


@cache
def load_radius():
    """A tumour's mean radius, from its other measurements."""
    x = load_classes("breast_cancer")[0]
    return x[:, 1:], x[:, :1]


@cache
def load_photo():
    """A pixel's colour, from Fourier features of its position."""
    image = torch.tensor(datasets.load_sample_image("flower.jpg")[::10, ::10].copy()) / 255
    positions = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in image.shape[:2]))
    angles = torch.cat([positions * 2**octave for octave in range(4)], 1)
    return torch.cat([angles.sin(), angles.cos()], 1), image.reshape(-1, 3)


@cache
def load_friedman():
    x, y = datasets.make_friedman1(1000, noise=0.5, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y).float()[:, None]


@cache
def load_moons():
    x, y = datasets.make_moons(1000, noise=0.15, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y)


@cache
def load_clusters():
    """Five classes in 20 dimensions, with some labels wrong."""
    x, y = datasets.make_classification(2000, n_informative=10, n_classes=5, flip_y=0.03, random_state=0)
    return standardize(torch.tensor(x).float()), torch.tensor(y)


@cache
def load_circles():
    x, y = datasets.make_circles(1000, noise=0.08, factor=0.5, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y)


@cache
def load_impedance(scale=1.0):
    """Friedman's second problem. Its targets are in the hundreds."""
    x, y = (torch.tensor(each).float() for each in datasets.make_friedman2(1000, noise=10, random_state=0))
    return standardize(x), scale * y[:, None]


@cache
def load_patches():
    """Noisy grey patches of a photograph, and the clean ones."""
    grey = torch.tensor(datasets.load_sample_image("china.jpg").mean(2)).float() / 255
    clean = grey.unfold(0, 8, 12).unfold(1, 8, 12).reshape(-1, 64)
    return clean + 0.1 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)), clean


@cache
def load_lower_half():
    """A digit's lower half, from its upper half."""
    return load_classes("digits")[0].split(32, 1)


def split_windows(words, last_only=False, length=8, character_count=40_000):
    """Windows of `length` characters, and the characters that follow."""
    characters = " ".join(words.split())[:character_count]
    rows = torch.tensor([min(ord(character) - 32, VOCABULARY_SIZE - 1) for character in characters]).unfold(
        0, length + 1, 1
    )
    return rows[:, :-1], rows[:, -1] if last_only else rows[:, 1:]


@cache
def load_descriptions(last_only=False):
    """The data sets' descriptions."""
    names = ("digits", "wine", "breast_cancer", "diabetes", "iris", "linnerud")
    return split_windows(" ".join(getattr(datasets, f"load_{name}")().DESCR for name in names), last_only)


@cache
def load_prose():
    return split_windows(import_module("pydoc_data.topics").topics["specialnames"])


@cache
def load_source(module="argparse", last_only=False):
    return split_windows(inspect.getsource(import_module(module)), last_only)


@cache
def load_long_source():
    """Windows of 16 characters from 200,000 characters of Python source."""
    words = " ".join(inspect.getsource(import_module(name)) for name in ("inspect", "typing", "doctest"))
    return split_windows(words, length=16, character_count=200_000)


@cache
def load_blobs():
    """Eight overlapping Gaussian classes in 12 dimensions, not standardized."""
    x, y = datasets.make_blobs(1500, 12, centers=8, cluster_std=6.0, random_state=1)
    return torch.tensor(x).float(), torch.tensor(y)


@cache
def load_quantiles():
    """Three concentric classes in 6 dimensions."""
    x, y = datasets.make_gaussian_quantiles(n_samples=1500, n_features=6, random_state=1)
    return torch.tensor(x).float(), torch.tensor(y)


@cache
def load_hastie():
    x, y = datasets.make_hastie_10_2(2000, random_state=1)
    return torch.tensor(x).float(), torch.tensor(y > 0).long()


@cache
def load_topics():
    """Word counts, each with several of six labels."""
    x, y = datasets.make_multilabel_classification(1500, 40, n_classes=6, random_state=1)
    return torch.tensor(x).float(), torch.tensor(y).float()


@cache
def load_swiss_roll():
    """The position along a spiral, from the coordinates of a point."""
    x, y = datasets.make_swiss_roll(1500, noise=0.3, random_state=1)
    return standardize(torch.tensor(x).float()), torch.tensor(y).float()[:, None]


@cache
def load_phase():
    """Friedman's third problem, with standardized targets."""
    x, y = datasets.make_friedman3(1500, noise=0.05, random_state=1)
    return standardize(torch.tensor(x).float()), standardize(torch.tensor(y).float()[:, None])


@cache
def load_linear_system():
    """Three noisy linear targets of 24 inputs. The targets are in the hundreds."""
    x, y = datasets.make_regression(1500, 24, n_targets=3, noise=20, random_state=1)
    return torch.tensor(x).float(), torch.tensor(y).float()


@cache
def load_shifted_digits():
    """Digits with noise, each rolled by up to one pixel along both axes."""
    x, y = load_classes("digits")
    generator = torch.Generator().manual_seed(1)
    shifts = torch.randint(-1, 2, (len(x), 2), generator=generator).tolist()
    rolled = [image.view(8, 8).roll(shift, (0, 1)) for image, shift in zip(x, shifts, strict=True)]
    return torch.stack(rolled).flatten(1) + 0.1 * torch.randn(x.shape, generator=generator), y


load_digits = partial(load_classes, "digits")
load_cancer = partial(load_classes, "breast_cancer")
load_wine = partial(load_classes, "wine")
load_raw_digits = partial(load_table, "digits")
load_raw_iris = partial(load_table, "iris")
load_raw_diabetes = partial(load_diabetes, raw=True)
