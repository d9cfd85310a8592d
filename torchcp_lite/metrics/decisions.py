"""What a test logs and draws of the rules that answer yes or no."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._inputs.targets import class_labels
from .._tasks.base import Measure, WrapperResult
from .selective import draw_risk_coverage

_BINS, _BINS_IN_A_UNIT = 1024, 64  # of asinh(log-odds), for a curve from sums of a fixed size


def _share(events: Tensor, among: Tensor) -> Tensor:
    return torch.stack([(events & among).sum(), among.sum()]).double()


def selective_measures(
    alpha: float, judged: Callable[[WrapperResult, Tensor], tuple[Tensor, Tensor]]
) -> dict[str, Measure]:
    """Give the share that is accepted, its error, and the risk-coverage curve.

    ``judged`` gives each sample's confidence in log-odds, and whether its top class is wrong.
    """

    def share(answer: WrapperResult, target: Tensor) -> Tensor:
        return _share(answer["accepted"], torch.ones_like(answer["accepted"]))

    def error(answer: WrapperResult, target: Tensor) -> Tensor:
        return _share(judged(answer, target)[1], answer["accepted"].cpu())

    def curve(answer: WrapperResult, target: Tensor) -> Tensor:
        (log_odds, errors), accepted = judged(answer, target), answer["accepted"].cpu()
        cell = (_BINS // 2 - _BINS_IN_A_UNIT * log_odds.asinh()).long().clamp(0, _BINS - 1)
        masks = (torch.ones_like(errors), errors, accepted, errors & accepted)
        return torch.stack([cell[mask].bincount(minlength=_BINS) for mask in masks]).double()

    def draw(ax: Any, sums: Tensor) -> None:
        rows, errors, accepted, accepted_errors = sums[:, sums[0] > 0].cumsum(dim=1)
        point = (
            float(accepted[-1] / rows[-1]),
            float(accepted_errors[-1] / accepted[-1].clamp(min=1)),
        )
        draw_risk_coverage(ax, {"model": (rows / rows[-1], errors / rows)}, alpha, point)

    return {
        "accepted_share": Measure(share),
        "accepted_error": Measure(error),
        "risk_coverage": Measure(curve, None, draw),
    }


def operating_point_measures() -> dict[str, Measure]:
    """The share that is flagged and the three rates, with the labels pooled."""
    parts = {
        "flagged_share": lambda flagged, positive: (flagged, torch.ones_like(flagged)),
        "precision": lambda flagged, positive: (positive, flagged),
        "recall": lambda flagged, positive: (flagged, positive),
        "false_positive_rate": lambda flagged, positive: (flagged, ~positive),
    }

    def measure(masks: Any) -> Measure:
        def sums(answer: WrapperResult, target: Tensor) -> Tensor:
            positive = class_labels(target, answer["flagged"], multilabel=True) != 0
            return _share(*masks(answer["flagged"], positive))

        return Measure(sums)

    return {name: measure(masks) for name, masks in parts.items()}
