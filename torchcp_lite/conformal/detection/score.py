"""The score of an object: how low the threshold must be for the detector to find it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._inputs import boxes
from ..._inputs.boxes import LABEL, PRESENT, SCORE
from ..._math.ties import relative_error
from ..._tasks.base import Task
from ..._tasks.detection import Detection
from ..._tasks.matching import match
from ..._torch.tensors import ArrayLike
from ...scores.base import Score

ROUNDING_TOLERANCE = relative_error(torch.float32)  # another batch size rounds a score differently


class FinderScore(Score):
    """An object's score is minus that of the detection which finds it; infinite if none does."""

    def __init__(self, iou: float) -> None:
        super().__init__()
        self.iou = boxes.check_iou(iou)

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        return Detection(iou=self.iou)

    def _from_model(self, output: Any) -> Tensor:
        return boxes.detection_table(output)

    def forward(self, output: Tensor, target: Tensor, u: ArrayLike | None = None) -> Tensor:
        return object_scores(match(output, target, self.iou).of_finder(output))

    def region(self, output: Tensor, threshold: Tensor, u: ArrayLike | None = None) -> Tensor:
        """Mark the detections that are kept. ``threshold`` is one number, or one for each class."""
        limit = _of_class(threshold, output[..., LABEL]) * (1 - ROUNDING_TOLERANCE)
        return (output[..., PRESENT] != 0) & ~(-output[..., SCORE] > limit)  # NaN is kept


def object_scores(finders: Tensor) -> Tensor:
    return (-finders[..., SCORE]).masked_fill(finders[..., PRESENT] == 0, math.inf)


def _of_class(thresholds: Tensor, labels: Tensor) -> Tensor:
    """Look up each label's threshold. A class that the fit did not see keeps everything."""
    if thresholds.ndim == 0:
        return thresholds.cpu()
    known = torch.nn.functional.pad(thresholds.cpu(), (0, 1), value=math.inf)
    return known[labels.long().clamp(max=len(thresholds))]


class CalibrationObjects(NamedTuple):
    """The objects of all the calibration images, image after image."""

    #: The place of its image among those.
    images: Tensor
    #: Its class, or 0 without ``by_class``.
    labels: Tensor
    scores: Tensor
    #: The least margin at which the detection that finds it also contains it.
    margins: Tensor
