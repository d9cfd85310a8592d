"""Empty samples: those without a truth, such as a mask with no positive pixel.

No region can miss them, so they lower the mean loss and let the other samples lose more than alpha.
"""

from dataclasses import replace

import torch

from ..._errors import NoSamplesError, warn
from ..._inputs.samples import SampleStatistics

#: Past this share of empty samples, the others may lose three times as much as alpha says.
_MOST_EMPTY_SHARE = 2 / 3


def without_empty_samples(
    statistics: SampleStatistics, n_needed: int, has_own_loss: bool
) -> SampleStatistics:
    """Drop the empty samples. Raise if there were ``n_needed`` samples, and now are fewer."""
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
    steps = statistics.entries  # the steps of all samples' losses, which ``where`` has left alone
    assert steps is not None
    return replace(kept, entries=steps.where(torch.isin(steps.index, kept.index)))


def warn_if_mostly_empty(statistics: SampleStatistics) -> None:
    """Warn if most samples are empty and have no loss, whatever the region."""
    # "first_loss" is the loss at a threshold of -inf, which is the highest that a sample has.
    never_loses = statistics["empty"] & (statistics["first_loss"] == 0)
    share = float(never_loses.double().mean())
    if share > _MOST_EMPTY_SHARE:
        warn(
            f"{share:.0%} of the calibration samples have no positive label, or only ignored "
            "targets, and your loss is 0 for them whatever the region. Pass skip_empty=True to "
            "bound it over the other samples, or skip_empty=False if they are meant to count."
        )
