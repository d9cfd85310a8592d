"""The task of object detectors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import boxes
from .._inputs.boxes import PRESENT, PROB, SCORE
from .._inputs.samples import Samples
from .base import Task
from .matching import match


@dataclass(frozen=True)
class Detection(Task):
    """Any number of labelled boxes in each image.

    Outputs, also where they are called ``logits``, are *tables* of detections, and targets are
    tables of objects. A table is ``(images, boxes, columns)``, padded with zeros, and
    ``_inputs/boxes.py`` names its columns.
    """

    #: The least intersection over union at which a detection finds an object.
    iou: float = 0.5

    region_key = "detections"
    output_metrics = ()
    region_metrics = ()
    follows_steps = False

    def check_options(self, calibrator: Any, **options: bool) -> None:
        for name, is_set in options.items():
            if is_set:
                raise ValueError(f"{name} does not go with DetectionControl. Leave it out.")

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Tensor:
        """Turn each image's dict of boxes and labels into a table, with numbers for names."""
        return boxes.object_table(target, names)

    def in_layout(self, samples: Samples, *, own_loss: bool = False) -> Samples:
        padding = 0  # batches differ in their numbers of boxes, and are padded when joined
        return replace(samples, ragged={"output": padding, "target": padding})

    def for_calibrator(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give the log-odds of each detection that is right or wrong, and whether it is right."""
        matches = match(logits, target, self.iou)
        return _log_odds(logits)[matches.judged], matches.right[matches.judged]

    def calibrated(self, calibrator: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
        """Give a copy of a table of detections, with calibrated probabilities filled in."""
        table = logits.clone()
        present = logits[..., PRESENT] != 0
        table[..., PROB][present] = calibrator(_log_odds(logits)[present]).sigmoid()
        return table

    def result_entries(self, output: Tensor, refined: Tensor) -> dict[str, Tensor]:
        return {}

    def has_pictures(self, region: Tensor) -> bool:
        return True


def _log_odds(table: Tensor) -> Tensor:
    """Give the detector's confidence in each box as finite log-odds."""
    return table[..., SCORE].logit(eps=torch.finfo(torch.float32).eps)
