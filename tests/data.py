"""Simulated data whose true distribution is known, and bounds from theory."""

import json
import math
import os

import torch
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

#: Statistical tests allow this many standard errors on each side.
SIGMAS = 4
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


def covered(region, target):
    """Written apart from the package's metrics: whether each row's truth is in its region."""
    if region.dtype != torch.bool:
        target = target.reshape(region.shape[:-1])
        return (region[..., 0] <= target) & (target <= region[..., 1])
    if region.shape == target.shape:
        return (region | (target == 0)).all(1)
    return region[torch.arange(len(target)), target]


def assert_coverage(hits, calibration_rows, alpha=0.1):
    """One calibration's coverage on fresh rows follows a beta-binomial law."""
    rank = math.ceil((calibration_rows + 1) * (1 - alpha) - 1e-9)
    law = stats.betabinom(hits.numel(), rank, calibration_rows + 1 - rank)
    low, high = law.ppf([1e-4, 1 - 1e-4])
    assert low <= int(hits.sum()) <= high, f"coverage {hits.float().mean():.4f}"


def assert_mean_between(values, low, high, sigmas=SIGMAS):
    values = torch.as_tensor(values, dtype=torch.float64)
    slack = sigmas * values.std() / math.sqrt(len(values))
    assert low - slack <= values.mean() <= high + slack, f"{values.mean():.4f} ± {slack:.4f}"


def assert_same_state(first, second, **tolerance):
    """Of two modules, state dicts or dicts of those. Checksums differ where last bits may."""
    first, second = (s if isinstance(s, dict) else s.state_dict() for s in (first, second))
    assert first.keys() == second.keys()
    for key, value in first.items():
        if isinstance(value, dict):
            assert_same_state(value, second[key], **tolerance)
        elif tolerance and key.endswith("header"):
            ours, theirs = (json.loads(bytes(state[key].tolist())) for state in (first, second))
            assert ours | {"checksum": None} == theirs | {"checksum": None}
        else:
            torch.testing.assert_close(value, second[key], **(tolerance or {"rtol": 0, "atol": 0}))


def disturbed(output):
    """As another batch size or runtime rounds it: by a few epsilons of the largest numbers."""
    size = output.nan_to_num(0, 0, 0).abs().max()
    return output + 4e-7 * size * (2 * torch.rand_like(output) - 1)
