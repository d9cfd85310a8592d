"""Metrics of object detection, on the inputs of torchmetrics' ``MeanAveragePrecision``.

Within this file, ``detections`` and true ``objects`` are *tables*: padded tensors of shape
``(images, boxes, columns)``, with columns such as ``PROB`` that ``_inputs/boxes.py`` names.
``Matches`` says which detection found which object; its ``found_by`` is -1 for a missed object.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._inputs import boxes
from .._inputs.boxes import PRESENT, PROB, SCORE
from .._inputs.values import refuse_nan
from .._tasks.base import Measure, WrapperResult
from .._tasks.losses import missed_objects_by_class
from .._tasks.matching import Matches, are_contained, match, matches_in
from .base import ExactMetric, share_by_sample, total_and_count
from .calibration_error import ExpectedCalibrationError
from .conditional import worst_coverage
from .forecasts import bin_sums, equal_width_edges


class DetectionRecall(ExactMetric):
    """The share of an image's objects that are found, averaged over the images that have objects.

    This is the recall that ``DetectionControl`` guarantees. Detections and targets are lists with a
    dict for each image, with ``boxes`` as (x1, y1, x2, y2) and ``labels``. Detections also have
    ``scores``, and targets may have ``iscrowd``.

    Args:
        iou: The least intersection over union at which a detection finds an object of its class.
        **kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> found = [{"boxes": [[0, 0, 9, 9]], "labels": [1], "scores": [0.8]}]
        >>> DetectionRecall()(found, [{"boxes": [[0, 0, 8, 9], [20, 0, 29, 9]], "labels": [1, 1]}])
        tensor(0.5000)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, iou: float = 0.5, **kwargs: Any) -> None:
        iou = boxes.check_iou(iou)
        super().__init__((iou,), (2,), **kwargs)
        self.iou = iou

    def statistics(self, preds: Any, target: Any) -> Tensor:
        detections = boxes.detection_table(preds)
        return _recall_sums(_match_targets(detections, target, self.iou))


class DetectionCalibrationError(ExactMetric):
    """The expected calibration error of a detector's confidences.

    A detection counts as right if it is matched to an object. The metric takes the same lists of
    dicts as :class:`DetectionRecall`. It uses the detections' ``probs``, which a wrapper with a
    calibrator adds, or else their ``scores``. A detection within a crowd region is left out.

    Args:
        n_bins: The number of bins of equal width.
        iou: The least intersection over union at which a detection finds an object of its class.
        **kwargs: Passed on to ``torchmetrics.Metric``.
    """

    higher_is_better = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, n_bins: int = 15, *, iou: float = 0.5, **kwargs: Any) -> None:
        binary_ece = ExpectedCalibrationError(n_bins)  # which also checks n_bins
        iou = boxes.check_iou(iou)
        super().__init__((n_bins, iou), (3, 1, n_bins), **kwargs)
        self.n_bins = n_bins
        self.iou = iou
        self._value = binary_ece.value  # turns the bins' sums into the ECE

    def statistics(self, preds: Any, target: Any) -> Tensor:
        has_probs = boxes.holds_boxes(preds) and "probs" in preds[0]
        detections = boxes.detection_table(preds, "probs" if has_probs else "scores")
        matches = _match_targets(detections, target, self.iou)
        return _calibration_sums(detections[..., PROB], matches, self.n_bins)

    def value(self, statistics: Tensor) -> Tensor:
        return self._value(statistics)


def _match_targets(detections: Tensor, target: Any, iou: float) -> Matches:
    refuse_nan(detections, "A detection")
    return match(detections, boxes.object_table(target), iou)


def _recall_sums(matches: Matches) -> Tensor:
    return share_by_sample(matches.found_by >= 0, matches.counted)


def _calibration_sums(stated: Tensor, matches: Matches, n_bins: int = 15) -> Tensor:
    """Give the ``bin_sums`` of ``(images, detections)`` stated probabilities of being right.

    Only the detections that are *judged* count. That leaves out padding, the detections that a rule
    has dropped, and those that find no object but lie within a crowd region.
    """
    stated = stated[matches.judged][:, None]
    outcomes = matches.right.long()[matches.judged][:, None]
    return bin_sums(stated, outcomes, equal_width_edges(n_bins))


def detection_measures(iou: float, with_margin: bool) -> dict[str, Measure]:
    """Give what a test logs of the detections that are kept.

    The result's ``"detections"`` and the target are tables. ``with_margin`` says that the rule also
    gives *outer boxes*: the detected boxes, enlarged so as to contain the true ones.
    """
    ece_of_sums = ExpectedCalibrationError().value

    matched = functools.partial(matches_in, iou=iou)

    def recall(result: WrapperResult, objects: Tensor) -> Tensor:
        return _recall_sums(matched(result, objects))

    def class_recall(result: WrapperResult, objects: Tensor) -> Tensor:
        return _class_recall_sums(objects, matched(result, objects))

    def precision(result: WrapperResult, objects: Tensor) -> Tensor:
        matches = matched(result, objects)
        return total_and_count(matches.right[matches.judged])

    def n_detections(result: WrapperResult, objects: Tensor) -> Tensor:
        return total_and_count(result["detections"][..., PRESENT].sum(dim=1))

    def ece(result: WrapperResult, objects: Tensor) -> Tensor:
        return _calibration_sums(result["detections"][..., PROB], matched(result, objects))

    def ece_uncalibrated(result: WrapperResult, objects: Tensor) -> Tensor:
        return _calibration_sums(result["detections"][..., SCORE], matched(result, objects))

    def box_coverage(result: WrapperResult, objects: Tensor) -> Tensor:
        return _box_coverage_sums(result["detections"], objects, matched(result, objects))

    measures = {
        "recall": Measure(recall),
        "worst_class_recall": Measure(class_recall, lambda sums: worst_coverage(sums.T)),
        "precision": Measure(precision),
        "detections": Measure(n_detections),
        "ece": Measure(ece, ece_of_sums),
        "ece_uncalibrated": Measure(ece_uncalibrated, ece_of_sums),
    }
    if with_margin:
        measures["box_coverage"] = Measure(box_coverage)
    return measures


def _class_recall_sums(objects: Tensor, matches: Matches) -> Tensor:
    """Sum each class's recall over the images that contain it, and count those images.

    The result is ``(classes, 2)``, up to the batch's highest label. The classes come first, because
    sums of unequal length are padded along their first axis when batches are added up.
    """
    losses = missed_objects_by_class(objects, matches)
    totals = losses.cells.bincount(weights=1 - losses.values)
    return torch.stack([totals, losses.cells.bincount()], dim=1).double()


def _box_coverage_sums(detections: Tensor, objects: Tensor, matches: Matches) -> Tensor:
    """Sum each image's share of found objects that lie within their detection's outer box."""
    is_found = matches.found_by >= 0
    return share_by_sample(are_contained(detections, objects, matches) & is_found, is_found)
