"""Samples without a truth, which no region can miss, and which so dilute the risk of the others."""

from dataclasses import replace

import torch

from ..._errors import NoSamplesError, warn
from ..._inputs.samples import SampleStatistics

#: Past this share of empty samples, the others may lose three times as much as alpha says.
_MOST_EMPTY_SHARE = 2 / 3


def without_empty_samples(
    statistics: SampleStatistics, n_needed: int, has_own_loss: bool
) -> SampleStatistics:
    """Drop the empty samples, and raise if that is what leaves fewer than ``n_needed``."""
    kept = statistics.where(~statistics["empty"].cpu())
    if len(kept) < n_needed <= len(statistics):
        raise NoSamplesError(
            f"Only {len(kept)} of the {len(statistics)} calibration samples have a "
            f"truth (a positive label, or a target that is not ignored); {n_needed} are "
            "needed. Give more such samples, or pass skip_empty=False to average over all "
            "samples."
        )
    if not has_own_loss:  # under a built-in loss, empty samples have no steps to drop
        return kept
    steps = statistics.entries
    assert steps is not None
    return replace(kept, entries=steps.where(torch.isin(steps.index, kept.index)))


def warn_if_mostly_empty(statistics: SampleStatistics) -> None:
    """Warn if most samples are empty and have no loss, whatever the region."""
    never_loses = statistics["empty"] & (statistics["first_loss"] == 0)
    share = float(never_loses.double().mean())
    if share > _MOST_EMPTY_SHARE:
        warn(
            f"{share:.0%} of the calibration samples have no positive label, or only ignored "
            "targets, and your loss is 0 for them whatever the region. Pass skip_empty=True to "
            "bound it over the other samples, or skip_empty=False if they are meant to count."
        )
