"""Streams of outputs and targets, and a loop that feeds them to a rule."""

import pytest
import torch
from hypothesis import strategies as st

import torchcp_lite as cp


def longest_run(flags):
    return max(map(len, "".join(".x"[flag] for flag in flags.tolist()).split(".")))


#: The score, outputs and targets from small integers, and whether every truth can be missed.
STREAMS = {
    "Residual": (cp.Residual, lambda a, b: (a.float(), b.float()), False),
    "never exact": (cp.Residual, lambda a, b: (a.float(), b + 0.5), True),
    "CQR": (cp.CQR, lambda a, b: (torch.stack([-a, a], 1).float(), b - 1.0), False),
    "tails": (
        lambda: cp.CQR(symmetric=False),
        lambda a, b: (torch.stack([-a, a], 1).float(), b - 1.0),
        False,
    ),
    "LAC": (cp.LAC, lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b), True),
    "APS": (cp.APS, lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b), True),
    "include_last": (
        lambda: cp.APS(include_last=True),
        lambda a, b: (a[:, None] * torch.tensor([-1.0, 0, 2]), b),
        False,
    ),
    "MultiLabel": (
        cp.MultiLabel,
        lambda a, b: (a[:, None] * torch.tensor([-1.0, 2]) - 3, torch.stack([b > 0, b > 1], 1)),
        False,
    ),
}
stretches = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 25)), min_size=1, max_size=4
)

BOTH = pytest.mark.parametrize("kind", [cp.AdaptiveConformal, cp.QuantileTracker])


def run_stream(rule, outputs, targets, batch, delay=0):
    regions = []
    pairs = list(zip(outputs.split(batch), targets.split(batch), strict=True))
    for step, (output, _) in enumerate(pairs):
        regions.append(rule(output))
        if step >= delay:
            rule.update(*pairs[step - delay], region=regions[step - delay])
    return torch.cat(regions)
