"""Metrics of object detection, on the inputs of torchmetrics' ``MeanAveragePrecision``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._inputs import boxes
from .._inputs.boxes import BOX, LABEL, OUTER, PROB, SCORE
from .._inputs.values import refuse_nan
from .._tasks.base import Measure
from .._tasks.matching import Matches, match
from .base import ExactMetric, share_by_sample, total_and_count
from .calibration_error import ExpectedCalibrationError
from .conditional import worst_coverage
from .forecasts import bin_sums, equal_width_edges


class DetectionRecall(ExactMetric):
    """The share of an image's objects that are found, averaged over the images that have objects.

    That is what ``DetectionControl`` bounds. Each image is a dict, with ``boxes`` as (x1, y1, x2,
    y2) and ``labels``; detections also have ``scores``, and targets may have ``iscrowd``.

    Args:
        iou: The least intersection over union at which a detection finds an object of its class.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> found = [{"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [0.8]}]
        >>> DetectionRecall()(found, [{"boxes": [[0, 0, 8, 9], [20, 0, 29, 9]], "labels": [1, 1]}])
        tensor(0.5000)
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(self, iou: float = 0.5, **kwargs: Any) -> None:
        super().__init__((iou := boxes.check_iou(iou),), (2,), **kwargs)
        self.iou = iou

    def statistics(self, preds: Any, target: Any) -> Tensor:
        matches = _match(boxes.detection_table(preds), target, self.iou)
        return share_by_sample(matches.found_by >= 0, matches.counted)


class DetectionCalibrationError(ExactMetric):
    """The expected calibration error of the claim that each detection finds an object.

    It takes the inputs of :class:`DetectionRecall`, and judges the detections' ``probs``, or their
    ``scores`` if they have none. A detection within a crowd region is left out.

    Args:
        n_bins: The number of bins of equal width.
        iou: The least intersection over union at which a detection finds an object of its class.
        kwargs: Passed on to ``torchmetrics.Metric``.
    """

    higher_is_better = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    def __init__(self, n_bins: int = 15, *, iou: float = 0.5, **kwargs: Any) -> None:
        binary = ExpectedCalibrationError(n_bins)
        super().__init__((n_bins, iou := boxes.check_iou(iou)), (3, 1, n_bins), **kwargs)
        self.n_bins, self.iou, self._value = n_bins, iou, binary.value

    def statistics(self, preds: Any, target: Any) -> Tensor:
        calibrated = boxes.holds_boxes(preds) and "probs" in preds[0]
        table = boxes.detection_table(preds, "probs" if calibrated else "scores")
        return _bins(table[..., PROB], _match(table, target, self.iou), self.n_bins)

    def value(self, statistics: Tensor) -> Tensor:
        return self._value(statistics)


def _match(table: Tensor, target: Any, iou: float) -> Matches:
    refuse_nan(table, "A detection")
    return match(table, boxes.object_table(target), iou)


def _bins(stated: Tensor, matches: Matches, bins: int = 15) -> Tensor:
    stated, right = (values[matches.judged][:, None] for values in (stated, matches.right.long()))
    return bin_sums(stated, right, equal_width_edges(bins))


def detection_measures(iou: float, with_margin: bool) -> dict[str, Measure]:
    """Give what a test logs of the detections that are kept."""

    def measure(sums: Callable[[Tensor, Tensor, Matches], Tensor], *value: Any) -> Measure:
        def statistics(answer: Any, objects: Tensor) -> Tensor:
            if "matches" not in answer:  # once for all the measures
                answer["matches"] = match(answer["detections"], objects, iou)
            return sums(answer["detections"], objects, answer["matches"])

        return Measure(statistics, *value)

    def by_class(kept: Tensor, objects: Tensor, matches: Matches) -> Tensor:
        image = torch.arange(len(objects))[:, None].expand(matches.counted.shape)
        cells = torch.stack([image, objects[..., LABEL].long()])[:, matches.counted]
        cells, which, counts = cells.unique(dim=1, return_inverse=True, return_counts=True)
        shares = which.bincount((matches.found_by >= 0)[matches.counted].double()) / counts
        return torch.stack([cells[1].bincount(shares), cells[1].bincount()], dim=1).double()

    def contained(kept: Tensor, objects: Tensor, matches: Matches) -> Tensor:
        outer, true = matches.of_finder(kept)[..., OUTER], objects[..., BOX]
        found = matches.found_by >= 0
        inside = (outer[..., :2] <= true[..., :2]) & (true[..., 2:] <= outer[..., 2:])
        return share_by_sample(inside.all(dim=2) & found, found)

    ece = ExpectedCalibrationError().value
    return {
        "recall": measure(lambda _, __, m: share_by_sample(m.found_by >= 0, m.counted)),
        "worst_class_recall": measure(by_class, lambda sums: worst_coverage(sums.T)),
        "precision": measure(lambda _, __, m: total_and_count(m.right[m.judged])),
        "detections": measure(
            lambda kept, *_: total_and_count(kept[..., boxes.PRESENT].sum(dim=1))
        ),
        "ece": measure(lambda kept, _, m: _bins(kept[..., PROB], m), ece),
        "ece_uncalibrated": measure(lambda kept, _, m: _bins(kept[..., SCORE], m), ece),
    } | ({"box_coverage": measure(contained)} if with_margin else {})
