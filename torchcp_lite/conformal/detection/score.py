"""The score of an object: how low the threshold must be for the detector to find it.

Two kinds of score meet here. A detection's score is the detector's confidence, so higher is
better. An object's score is a conformal one, so lower is better: it is minus the score of the
object's *finder*, the detection that is matched to it. Thresholds are on object scores.
"""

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
from ...scores import Score

#: Another batch size rounds a detection's score differently, by up to this share of it.
ROUNDING_TOLERANCE = relative_error(torch.float32)


class FinderScore(Score):
    """Scores an object by minus its finder's score, or by infinity if no detection finds it.

    Outputs and targets are the padded tables of ``_inputs/boxes.py``: ``(images, boxes, columns)``,
    always on the CPU.
    """

    def __init__(self, iou: float) -> None:
        super().__init__()
        self.iou = boxes.check_iou(iou)

    def _prediction_task(self, ignore_index: int | None = None) -> Task:
        return Detection(iou=self.iou)

    def _from_model(self, output: Any) -> Tensor:
        return boxes.detection_table(output)

    def forward(self, output: Tensor, target: Tensor, u: ArrayLike | None = None) -> Tensor:
        finders = match(output, target, self.iou).of_finding_detections(output)
        return object_scores(finders)

    def region(self, output: Tensor, threshold: Tensor, u: ArrayLike | None = None) -> Tensor:
        """Mark the detections that are kept. ``threshold`` is one number, or one for each class."""
        # Thresholds are negative, so moving one towards 0 keeps a little more.
        limit = _threshold_of_each(output[..., LABEL], threshold) * (1 - ROUNDING_TOLERANCE)
        is_dropped = -output[..., SCORE] > limit  # this way round, NaN is kept
        return (output[..., PRESENT] != 0) & ~is_dropped


def object_scores(finders: Tensor) -> Tensor:
    """Give the ``(images, objects)`` scores, from the table of each object's finder."""
    is_missed = finders[..., PRESENT] == 0
    return (-finders[..., SCORE]).masked_fill(is_missed, math.inf)


def _threshold_of_each(labels: Tensor, thresholds: Tensor) -> Tensor:
    """Look up each label's threshold. A class that the fit did not see keeps everything."""
    if thresholds.ndim == 0:
        return thresholds.cpu()
    # Every label past the last threshold reads the infinity that is appended here.
    with_unseen_class = torch.nn.functional.pad(thresholds.cpu(), (0, 1), value=math.inf)
    return with_unseen_class[labels.long().clamp(max=len(thresholds))]


class CalibrationObjects(NamedTuple):
    """The objects of the calibration images, image after image. Each field is ``(objects,)``."""

    #: The number of the object's image, among the calibration images.
    images: Tensor
    #: Its class, or 0 unless ``DetectionControl`` has ``by_class=True``.
    labels: Tensor
    #: Its score, which is infinite if no detection finds it.
    scores: Tensor
    #: How much its finder's box must grow to contain it, as a share of that box's sides. It is 0
    #: for an object without a finder.
    margins: Tensor
