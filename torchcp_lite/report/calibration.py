"""Does my model need calibrating?"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._inputs.arguments import check_integer, check_rate
from .._inputs.class_names import check_names
from .._inputs.logit_checks import check_not_probabilities
from .._inputs.values import check_not_empty
from .._math.isotonic import pool, tally
from .._tasks.candidates import classification
from .._tasks.labelled import Labelled
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics import brier_score, log_loss
from ..metrics.curve import Curve, draw_curves
from ..metrics.drawing import new_axes
from ..metrics.forecasts import Forecasts, bin_sums, equal_width_edges

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIMULATIONS = 1999
_MOST_BINS = 1000  # each costs the simulation 1 MB
_SLICES = 32  # of each bin; rows within a slice are simulated as one binomial
_MOST_GROUPS = 256  # more rows than this are resampled in groups


@dataclass(frozen=True)
class SplitReport:
    """The findings on one split. ``brier = reliability − resolution + uncertainty``, exactly.

    Args:
        rows: The number of samples.
        mean_prediction: The mean probability of the positive class or the top label.
        observed_rate: How often that was the truth.
        ece: The expected calibration error.
        ece_if_calibrated: The one that chance alone would give a calibrated model.
        p_value: How often chance alone gives one as large as ``ece``.
        brier: The Brier score.
        reliability: What miscalibration adds to the Brier score.
        resolution: What the model's skill takes off it.
        uncertainty: The Brier score of always predicting the base rate.
        log_loss: The log loss.
        miscalibrated: Whether ``ece`` is more than chance explains.
        verdict: The same in words.
    """

    rows: int
    mean_prediction: float
    observed_rate: float
    ece: float
    #: The mean ECE of a perfectly calibrated model that made these same predictions.
    ece_if_calibrated: float
    #: The chance that such a model would show an ECE this large.
    p_value: float
    brier: float
    reliability: float
    resolution: float
    uncertainty: float
    log_loss: float
    miscalibrated: bool
    verdict: str


@dataclass(frozen=True)
class CalibrationReport:
    """The result of ``calibration_report``. Print it, or index it by a split's name.

    Args:
        splits: A ``SplitReport`` for each name. ``calibration_report`` builds this object for you.
        curves: Each split's calibration curve.
        false_alarm_rate: How often a calibrated model is called miscalibrated.
    """

    splits: dict[str, SplitReport]
    curves: dict[str, Curve]
    false_alarm_rate: float

    def __getitem__(self, split: str) -> SplitReport:
        return self.splits[split]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain values, by split."""
        return {name: asdict(split) for name, split in self.splits.items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The reliability diagram of every split.

        Args:
            ax: The matplotlib axes to draw on. By default it makes a new figure.
        """
        ax = new_axes(ax, (5.5, 5))
        draw_curves(ax, self.curves)
        return ax

    def __repr__(self) -> str:
        findings = self.to_dict()
        width = max(10, *(len(name) + 2 for name in findings))
        lines = [" " * 18 + "".join(f"{name:>{width}}" for name in findings)]
        for key in list(next(iter(findings.values())))[:-2]:
            form = f">{width}," if key == "rows" else f">{width}.4f"
            label = "  " * (key in ("reliability", "resolution", "uncertainty"))
            label += "samples" if key == "rows" else key.replace("_", " ")
            lines.append(f"{label:<18}" + "".join(format(s[key], form) for s in findings.values()))
        verdicts = [f"{name}: {split.verdict}" for name, split in self.splits.items()]
        percent = 100 * self.false_alarm_rate
        note = f"By chance, this test flags a calibrated model {percent:g}% of the time."
        return "\n".join([*lines, "", *verdicts, note])


def calibration_report(
    splits: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    *,
    n_bins: int = 15,
    false_alarm_rate: float = 0.05,
    from_logits: bool = False,
    multilabel: bool = False,
    ignore_index: int | None = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    **named: tuple[ArrayLike, ArrayLike],
) -> CalibrationReport:
    """Compare each split's calibration error with what sampling noise alone would give.

    The noise is found by drawing labels from the model's own probabilities. The pixels or labels
    of one sample often err together, so for those it is also found by resampling whole samples, and
    the larger counts; that takes a few dozen samples to show anything. The Brier score is taken
    apart by isotonic regression, which needs no bins (Dimitriadis, Gneiting and Jordan, 2021).

    Trust held-out splits: a model looks different on its training samples.

    Args:
        splits: ``{"test": (probabilities, labels), ...}``; or pass them by name.
        n_bins: For the ECE, which is about the positive class or the top label.
        false_alarm_rate: How often a calibrated model is called miscalibrated, for each split.
        from_logits: The predictions are logits, or the decision values of an SVM.
        multilabel: Each prediction is a label of its own; they are pooled.
        ignore_index: A target value to leave out.
        class_names: In the order of the columns. Labels may then be these names.
        seed: For the simulation.
        named: More splits, such as ``validation=(probabilities, labels)``.

    Example:
        >>> calibration_report(test=([0.9] * 200, [1, 0] * 100))["test"].miscalibrated
        True
    """
    if splits is not None and not isinstance(splits, Mapping):
        raise TypeError("Name each split, as in calibration_report(test=(probabilities, labels)).")
    given = {str(name): pair for name, pair in {**(splits or {}), **named}.items()}
    if not given or not all(isinstance(p, tuple | list) and len(p) == 2 for p in given.values()):
        raise TypeError("Expected one or more splits, each a pair (probabilities, labels).")
    level, n_bins = (
        check_rate(false_alarm_rate, "false_alarm_rate"),
        check_integer(n_bins, "n_bins", 1, _MOST_BINS),
    )
    if level < 1 / (_SIMULATIONS + 1):
        raise ValueError(
            f"false_alarm_rate must be at least {1 / (_SIMULATIONS + 1)}, got {level}."
        )
    forecasts = Forecasts(from_logits, multilabel, ignore_index)
    task, names, found = classification(multilabel), check_names(class_names), {}
    for name, (prediction, target) in given.items():
        task.check_names(names, output := as_tensor(prediction, "prediction"))
        labels = task.from_names(target, names, output)
        found[name] = _examine(forecasts, prediction, labels, n_bins, level, seed)
    return CalibrationReport(
        {name: split for name, (split, _) in found.items()},
        {name: curve for name, (_, curve) in found.items()},
        level,
    )


def _examine(
    forecasts: Forecasts,
    prediction: ArrayLike,
    target: ArrayLike,
    n_bins: int,
    level: float,
    seed: int,
) -> tuple[SplitReport, Curve]:
    data = forecasts.read(prediction, target).pooled()
    if forecasts.from_logits and data.sigmoid:
        check_not_probabilities(data.values)
    stated, outcomes = forecasts.all_pairs(data)
    check_not_empty(len(stated))
    slices = bin_sums(stated[:, None], outcomes[:, None], equal_width_edges(n_bins * _SLICES))
    slices = slices.reshape(3, n_bins, _SLICES).cpu()
    sums, n = slices.sum(dim=-1), len(stated)
    ece, noise = float((sums[1] - sums[2]).abs().sum()) / n, _simulated_ece(slices, seed)
    if data.values.shape[2] > 1:
        noise = np.maximum(
            np.sort(noise), np.sort(_resampled_ece(forecasts, data, n_bins, seed)) / n
        )
    p_value = (1 + int((noise >= ece - 1e-12).sum())) / (_SIMULATIONS + 1)
    brier = float(brier_score(prediction, target, **forecasts._asdict()))
    recalibrated, uncertainty = _reference_briers(forecasts, data)
    mean, rate = float(sums[1].sum()) / n, float(sums[2].sum()) / n
    verdict = _verdict(
        p_value <= level, ece, float(np.quantile(noise, 1 - level)), mean - rate, data.sigmoid
    )
    split = SplitReport(
        n, mean, rate, ece, float(noise.mean()), p_value,
        brier, brier - recalibrated, uncertainty - recalibrated, uncertainty,
        float(log_loss(prediction, target, **forecasts._asdict())), p_value <= level, verdict,
    )  # fmt: skip
    return split, Curve.from_sums(sums)


def _simulated_ece(slices: Tensor, seed: int) -> np.ndarray[Any, Any]:
    counts, stated = slices[0].numpy(), slices[1].numpy()
    rates = (stated / np.maximum(counts, 1)).clip(0, 1)
    hits = np.random.default_rng(seed).binomial(
        counts.astype(int), rates, (_SIMULATIONS, *counts.shape)
    )
    gaps: np.ndarray[Any, Any] = np.abs((hits - stated).sum(axis=-1)).sum(axis=-1) / counts.sum()
    return gaps


def _resampled_ece(
    forecasts: Forecasts, data: Labelled, n_bins: int, seed: int
) -> np.ndarray[Any, Any]:
    """The bins' summed gaps, with a random sign on each row's errors (a wild bootstrap)."""
    groups, errors = min(len(data), _MOST_GROUPS), []
    for group in range(groups):
        stated, outcomes = forecasts.all_pairs(data.rows(slice(group, None, groups)))
        sums = bin_sums(stated[:, None], outcomes[:, None], equal_width_edges(n_bins))[:, 0]
        errors.append((sums[1] - sums[2]).cpu().numpy())
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_SIMULATIONS, groups))
    gaps: np.ndarray[Any, Any] = np.abs(signs @ np.stack(errors)).sum(axis=1)
    return gaps


def _reference_briers(forecasts: Forecasts, data: Labelled) -> tuple[float, float]:
    """The Brier score after each class's isotonic fit, and that of the base rates."""
    stated, outcomes = (t.T.cpu().numpy() for t in forecasts.pair(data.flat(), classwise=True))
    recalibrated = uncertainty = 0.0
    for probs, hits in zip(stated, outcomes, strict=True):
        _, weights, rates = pool(*tally(np.ascontiguousarray(probs), hits)[1:])
        recalibrated += float(weights @ (rates * (1 - rates))) / len(hits)
        uncertainty += float(hits.mean() * (1 - hits.mean()))
    return recalibrated, uncertainty


def _verdict(alarm: bool, ece: float, noise_limit: float, bias: float, binary: bool) -> str:
    if not alarm:
        return f"no sign of miscalibration (noise alone gives an ECE of up to {noise_limit:.3f})."
    if abs(bias) < ece / 2:
        how = "too high in some ranges and too low in others"
    elif binary:
        how = "too high" if bias > 0 else "too low"
    else:
        how = "overconfident" if bias > 0 else "underconfident"
    advice = "Calibrate it." if ece >= 0.01 else "Calibrate it if gaps under 0.01 matter to you."
    return f"miscalibrated: the probabilities are {how} (ECE {ece:.3f}). {advice}"
