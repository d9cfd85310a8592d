"""The risk-coverage curve of a classifier that may abstain, and the area under it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.logits import top_class, top_log_odds
from .._inputs.values import check_not_empty
from .._tasks.base import Measure, WrapperResult
from .._torch.tensors import ArrayLike, on_device_of
from .base import ExactMetric, share_among
from .drawing import plain_legend
from .forecasts import Forecasts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RiskCoverage(NamedTuple):
    """For each threshold on the top probability: the share of samples accepted, and their error.

    Args:
        coverage: The share of samples that is accepted.
        risk: The error among those.
        thresholds: The least top probability that is accepted.
    """

    coverage: Tensor
    risk: Tensor
    thresholds: Tensor


def _doubts(forecasts: Forecasts, preds: ArrayLike, target: ArrayLike) -> Tensor:
    """``(M, 2)``: the log-odds of the top class, and 1 where it is wrong."""
    data = forecasts.read(preds, target).pooled()
    pairs = [data.values.new_zeros(0, 2, dtype=torch.float64)]
    for values, labels, _ in data.blocks():
        if forecasts.from_logits:
            log_odds, top = top_log_odds(values), top_class(values)
        else:
            probs = values.double().clamp(0, 1)
            surest, top = (torch.cat([1 - probs, probs], 1) if data.sigmoid else probs).max(dim=1)
            log_odds = surest.logit()
        pairs.append(torch.stack([log_odds, (top != labels).double()], dim=1))
    return torch.cat(pairs)


def _steps(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct log-odds from the highest down, with the rows and the errors down to it."""
    log_odds, order = pairs[:, 0].sort(descending=True)
    distinct, sizes = log_odds.unique_consecutive(return_counts=True)
    rows = sizes.cumsum(dim=0)
    return distinct, rows, pairs[order, 1].cumsum(dim=0)[rows - 1]


class AURC(ExactMetric):
    """Area under the risk-coverage curve (AURC): the mean error of the k surest samples, over k.

    Lower is better: it rewards a model that is accurate, and unsure where it is wrong. Samples of
    equal confidence count as if in random order. It keeps two numbers for each sample.

    Args:
        from_logits: The predictions are logits, not probabilities.
        multilabel: Each prediction is a label of its own; they are pooled.
        ignore_index: A target value to leave out.
        kwargs: Passed on to ``torchmetrics.Metric``.
    """

    higher_is_better = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(
        self,
        *,
        from_logits: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        super().__init__(forecasts, None, **kwargs)
        self.forecasts = forecasts

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        return _doubts(self.forecasts, preds, target).flatten()

    def value(self, statistics: Tensor) -> Tensor:
        if len(statistics) == 0:
            return statistics.new_full((), torch.nan)
        _, rows, errors = _steps(statistics.reshape(-1, 2))
        sizes = rows.diff(prepend=rows.new_zeros(1))
        each = (errors.diff(prepend=errors.new_zeros(1)) / sizes).repeat_interleave(sizes)
        return (each.cumsum(dim=0) / torch.arange(1, len(each) + 1, device=each.device)).mean()


def aurc(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """:class:`AURC` of these samples.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The truth for each sample.
        options: The arguments of :class:`AURC`.

    Example:
        >>> aurc([0.9, 0.2, 0.6, 0.55], [1, 0, 0, 1])  # (0 + 0 + 1/3 + 1/4) / 4
        tensor(0.1458)
    """
    return AURC(**options)._once(preds, target)


def risk_coverage_curve(preds: ArrayLike, target: ArrayLike, **options: Any) -> RiskCoverage:
    """A point for each distinct confidence, from the surest down. Options are :class:`AURC`'s.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The truth for each sample.
        options: The arguments of :class:`AURC`.
    """
    pairs = _doubts(Forecasts(**options), preds, target)
    check_not_empty(len(pairs))
    log_odds, rows, errors = _steps(pairs)
    columns = (rows.double() / len(pairs), errors / rows, log_odds.sigmoid())
    return RiskCoverage(*(on_device_of(preds, column) for column in columns))


def draw_risk_coverage(
    ax: "Axes",
    curves: dict[str, tuple[Tensor, Tensor]],
    alpha: float | None,
    point: tuple[float, float] | None = None,
) -> "Axes":
    """Each named (coverage, risk), the limit ``alpha``, and the ``point`` that a rule reached."""
    entries: list[tuple[Any, str]] = [
        (ax.plot(coverage.cpu(), risk.cpu())[0], name) for name, (coverage, risk) in curves.items()
    ]
    # The first few rows swing between 0 and 1, and must not set the scale.
    top = max(float(risk[coverage >= 0.02].max()) for coverage, risk in curves.values())
    if alpha is not None:
        line = ax.axhline(alpha, linestyle="--", color="0.4", linewidth=1)
        entries.append((line, f"at most {alpha:g}"))
    if point is not None:
        entries.append((ax.scatter(*point, color="C3", zorder=3), f"accepts {point[0]:.1%}"))
    plain_legend(ax, entries)
    ax.set(xlim=(0, 1), ylim=(0, 1.15 * max(top, alpha or 0) or 0.01))
    ax.set(xlabel="share of samples accepted (coverage)", ylabel="error among them (risk)")
    return ax


_BINS, _BINS_IN_A_UNIT = 1024, 64  # of asinh(log-odds), for a curve from sums of a fixed size


def selective_measures(
    alpha: float, judged: Callable[[WrapperResult, Tensor], tuple[Tensor, Tensor]]
) -> dict[str, Measure]:
    """Give the share that is accepted, its error, and the risk-coverage curve.

    ``judged`` gives each sample's confidence in log-odds, and whether its top class is wrong.
    """

    def share(answer: WrapperResult, target: Tensor) -> Tensor:
        return share_among(answer["accepted"], torch.ones_like(answer["accepted"]))

    def error(answer: WrapperResult, target: Tensor) -> Tensor:
        return share_among(judged(answer, target)[1], answer["accepted"].cpu())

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
