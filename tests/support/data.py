"""Simulated data whose true distribution is known, and data sets that hold it."""

import math
import os
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

#: Any value must pass; another one shows which tests rest on luck.
SEED = int(os.environ.get("TEST_SEED", "0"))


def seeded(seed):
    return torch.Generator().manual_seed(seed + 1_000_003 * SEED)


def calibrated_logits(n, classes=10, spread=3.0, seed=0):
    """Labels are drawn from the logits' own softmax; one class means a single logit."""
    generator = seeded(seed)
    logits = spread * torch.randn(n, classes, generator=generator)
    if classes == 1:
        return logits[:, 0], torch.bernoulli(logits[:, 0].sigmoid(), generator=generator).long()
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def dense_logits(n, classes=4, size=(6, 5), seed=0):
    logits, labels = calibrated_logits(n * math.prod(size), classes, seed=seed)
    return logits.reshape(n, *size, classes).movedim(-1, 1), labels.reshape(n, *size)


def multilabel_logits(n, labels=5, seed=0):
    logits, target = calibrated_logits(n * labels, 1, seed=seed)
    return logits.reshape(n, labels), target.reshape(n, labels)


def noisy_line(n, seed=0):
    """x, the mean, the noise's standard deviation (which grows with x[:, 0]) and y."""
    generator = seeded(seed)
    x = torch.rand(n, 3, generator=generator)
    mean, std = 2 * x[:, 1] - x[:, 2], 0.1 + x[:, 0]
    return x, mean, std, mean + std * torch.randn(n, generator=generator)


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def disturbed(output):
    """As another batch size or runtime rounds it: by a few epsilons of the largest numbers."""
    size = output.nan_to_num(0, 0, 0).abs().max()
    return output + 4e-7 * size * (2 * torch.rand_like(output) - 1)


def points(n, seed):
    return noisy_line(n, seed)[1::2]


def quantiles(n, seed):
    _, mean, std, y = noisy_line(n, seed)
    return torch.stack([mean - std, mean + 2 * std], -1), y


def spreads(n, seed):
    _, mean, std, y = noisy_line(n, seed)
    return torch.stack([mean, std], -1), y


def class_rows(n, seed):
    generator = seeded(seed)
    y = torch.randint(3, (n,), generator=generator)
    return torch.randn(n, 4, generator=generator) + 1.5 * nn.functional.one_hot(y, 4), y


def line_rows(n, seed):
    x, _, _, y = noisy_line(n, seed)
    return x, y


def skewed(*shape):
    prediction = torch.rand(shape)
    return prediction, prediction + torch.empty(shape).exponential_() - 0.3


def with_gaps(n):
    output, y = skewed(n, 3)
    return output, (y * torch.tensor([1, 2, 4])).masked_fill(
        torch.rand(n, 3) < torch.tensor([0, 0.3, 0.6]), math.nan
    )


def half_empty(n, seed, labels=4):
    logits, target = multilabel_logits(n, labels, seed)
    return logits, target * (torch.arange(n) % 2)[:, None]


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def binary_rows(n, seed):
    x, y = line_rows(n, seed)
    return x, (y > 0.5).float()


def gaussian_classes(n, priors, model_priors=(0.85, 0.1, 0.05)):
    labels = torch.multinomial(torch.tensor(priors), n, replacement=True)
    x = torch.randn(n, 1) + 1.5 * labels[:, None]
    return torch.tensor(model_priors).log() - (x - 1.5 * torch.arange(3)) ** 2 / 2, labels


class Counted(TensorDataset):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return super().__getitem__(index)


def depth_with_holes(n):
    truth = 5.5 + 0.1 * torch.randn(n, 8, 8)
    return torch.full_like(truth, 5.5), truth * (torch.rand(n, 8, 8) > 0.3)


class Augmented(Dataset):
    def __init__(self, data, chance=0.5):
        self.data, self.chance = data, chance

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x.flip(0) if random.random() < self.chance else x, y


def masked_logits(n, classes, mask=-math.inf, seed=0):
    """Each row has two or three possible classes, and its label is one of them."""
    logits = calibrated_logits(n, classes, 1.0, seed)[0]
    impossible = torch.arange(classes) >= 2 + torch.arange(n)[:, None] % 2
    logits = logits.masked_fill(impossible, mask)
    return (
        logits,
        torch.multinomial(logits.softmax(1), 1, generator=seeded(seed + 99))[:, 0],
        impossible,
    )
