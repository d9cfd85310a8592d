"""The risk-coverage curve of a classifier that may abstain, and the area under it.

Here *coverage* is the share of samples that is accepted, and *risk* is the error rate among them.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.logits import top_class, top_log_odds
from .._inputs.values import check_not_empty
from .._tasks.base import Measure, WrapperResult
from .._torch.tensors import ArrayLike, on_device_of
from .base import ExactMetric, share_among
from .drawing import LIMIT_LINE, LegendEntry, plain_legend
from .forecasts import Forecasts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


#: The curve that a test epoch draws must come from sums of a fixed size, so the samples are counted
#: in bins of asinh(log-odds). The bins are centred on 0, and each is 1 / ``_BINS_PER_UNIT`` wide.
_N_BINS = 1024
_BINS_PER_UNIT = 64
#: Below this coverage the risk swings between 0 and 1, and must not set a figure's scale.
_STEADY_COVERAGE = 0.02


class RiskCoverage(NamedTuple):
    """The result of ``risk_coverage_curve``, with one entry for each confidence threshold.

    Args:
        coverage: The share of samples that is accepted. This is not the coverage of prediction
            sets.
        risk: The error rate among the accepted samples.
        thresholds: The least top probability that is accepted.
    """

    coverage: Tensor
    risk: Tensor
    thresholds: Tensor


class AURC(ExactMetric):
    """Area under the risk-coverage curve (AURC): whether errors have low confidence.

    It takes probabilities of shape ``(N, K, ...)`` or ``(N,)``. It is the error rate of the k most
    confident samples, averaged over k from 1 to N, so lower is better. Samples of equal confidence
    count as if in random order. It keeps two numbers per sample in memory.

    In this name, "coverage" means the share of samples that is accepted, and "risk" means their
    error rate.

    Args:
        from_logits: The predictions are logits, not probabilities.
        multilabel: True for independent yes-or-no labels. They are pooled.
        ignore_index: A target value to leave out.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(
        self,
        *,
        from_logits: bool = False,
        multilabel: bool = False,
        ignore_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        forecasts = Forecasts(from_logits, multilabel, ignore_index)
        super().__init__(settings=forecasts, shape=None, **kwargs)
        self.forecasts = forecasts

    def statistics(self, preds: ArrayLike, target: ArrayLike) -> Tensor:
        return _log_odds_and_errors(self.forecasts, preds, target).flatten()

    def value(self, statistics: Tensor) -> Tensor:
        if len(statistics) == 0:
            return statistics.new_full((), torch.nan)
        _, n_accepted, n_errors = _counts_by_threshold(statistics.reshape(-1, 2))
        # Samples of equal confidence share their errors evenly, as on average in a random order.
        tie_sizes = n_accepted.diff(prepend=n_accepted.new_zeros(1))
        tie_errors = n_errors.diff(prepend=n_errors.new_zeros(1))
        errors = (tie_errors / tie_sizes).repeat_interleave(tie_sizes)
        risks = errors.cumsum(dim=0) / torch.arange(1, len(errors) + 1, device=errors.device)
        return risks.mean()


def aurc(preds: ArrayLike, target: ArrayLike, **options: Any) -> Tensor:
    """Compute :class:`AURC` in one call.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        **options: The arguments of :class:`AURC`.

    Example:
        >>> aurc([0.9, 0.2, 0.6, 0.55], [1, 0, 0, 1])  # (0 + 0 + 1/3 + 1/4) / 4
        tensor(0.1458)
    """
    return AURC(**options)._evaluate_once(preds, target)


def risk_coverage_curve(preds: ArrayLike, target: ArrayLike, **options: Any) -> RiskCoverage:
    """Compute the error rate of the accepted samples against the share that is accepted.

    The curve has one point for each distinct confidence, from the highest down.

    Args:
        preds: Probabilities: ``(N, K, ...)``, or ``(N,)`` for the positive class.
        target: The true label or value of each sample.
        **options: ``from_logits``, ``multilabel`` and ``ignore_index``, as for :class:`AURC`.
    """
    pairs = _log_odds_and_errors(Forecasts(**options), preds, target)
    check_not_empty(len(pairs))
    log_odds, n_accepted, n_errors = _counts_by_threshold(pairs)
    return RiskCoverage(
        coverage=on_device_of(preds, n_accepted.double() / len(pairs)),
        risk=on_device_of(preds, n_errors / n_accepted),
        thresholds=on_device_of(preds, log_odds.sigmoid()),
    )


def _log_odds_and_errors(forecasts: Forecasts, preds: ArrayLike, target: ArrayLike) -> Tensor:
    """Give ``(M, 2)`` pairs: the log-odds of the top class, and 1 if it is wrong or else 0."""
    data = forecasts.read(preds, target).pooled()
    pairs = [data.values.new_zeros(0, 2, dtype=torch.float64)]
    for block in data.blocks():
        if forecasts.from_logits:
            log_odds = top_log_odds(block.values)
            top = top_class(block.values)
        else:
            probs = block.values.double().clamp(0, 1)
            if data.sigmoid:
                probs = torch.cat([1 - probs, probs], dim=1)
            top_prob, top = probs.max(dim=1)
            log_odds = top_prob.logit()
        is_wrong = top != block.labels
        pairs.append(torch.stack([log_odds, is_wrong.double()], dim=1))
    return torch.cat(pairs)


def _counts_by_threshold(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Try each distinct log-odds of :func:`_log_odds_and_errors` as a threshold, highest first.

    Give those thresholds, how many samples each accepts, and how many errors are among them.
    """
    log_odds, order = pairs[:, 0].sort(descending=True)
    thresholds, tie_sizes = log_odds.unique_consecutive(return_counts=True)
    n_accepted = tie_sizes.cumsum(dim=0)
    errors_so_far = pairs[order, 1].cumsum(dim=0)
    return thresholds, n_accepted, errors_so_far[n_accepted - 1]


def selective_measures(
    alpha: float, judged: Callable[[WrapperResult, Tensor], tuple[Tensor, Tensor]]
) -> dict[str, Measure]:
    """Give the share that is accepted, its error, and the risk-coverage curve.

    ``judged`` gives each sample's confidence in log-odds, and whether its top class is wrong, both
    on the CPU.
    """

    def accepted_share(result: WrapperResult, target: Tensor) -> Tensor:
        accepted = result["accepted"]
        return share_among(accepted, among=torch.ones_like(accepted))

    def accepted_error(result: WrapperResult, target: Tensor) -> Tensor:
        _, is_wrong = judged(result, target)
        return share_among(is_wrong, among=result["accepted"].cpu())

    def bin_counts(result: WrapperResult, target: Tensor) -> Tensor:
        """Count in each bin, surest first: samples, errors, accepted samples, accepted errors."""
        log_odds, is_wrong = judged(result, target)
        accepted = result["accepted"].cpu()
        # The minus sign puts the surest samples into the first bins.
        bins = (_N_BINS // 2 - _BINS_PER_UNIT * log_odds.asinh()).long().clamp(0, _N_BINS - 1)
        masks = (torch.ones_like(is_wrong), is_wrong, accepted, is_wrong & accepted)
        return torch.stack([bins[mask].bincount(minlength=_N_BINS) for mask in masks]).double()

    def draw(ax: Any, counts: Tensor) -> None:
        has_samples = counts[0] > 0
        # Running totals from the surest bin on, so the last entry of each is that of all samples.
        n_samples, n_errors, n_accepted, n_accepted_errors = counts[:, has_samples].cumsum(dim=1)
        curve = (n_samples / n_samples[-1], n_errors / n_samples)
        rule_coverage = float(n_accepted[-1] / n_samples[-1])
        rule_risk = float(n_accepted_errors[-1] / n_accepted[-1].clamp(min=1))
        draw_risk_coverage(ax, {"model": curve}, alpha, point=(rule_coverage, rule_risk))

    return {
        "accepted_share": Measure(accepted_share),
        "accepted_error": Measure(accepted_error),
        "risk_coverage": Measure(bin_counts, value=None, draw=draw),
    }


def draw_risk_coverage(
    ax: "Axes",
    curves: dict[str, tuple[Tensor, Tensor]],
    alpha: float | None,
    point: tuple[float, float] | None = None,
) -> "Axes":
    """Draw a line for each of ``curves``, which holds (coverages, risks) by name.

    ``alpha`` is a limit on the risk, and ``point`` the (coverage, risk) that a rule reached.
    """
    legend: list[LegendEntry] = []
    for name, (coverage, risk) in curves.items():
        (line,) = ax.plot(coverage.cpu(), risk.cpu())
        legend.append((line, name))
    highest = max(
        float(risk[coverage >= _STEADY_COVERAGE].max()) for coverage, risk in curves.values()
    )
    if alpha is not None:
        legend.append((ax.axhline(alpha, **LIMIT_LINE), f"at most {alpha:g}"))
        highest = max(highest, alpha)
    if point is not None:
        rule_coverage, rule_risk = point
        dot = ax.scatter(rule_coverage, rule_risk, color="C3", zorder=3)
        legend.append((dot, f"accepts {rule_coverage:.1%}"))
    plain_legend(ax, legend)
    top = 1.15 * highest
    if top == 0:  # a model without errors
        top = 0.01
    ax.set(xlim=(0, 1), ylim=(0, top))
    ax.set(xlabel="share of samples accepted", ylabel="error among them (risk)")
    return ax
