"""Object detection: box matching in front of conformal risk control."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs import boxes
from ..._inputs.arguments import check_alpha, check_rate
from ..._inputs.boxes import BOX, LABEL, OUTER, PRESENT, PROB
from ..._inputs.groups import MOST_NAMED, name_some
from ..._inputs.samples import PaddingTally, Samples, SampleStatistics, numbered_as
from ..._inputs.values import check_not_empty, refuse_nan
from ..._math.rank import fewest_samples, level_in_words
from ..._tasks.base import Measure
from ..._tasks.matching import match
from ..._torch.tensors import as_float, on_device_of
from ..base import Rule
from ..risk import class_risk
from ..risk.budget import loss_budget
from .kept import kept_entries
from .score import ROUNDING_TOLERANCE, CalibrationObjects, FinderScore, object_scores

_Self = TypeVar("_Self", bound="DetectionControl")

_IMAGES_AT_ONCE = 256
_MARGIN_TOLERANCE = 1e-5
_FEWEST_MISSES = 5  # a class that may have fewer is too rare for its misses to show a fault
_LOWER_THE_THRESHOLD = (
    "Lower the detector's own score threshold (torchvision's score_thresh or box_score_thresh), "
    "let it give more detections, or raise alpha."
)


def _similar_images(detections: Sequence[Any], targets: Sequence[Any]) -> Iterator[slice]:
    """Cut the images into runs, so that a crowded one does not widen the table of many others."""
    start, padding = 0, PaddingTally()
    for place, images in enumerate(zip(detections, targets, strict=True)):
        width = sum(len(image.get("boxes", ())) for image in images)
        if place - start == _IMAGES_AT_ONCE or not padding.can_add(1, width):
            yield slice(start, place)
            start, padding = place, PaddingTally()
        padding.add(1, width)
    yield slice(start, len(targets))


class DetectionControl(Rule):
    """The highest score threshold at which a detector misses at most a share α of the objects.

    The guarantee is on the share of an image's objects that is missed, on average over images that
    have objects. An object is found by a kept detection of its class with an intersection over
    union of at least ``iou``, matched one to one in order of score. This is conformal risk control
    (see ``RiskControl``) with the image as the unit, since the objects of one image err together.
    It assumes that the detector can reach the target when all its detections are kept.

    With ``box_alpha``, each kept box also gets an outer box. Each side moves outwards by the box's
    width or height times a learnt factor, the ``margin``. Two guarantees then hold:

    - Recall: on average, at most a share ``alpha`` of an image's objects is missed.
    - Containment: on average over images with a found object, at most a share ``box_alpha`` of the
      found objects sticks out of its outer box.

    So on average at most ``alpha + box_alpha`` of an image's objects is missed or sticks out.

    Both are fitted on the same images, which needs care, since the threshold decides which objects
    are found. But replacing one calibration image can move the threshold only within a small range.
    The margin is made large enough for every threshold in that range, so containment still holds.

    Args:
        alpha: The most that the expected missed share may be.
        iou: The least intersection over union at which a detection finds an object.
        box_alpha: Add ``"outer_boxes"``, which fail to contain at most this share.
        by_class: A threshold for each class, which bounds its missed share over the images that
            contain it. A class in too few images keeps all its detections.
        delta: Guarantee the recall with probability 1 − δ over the calibration images; with
            ``by_class``, for each class separately. Containment is guaranteed only on average.

    Example:
        >>> truth = [{"boxes": [[0, 0, 9, 9]], "labels": [1]}] * 99
        >>> found = [{**truth[0], "scores": [k / 100]} for k in range(1, 100)]
        >>> round(float(DetectionControl(alpha=0.1).fit(found, truth).threshold), 2)
        0.1
    """

    answer_key = "detections"
    #: Object scores, so minus the detector's; the margin is a multiple of a box's sides.
    thresholds: Tensor
    margins: Tensor
    #: As ``class_risk.class_curves`` gives them. Without ``by_class`` there is one class.
    knots: Tensor
    total_loss: Tensor
    class_rows: Tensor
    class_ends: Tensor
    _ragged = ("scores", "labels", "counted", "margins")
    _in_use = ("counted",)

    def __init__(
        self,
        alpha: float = 0.1,
        *,
        iou: float = 0.5,
        box_alpha: float | None = None,
        by_class: bool = False,
        delta: float | None = None,
    ) -> None:
        super().__init__(score := FinderScore(iou), alpha, seed=0)
        self.iou, self.by_class = score.iou, bool(by_class)
        self.box_alpha = None if box_alpha is None else check_alpha(box_alpha, "box_alpha")
        self.delta = None if delta is None else check_rate(delta, "delta")

    @property
    def threshold(self) -> Tensor:
        """The lowest score that is kept; with ``by_class``, one for each label from 0 on."""
        self._require_fit()
        return (-self.thresholds).clamp(min=0)

    @property
    def margin(self) -> Tensor | None:
        """With ``box_alpha``, the share of a box's width and height that each side gains."""
        self._require_fit()
        return None if self.box_alpha is None else self.margins.clone()

    def _lowest_kept(self, alpha: float | None) -> float:
        """Give the lowest score that is kept at a level, in the classes that the fit has seen."""
        thresholds = self.thresholds if alpha is None else self._within(self._budgets(alpha))
        seen = thresholds.cpu().reshape(-1)[self.class_rows.cpu() > 0]
        return -float(seen.max()) * (1 - ROUNDING_TOLERANCE)

    def fit(self: _Self, detections: Any, targets: Any) -> _Self:  # type: ignore[override]
        """Calibrate on the detections for images that the detector has never learnt from.

        Args:
            detections: A dict for each image, as torchvision's detectors give: ``boxes`` as (x1,
                y1, x2, y2), ``labels`` and ``scores``.
            targets: A dict for each image, with ``boxes``, ``labels`` and optionally ``iscrowd``.
        """
        boxes.check_images(detections, "detections")
        boxes.check_images(targets, "targets")
        if len(detections) != len(targets):
            raise ValueError(
                f"Got detections for {len(detections)} images and targets for {len(targets)}."
            )
        check_not_empty(len(targets))
        parts = []
        for part in _similar_images(detections, targets):
            index = torch.arange(part.start, part.stop)
            with numbered_as(index):
                tables = boxes.detection_table(detections[part]), boxes.object_table(targets[part])
            parts.append(self._calibration_scores(Samples(index, *tables)))
        self.calibrate(self._joined(parts))
        return self

    def measures(self) -> dict[str, Measure]:
        from ...metrics.detection import detection_measures

        return detection_measures(self.iou, self.box_alpha is not None)

    def _layout(self, rows: Samples) -> dict[str, Any]:
        return {}

    def _check_reachable(self, rows: int) -> None:
        if not self.by_class:
            loss_budget(rows, 0.0, self.alpha, self.delta)
        if self.box_alpha is not None:
            loss_budget(rows, 0.0, self.box_alpha, None)

    def _summarise(self, rows: Samples) -> dict[str, Tensor]:
        self._refuse_options(groups=rows.groups, weights=rows.weights)
        refuse_nan(rows.output, "A detection")
        detections, objects = rows.output.double(), rows.target
        matches = match(detections, objects, self.iou)
        finders, true = matches.of_finder(detections), objects[..., BOX]
        beyond = torch.cat(
            [finders[..., :2] - true[..., :2], true[..., 2:] - finders[..., 2:4]], -1
        )
        margins = (beyond / boxes.sides(finders).repeat(1, 1, 2)).amax(dim=2).clamp(min=0)
        return {
            "scores": object_scores(finders),
            "labels": objects[..., LABEL].long(),
            "counted": matches.counted,
            "margins": margins.where(matches.found_by >= 0, 0),
            "detected": (detections[..., PRESENT] != 0).sum(dim=1),
            "inverted": (boxes.sides(detections) < 0).any(dim=2).sum(dim=1),
        }

    def _calibrate(self, statistics: SampleStatistics) -> None:
        entries, inverted = statistics.entries, statistics["inverted"]
        assert entries is not None
        if 10 * inverted.sum() > statistics["detected"].sum():  # a detector may give a few
            boxes.refuse_inverted(inverted > 0, "A detection's box ends before it begins")
        images = torch.searchsorted(statistics.index, entries.index)
        labels = entries["labels"] * self.by_class
        objects = CalibrationObjects(images, labels, entries["scores"], entries["margins"])
        _, owner, knots, falls = class_risk.flat_class_steps(images, labels, objects.scores)
        curves = class_risk.class_curves(owner, knots, falls, len(labels.bincount(minlength=1)))
        self.store(
            **dict(zip(("knots", "total_loss", "class_rows", "class_ends"), curves, strict=True))
        )
        if not self.by_class or len(labels) == 0:
            self._require_images(int(self.class_rows.sum()), "an object", self.alpha, self.delta)
        self.store(thresholds=self._checked_thresholds(self.alpha))
        self._warn_if_barely_reached(objects)
        if self.box_alpha is not None:
            self.store(margins=self._margin(objects, self.box_alpha))

    def _require_images(self, count: int, what: str, alpha: float, delta: float | None) -> None:
        if count < (needed := fewest_samples(alpha, delta)):
            raise ValueError(
                f"Only {count} calibration images have {what}, and {level_in_words(alpha, delta)} "
                f"needs {needed}. Give more such images, or allow more misses."
            )

    def _budgets(self, alpha: float, more_images: int = 0) -> Tensor:
        """Give the total missed share that each class's images allow; -1 where they are too few."""
        sizes, places = (self.class_rows.cpu() + more_images).unique(return_inverse=True)
        allowed = class_risk.budgets(sizes.tolist(), alpha, self.delta)
        return torch.tensor(allowed, dtype=torch.float64, device="cpu")[places]

    def _within(self, budgets: Tensor) -> Tensor:
        """Give each class's strictest threshold within its budget, or else infinity."""
        knots, total_loss, ends = self.knots.cpu(), self.total_loss.cpu(), self.class_ends.cpu()
        over = total_loss > budgets.repeat_interleave(ends.diff(prepend=-ends.new_ones(1)))
        return class_risk.first_within(knots, over, ends)

    def _least_loss(self) -> Tensor:
        """Give each class's total missed share when all the detections are kept."""
        knots, ends, rows = self.knots.cpu(), self.class_ends.cpu(), self.class_rows.cpu()
        first = class_risk.first_within(torch.arange(len(knots)), knots < math.inf, ends)
        found_any = first > torch.cat([ends.new_zeros(1), ends[:-1] + 1])
        return self.total_loss.cpu()[first - 1].where(found_any, rows.double()).clamp(min=0)

    def _checked_thresholds(self, alpha: float) -> Tensor:
        from scipy.special import bdtrc

        thresholds, rows = self._within(budgets := self._budgets(alpha)), self.class_rows.cpu()
        least, failed = self._least_loss(), (thresholds == math.inf) & (rows > 0)
        clearly = torch.from_numpy(bdtrc(least.long().numpy() - 1, rows.numpy(), alpha)) < 0.025
        short = (least > rows * alpha) & (rows * alpha >= _FEWEST_MISSES)
        unreached = failed & (budgets >= 0) & (clearly | short)
        if classes := (unreached if self.by_class else failed).nonzero()[:, 0].tolist():
            reach = [
                f"{1 - least[k] / rows[k]:.3f}{f' for class {k}' * self.by_class} (the {rows[k]} "
                "images that set the threshold must reach "
                f"{1 - budgets[k].clamp(min=0) / rows[k]:.3f})"
                for k in classes[:MOST_NAMED]
            ]
            nothing = float(least.sum()) > 0.6 * int(rows.sum())
            units = " Check too that boxes and labels are in the targets' units and numbering."
            raise ValueError(
                f"A recall of {1 - alpha:g} cannot be reached: with all its detections kept, the "
                f"detector reaches {name_some(reach, len(classes))}. {_LOWER_THE_THRESHOLD}"
                + units
                * nothing
            )
        if rare := failed.nonzero()[:, 0].tolist():
            named = [f"class {k} is in {rows[k]}" for k in rare[:MOST_NAMED]]
            warn(
                f"Too few images show some classes to certify {level_in_words(alpha, self.delta)}: "
                f"{name_some(named, len(rare))}. These keep all their detections, and their recall "
                "is not guaranteed."
            )
        return thresholds if self.by_class else thresholds[0]

    def _warn_if_barely_reached(self, objects: CalibrationObjects) -> None:
        """Warn if new images may well miss more than alpha with all their detections kept."""
        classes, images = len(self.class_rows), self.class_rows.clamp(min=1)
        # A cell holds the objects of one class in one image.
        cells, places = (objects.images * classes + objects.labels).unique(return_inverse=True)
        shares = places.bincount((objects.scores == math.inf).double()) / places.bincount()
        means, squares = (
            (cells % classes).bincount(values, classes) / images for values in (shares, shares**2)
        )
        errors = ((squares - means**2).clamp(min=0) / images).sqrt()
        is_close = (self.thresholds.reshape(-1) < math.inf) & (means + 2 * errors > self.alpha)
        close = [
            f"{1 - means[label]:.3f} ± {errors[label]:.3f}{f' for class {label}' * self.by_class}"
            for label in is_close.nonzero()[:, 0].tolist()
        ]
        if close:
            warn(
                f"With all its detections kept, the detector's recall is "
                f"{name_some(close[:MOST_NAMED], len(close))}, within sampling error of the target "
                f"{1 - self.alpha:g}. The guarantee assumes that it can be reached. "
                f"{_LOWER_THE_THRESHOLD}"
            )

    def _margin(self, objects: CalibrationObjects, box_alpha: float) -> Tensor:
        """Give the least margin that will do at every threshold that one other image could give."""
        scores, labels = objects.scores, objects.labels
        more = self._budgets(self.alpha, int(self.by_class))
        loose = self._within(self._budgets(self.alpha, -int(self.by_class)) - 1)
        strict = self._within(more + (more >= 0))
        found = scores < math.inf
        perhaps = found & (scores <= loose[labels] * (1 - ROUNDING_TOLERANCE))
        surely = objects.images.bincount((found & (scores <= strict[labels])).double())
        self._require_images(images := int((surely > 0).sum()), "a found object", box_alpha, None)
        falls = perhaps.double() / surely.clamp(min=1)[objects.images]
        knots, total_loss, _, ends = class_risk.class_curves(
            torch.zeros_like(labels), objects.margins, falls, 1
        )
        over = total_loss > loss_budget(images, 0.0, box_alpha, None)
        return class_risk.first_within(knots, over, ends)[0]

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        each = self.class_rows.shape if self.by_class else ()
        return {"thresholds": each, "total_loss": self.knots.shape}

    def _in_layout(self, output: Tensor, *, alpha: float | None = None, **options: Any) -> Tensor:
        """Give the table with outer boxes, and only the kept detections as present."""
        self._require_fit()
        self._refuse_options(groups=options.get("groups"), weights=options.get("weights"))
        thresholds = self.thresholds
        if alpha is not None and check_rate(alpha, "alpha") != self.alpha:
            if self.box_alpha is not None:
                raise ValueError(
                    "The outer boxes hold for the objects found at the fitted alpha. For another "
                    "alpha, fit another rule."
                )
            thresholds = self._checked_thresholds(check_rate(alpha, "alpha"))
        margin = 0.0 if self.box_alpha is None else float(self.margins) + _MARGIN_TOLERANCE
        gain = margin * boxes.sides(output)
        table = torch.cat([output, output[..., :2] - gain, output[..., 2:4] + gain], dim=2)
        table[..., PRESENT] = self.score.region(output, thresholds)
        return table

    def _for_caller(self, result: dict[str, Tensor], given: Any, *, calibrated: bool) -> Any:
        return self._result(result["detections"], given or [], calibrated=calibrated)

    def _check_exportable(self) -> None:
        raise TypeError(
            "DetectionControl cannot be exported to ONNX. Export the detector alone, and keep "
            "the scores from rule.threshold on, or give its output to postprocess."
        )

    def _result(self, table: Tensor, detections: Any, *, calibrated: bool) -> list[dict[str, Any]]:
        """Pick the kept detections from the detector's own dicts, with masks and the like."""
        results = []
        for image, rows in zip(detections, table, strict=True):
            given = on_device_of(image["boxes"], as_float(image["boxes"], "boxes").reshape(-1, 4))
            kept = rows[: len(given), PRESENT] != 0
            own = {key: kept_entries(key, values, kept) for key, values in image.items()}
            if calibrated:
                own["probs"] = rows[: len(given), PROB][kept].to(given.dtype).to(given.device)
            if self.box_alpha is not None:
                own["outer_boxes"] = (
                    rows[: len(given), OUTER][kept].to(given.dtype).to(given.device)
                )
            results.append(own)
        return results

    def forward(  # type: ignore[override]
        self, detections: Any, *, alpha: float | None = None
    ) -> list[dict[str, Any]]:
        """Give the detections that are kept, in the form in which they came.

        Each entry that is as long as ``boxes`` is cut down with them, apart from ``image_id``,
        ``orig_size`` and ``size``.

        Args:
            detections: A dict for each image, as in ``fit``.
            alpha: Another miss rate than the fitted one. It needs no new fit, unless there is a
                ``box_alpha``.
        """
        table = self._in_layout(boxes.detection_table(detections), alpha=alpha)
        return self._result(table, detections, calibrated=False)
