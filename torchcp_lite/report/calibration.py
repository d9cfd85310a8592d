"""A report that says whether a model needs calibrating.

It judges *pairs* of a probability that the model *stated* and its 0/1 *outcome*. There is a pair
for each sample, or for each of its pixels or labels.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._inputs.arguments import check_integer, check_rate
from .._inputs.class_names import check_names
from .._inputs.logit_checks import check_not_probabilities
from .._inputs.values import check_not_empty
from .._math.isotonic import Floats, isotonic_blocks, tally
from .._tasks.candidates import classification
from .._tasks.labelled import Labelled
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics import brier_score, log_loss
from ..metrics.curve import Curve, draw_curves
from ..metrics.drawing import new_axes
from ..metrics.forecasts import Forecasts, bin_sums, equal_width_edges

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_N_SIMULATIONS = 1999
#: In the p-value, the observed ECE counts as one more simulation, so the p-value is never 0.
_SMALLEST_P_VALUE = 1 / (_N_SIMULATIONS + 1)
#: Each bin costs the simulation 1 MB.
_MOST_BINS = 1000
#: Each bin is cut into this many *slices*. The pairs in a slice have nearly the same probability,
#: so their outcomes are simulated as one binomial draw.
_SLICES_PER_BIN = 32
#: If there are more samples than this, the bootstrap deals them into this many groups, and the
#: samples of a group share their random sign.
_MOST_GROUPS = 256
#: A simulated ECE that equals the observed one but for rounding counts as being as large.
_ECE_TOLERANCE = 1e-12
#: A smaller ECE may not be worth calibrating.
_SMALL_ECE = 0.01
#: The printed table indents these under the Brier score.
_BRIER_TERMS = ("reliability", "resolution", "uncertainty")
_LABEL_WIDTH = 18


@dataclass(frozen=True)
class SplitReport:
    """What ``calibration_report`` found on one split.

    The Brier score is broken down as ``brier = reliability − resolution + uncertainty``.

    Args:
        rows: The number of samples, or of their pixels or labels if they have several.
        mean_prediction: The mean probability of the positive class or the top label.
        observed_rate: How often that class was the true one.
        ece: The expected calibration error.
        ece_if_calibrated: The mean ECE that chance alone would give a calibrated model.
        p_value: How often chance alone gives an ECE as large as ``ece``.
        brier: The Brier score.
        reliability: What miscalibration adds to the Brier score.
        resolution: By how much the model's ability to tell the classes apart lowers the Brier
            score.
        uncertainty: The Brier score of always predicting the base rate.
        log_loss: The log loss.
        miscalibrated: Whether ``ece`` is more than chance explains.
        verdict: That finding as a sentence.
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
        """Return each split's numbers as a plain dict."""
        return {name: asdict(split) for name, split in self.splits.items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the reliability diagram of every split.

        Args:
            ax: The matplotlib axes to draw on. By default it makes a new figure.
        """
        ax = new_axes(ax, (5.5, 5))
        draw_curves(ax, self.curves)
        return ax

    def __repr__(self) -> str:
        verdicts = [f"{name}: {split.verdict}" for name, split in self.splits.items()]
        percent = 100 * self.false_alarm_rate
        note = f"By chance, this test flags a calibrated model {percent:g}% of the time."
        return "\n".join([*self._table_lines(), "", *verdicts, note])

    def _table_lines(self) -> list[str]:
        """Lay out a table with a column for each split, and a line for each of its numbers."""
        width = max(10, *(len(name) + 2 for name in self.splits))

        def line(label: str, cells: Iterable[str]) -> str:
            return label.ljust(_LABEL_WIDTH) + "".join(cell.rjust(width) for cell in cells)

        splits = self.splits.values()
        lines = [line("", self.splits), line("samples", [f"{split.rows:,}" for split in splits])]
        for field in fields(SplitReport):
            if field.name in ("rows", "miscalibrated", "verdict"):
                continue
            label = field.name.replace("_", " ")
            if field.name in _BRIER_TERMS:
                label = "  " + label
            lines.append(line(label, [f"{getattr(split, field.name):.4f}" for split in splits]))
        return lines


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
    """Test whether probabilities are miscalibrated by more than chance explains.

    Pass held-out splits, since a model's calibration on its training samples says little about new
    ones. Each split gets a ``SplitReport``.

    To find the ECE that chance alone would give, it draws labels from the model's own
    probabilities. That understates the noise if the pixels or labels of one sample err together. So
    for such outputs it also bootstraps over whole samples, and uses whichever estimate of the noise
    is larger. That needs a few dozen samples to detect anything.

    Args:
        splits: ``{"test": (probabilities, labels), ...}``; or pass them by name.
        n_bins: The number of bins for the ECE.
        false_alarm_rate: How often a calibrated model is called miscalibrated, for each split.
        from_logits: The predictions are logits, or the decision values of an SVM.
        multilabel: True for independent yes-or-no labels. They are pooled.
        ignore_index: A target value to leave out.
        class_names: A name for each column. Labels may then be these names.
        seed: The seed for the simulation.
        **named: More splits, such as ``validation=(probabilities, labels)``.

    Example:
        >>> calibration_report(test=([0.9] * 200, [1, 0] * 100))["test"].miscalibrated
        True

    References:
        For the breakdown of the Brier score by isotonic regression: Dimitriadis, Gneiting and
        Jordan (2021).
    """
    all_splits = _merge_splits(splits, named)
    false_alarm_rate = check_rate(false_alarm_rate, "false_alarm_rate")
    n_bins = check_integer(n_bins, "n_bins", 1, _MOST_BINS)
    if false_alarm_rate < _SMALLEST_P_VALUE:
        raise ValueError(
            f"false_alarm_rate must be at least {_SMALLEST_P_VALUE}, got {false_alarm_rate}."
        )
    forecasts = Forecasts(from_logits, multilabel, ignore_index)
    task = classification(multilabel)
    names = check_names(class_names)
    reports = {}
    curves = {}
    for name, (prediction, target) in all_splits.items():
        output = as_tensor(prediction, "prediction")
        task.check_names(names, output)
        labels = task.from_names(target, names, output)
        reports[name], curves[name] = _examine_split(
            forecasts, prediction, labels, n_bins, false_alarm_rate, seed
        )
    return CalibrationReport(reports, curves, false_alarm_rate)


def _merge_splits(
    splits: Mapping[str, Any] | None, named: Mapping[str, Any]
) -> dict[str, tuple[ArrayLike, ArrayLike]]:
    """Check and join the splits that came in a mapping and those that came as keywords."""
    if splits is None:
        splits = {}
    if not isinstance(splits, Mapping):
        raise TypeError("Name each split, as in calibration_report(test=(probabilities, labels)).")
    merged = {str(name): pair for name, pair in {**splits, **named}.items()}
    are_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in merged.values())
    if not merged or not are_pairs:
        raise TypeError("Expected one or more splits, each a pair (probabilities, labels).")
    return merged


def _examine_split(
    forecasts: Forecasts,
    prediction: ArrayLike,
    target: ArrayLike,
    n_bins: int,
    false_alarm_rate: float,
    seed: int,
) -> tuple[SplitReport, Curve]:
    """Measure one split's calibration, and test its ECE against that of a calibrated model."""
    data = forecasts.read(prediction, target).pooled()
    if forecasts.from_logits and data.sigmoid:  # ``read`` makes this check only for a softmax
        check_not_probabilities(data.values)
    stated, outcomes = forecasts.all_pairs(data)
    n_pairs = len(stated)
    check_not_empty(n_pairs)
    edges = equal_width_edges(n_bins * _SLICES_PER_BIN)
    slice_sums = bin_sums(stated[:, None], outcomes[:, None], edges)
    slice_sums = slice_sums.reshape(3, n_bins, _SLICES_PER_BIN).cpu()
    sums = slice_sums.sum(dim=-1)
    _, stated_sums, outcome_sums = sums
    ece = float((stated_sums - outcome_sums).abs().sum()) / n_pairs
    mean_prediction = float(stated_sums.sum()) / n_pairs
    observed_rate = float(outcome_sums.sum()) / n_pairs

    chance_eces = _simulated_eces(slice_sums, seed)
    has_several_positions = data.values.shape[2] > 1  # the values are (samples, classes, positions)
    if has_several_positions:
        # One sample's pixels or labels may err together. At each quantile, the larger noise counts.
        resampled_eces = _resampled_gaps(forecasts, data, n_bins, seed) / n_pairs
        chance_eces = np.maximum(np.sort(chance_eces), np.sort(resampled_eces))
    n_as_large = int((chance_eces >= ece - _ECE_TOLERANCE).sum())
    p_value = (1 + n_as_large) / (_N_SIMULATIONS + 1)
    miscalibrated = p_value <= false_alarm_rate
    if miscalibrated:
        verdict = _describe_miscalibration(ece, mean_prediction - observed_rate, data.sigmoid)
    else:
        limit = float(np.quantile(chance_eces, 1 - false_alarm_rate))
        verdict = f"no sign of miscalibration (noise alone gives an ECE of up to {limit:.3f})."

    brier = float(brier_score(prediction, target, **forecasts._asdict()))
    recalibrated_brier, base_rate_brier = _reference_briers(forecasts, data)
    report = SplitReport(
        rows=n_pairs,
        mean_prediction=mean_prediction,
        observed_rate=observed_rate,
        ece=ece,
        ece_if_calibrated=float(chance_eces.mean()),
        p_value=p_value,
        brier=brier,
        reliability=brier - recalibrated_brier,
        resolution=base_rate_brier - recalibrated_brier,
        uncertainty=base_rate_brier,
        log_loss=float(log_loss(prediction, target, **forecasts._asdict())),
        miscalibrated=miscalibrated,
        verdict=verdict,
    )
    return report, Curve.from_sums(sums)


def _simulated_eces(slice_sums: Tensor, seed: int) -> Floats:
    """Simulate the ECEs of a calibrated model, by drawing outcomes from the stated probabilities.

    ``slice_sums`` is ``(3, bins, slices)``: the counts, and the sums of the stated probabilities
    and of the outcomes.
    """
    counts, stated, _ = slice_sums.numpy()
    rates = (stated / np.maximum(counts, 1)).clip(0, 1)
    generator = np.random.default_rng(seed)
    outcomes = generator.binomial(counts.astype(int), rates, (_N_SIMULATIONS, *counts.shape))
    bin_gaps = np.abs((outcomes - stated).sum(axis=-1))
    eces: Floats = bin_gaps.sum(axis=-1) / counts.sum()
    return eces


def _resampled_gaps(forecasts: Forecasts, data: Labelled, n_bins: int, seed: int) -> Floats:
    """Simulate the sum of the bins' absolute gaps, which is the ECE times the number of pairs.

    This is a wild bootstrap. A calibrated model's errors have a mean of zero, so each simulation
    gives the errors of each sample (or group of samples) one random sign, for all its pixels or
    labels together.
    """
    n_groups = min(len(data), _MOST_GROUPS)
    edges = equal_width_edges(n_bins)
    errors = []
    for group in range(n_groups):
        stated, outcomes = forecasts.all_pairs(data.rows(slice(group, None, n_groups)))
        _, stated_sums, outcome_sums = bin_sums(stated[:, None], outcomes[:, None], edges)[:, 0]
        errors.append((stated_sums - outcome_sums).cpu().numpy())
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (_N_SIMULATIONS, n_groups))
    gaps: Floats = np.abs(signs @ np.stack(errors)).sum(axis=1)
    return gaps


def _describe_miscalibration(ece: float, bias: float, is_binary: bool) -> str:
    """Word the verdict. ``bias`` is the mean probability less the observed rate."""
    if abs(bias) < ece / 2:
        how = "too high in some ranges and too low in others"
    elif is_binary and bias > 0:
        how = "too high"
    elif is_binary:
        how = "too low"
    elif bias > 0:
        how = "overconfident"
    else:
        how = "underconfident"
    finding = f"miscalibrated: the probabilities are {how} (ECE {ece:.3f})."
    if ece >= _SMALL_ECE:
        return f"{finding} Calibrate it."
    return f"{finding} Calibrate it if gaps under {_SMALL_ECE} matter to you."


def _reference_briers(forecasts: Forecasts, data: Labelled) -> tuple[float, float]:
    """Give the Brier score after an isotonic fit for each class, and that of the base rates.

    An isotonic fit divides the samples into blocks, and predicts each block's observed rate. Where
    a rate r is both predicted and observed, the Brier score is r · (1 − r).
    """
    stated, outcomes = forecasts.pair(data.flat(), classwise=True)
    by_class = zip(stated.T.cpu().numpy(), outcomes.T.cpu().numpy(), strict=True)
    recalibrated = 0.0
    uncertainty = 0.0
    for probs, is_class in by_class:
        _, counts, positives = tally(np.ascontiguousarray(probs), is_class)
        _, block_counts, rates = isotonic_blocks(counts, positives)
        recalibrated += float(block_counts @ (rates * (1 - rates))) / len(is_class)
        base_rate = is_class.mean()
        uncertainty += float(base_rate * (1 - base_rate))
    return recalibrated, uncertainty
