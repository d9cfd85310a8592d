"""Object detection: box matching in front of conformal risk control.

A *table* is a padded CPU tensor ``(images, boxes, columns)`` of detections or of true objects (see
``_inputs/boxes.py``). An object's *finder* is the detection that is matched to it, and the object's
score is minus the finder's score (see ``score.py``).
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._inputs import boxes
from ..._inputs.arguments import check_alpha, check_rate
from ..._inputs.boxes import LABEL, PRESENT
from ..._inputs.samples import PaddingTally, Samples, SampleStatistics, numbered_as
from ..._inputs.values import check_not_empty, refuse_nan
from ..._tasks.base import Measure, WrapperResult
from ..._tasks.losses import Losses, missed_objects_by_class, missed_shares
from ..._tasks.matching import are_contained, match, matches_in
from ..base import Rule
from ..claims import Claim
from ..guarantees import percent, sentence
from ..risk import class_risk
from ..risk.budget import loss_budget
from .kept import kept_detections
from .outer_boxes import (
    MARGIN_TOLERANCE,
    append_outer_boxes,
    fit_margin,
    needed_margins,
    threshold_range,
)
from .recall import MissCurves, checked_thresholds, require_images, warn_if_barely_reached
from .score import ROUNDING_TOLERANCE, CalibrationObjects, FinderScore, object_scores

_Self = TypeVar("_Self", bound="DetectionControl")

_IMAGES_AT_ONCE = 256
#: A detector may give a few boxes that end before they begin. If more than one in so many do, the
#: boxes are taken to be in another format, and are refused.
_BOXES_PER_INVERTED = 10


class DetectionControl(Rule):
    """Choose a detector's confidence threshold so that its mean recall is at least 1 − α.

    Recall is computed for each image that has objects, and then averaged. An object is found by a
    kept detection of its class whose intersection over union is at least ``iou``. Detections and
    objects are matched one to one, highest confidence first. The method is conformal risk control,
    as in ``RiskControl``.

    The guarantee assumes that the detector can reach this recall with every detection kept. ``fit``
    raises an error if the calibration images show that it cannot. With ``by_class``, a rare class
    may get only a warning, and no guarantee.

    With ``box_alpha``, each kept detection also gets an enlarged box, called its outer box. Each
    side moves outwards by the box's width or height times a learnt factor, the ``margin``. Two
    guarantees then hold:

    - Recall: on average, at most a share ``alpha`` of an image's objects is missed.
    - Containment: on average over images with a found object, at most a share ``box_alpha`` of the
      found objects sticks out of its outer box.

    So on average at most ``alpha + box_alpha`` of an image's objects is missed or sticks out.

    The same calibration images serve for both the threshold and the margin. To keep both guarantees
    despite that, ``fit`` picks a slightly larger margin than those images need.

    Args:
        alpha: The highest allowed mean share of missed objects.
        iou: The least intersection over union at which a detection finds an object.
        box_alpha: If given, detections get ``"outer_boxes"``. It is the allowed share of found
            objects that stick out of them.
        by_class: Give each class its own threshold, and so its own guarantee over the images that
            contain it. A class in too few images keeps all its detections.
        delta: If given, your own calibration reaches the recall with probability 1 − δ. With
            ``by_class``, that applies to each class separately. It does not apply to the outer
            boxes.

    Example:
        >>> truth = [{"boxes": [[0, 0, 9, 9]], "labels": [1]}] * 99
        >>> found = [{**truth[0], "scores": [k / 100]} for k in range(1, 100)]
        >>> round(float(DetectionControl(alpha=0.1).fit(found, truth).threshold), 2)
        0.1

    References:
        Angelopoulos, Bates, Fisch, Lei and Schuster (2024). Conformal Risk Control.
        https://arxiv.org/abs/2208.02814
    """

    answer_key = "detections"
    #: The threshold on object scores, which is minus the lowest detection score that is kept.
    #: Infinity keeps everything. It is one number, or with ``by_class`` one for each class.
    thresholds: Tensor
    #: With ``box_alpha``, the one margin of the outer boxes.
    margins: Tensor
    #: The fields of ``MissCurves``, kept so that another alpha needs no new fit. ``class_rows`` is
    #: its ``n_images``, and ``class_ends`` its ``ends``.
    knots: Tensor
    total_loss: Tensor
    class_rows: Tensor
    class_ends: Tensor
    # These columns of ``_summarise`` have an entry for each object. Joining the batches drops the
    # entries that are not "counted", which are padding and crowd regions.
    _ragged = ("scores", "labels", "counted", "margins")
    _nonzero_columns = ("counted",)

    def __init__(
        self,
        alpha: float = 0.1,
        *,
        iou: float = 0.5,
        box_alpha: float | None = None,
        by_class: bool = False,
        delta: float | None = None,
    ) -> None:
        score = FinderScore(iou)
        super().__init__(score, alpha, seed=0)
        self.iou = score.iou
        self.by_class = bool(by_class)
        self.box_alpha = None
        if box_alpha is not None:
            self.box_alpha = check_alpha(box_alpha, "box_alpha")
        self.delta = None
        if delta is not None:
            self.delta = check_rate(delta, "delta")

    @property
    def threshold(self) -> Tensor:
        """The lowest confidence that is kept. With ``by_class``, it is indexed by label."""
        self._require_fit()
        return (-self.thresholds).clamp(min=0)

    @property
    def margin(self) -> Tensor | None:
        """With ``box_alpha``, the share of a box's width and height that each side gains."""
        self._require_fit()
        if self.box_alpha is None:
            return None
        return self.margins.clone()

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
        chunks = []
        for images in _chunks_of_images(detections, targets):
            index = torch.arange(images.start, images.stop)
            with numbered_as(index):
                detection_table = boxes.detection_table(detections[images])
                object_table = boxes.object_table(targets[images])
            chunks.append(self._calibration_scores(Samples(index, detection_table, object_table)))
        self.calibrate(self._joined(chunks))
        return self

    def _check_enough_samples(self, n_samples: int) -> None:
        # Asking for a budget raises if the images are too few.
        if not self.by_class:
            loss_budget(n_samples, 0.0, self.alpha, self.delta)
        if self.box_alpha is not None:
            loss_budget(n_samples, 0.0, self.box_alpha, None)

    def _layout(self, samples: Samples) -> dict[str, Any]:
        return {}

    def _summarise(self, samples: Samples) -> dict[str, Tensor]:
        self._refuse_options(groups=samples.groups, weights=samples.weights)
        refuse_nan(samples.output, "A detection")
        detections = samples.output.double()
        objects = samples.target
        matches = match(detections, objects, self.iou)
        finders = matches.of_finding_detections(detections)
        return {
            # For each object:
            "scores": object_scores(finders),
            "labels": objects[..., LABEL].long(),
            "counted": matches.counted,
            "margins": needed_margins(finders, objects).where(matches.found_by >= 0, 0),
            # For each image, its number of detections, and of those that end before they begin:
            "detected": (detections[..., PRESENT] != 0).sum(dim=1),
            "inverted": (boxes.sides(detections) < 0).any(dim=2).sum(dim=1),
        }

    def _calibrate(self, statistics: SampleStatistics) -> None:
        n_inverted = statistics["inverted"]
        if _BOXES_PER_INVERTED * n_inverted.sum() > statistics["detected"].sum():
            boxes.refuse_inverted(n_inverted > 0, "A detection's box ends before it begins")

        objects = self._calibration_objects(statistics)
        curves = MissCurves.from_objects(objects)
        self.store(
            knots=curves.knots,
            total_loss=curves.total_loss,
            class_rows=curves.n_images,
            class_ends=curves.ends,
        )
        # With by_class, a class in too few images only gets a warning, unless there is no object.
        if not self.by_class or len(objects.labels) == 0:
            require_images(int(curves.n_images.sum()), "an object", self.alpha, self.delta)
        self.store(thresholds=checked_thresholds(curves, self.alpha, self.delta, self.by_class))
        warn_if_barely_reached(objects, curves, self.thresholds, self.alpha, self.by_class)

        if self.box_alpha is not None:
            strictest, loosest = threshold_range(curves, self.alpha, self.delta, self.by_class)
            self.store(margins=fit_margin(objects, strictest, loosest, self.box_alpha))

    def _calibration_objects(self, statistics: SampleStatistics) -> CalibrationObjects:
        entries = statistics.entries  # one for each object, without the padding
        assert entries is not None
        # Each object's image, numbered from 0 among the calibration images.
        images = torch.searchsorted(statistics.index, entries.index)
        labels = entries["labels"]
        if not self.by_class:
            labels = torch.zeros_like(labels)
        return CalibrationObjects(images, labels, entries["scores"], entries["margins"])

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        threshold_shape: Sequence[int] = ()
        if self.by_class:
            threshold_shape = self.class_rows.shape
        return {"thresholds": threshold_shape, "total_loss": self.knots.shape}

    def forward(  # type: ignore[override]
        self, detections: Any, *, alpha: float | None = None
    ) -> list[dict[str, Any]]:
        """Return each image's dict, with only the detections that pass the threshold.

        Every entry with one value per box, such as ``masks``, is filtered too. ``image_id``,
        ``orig_size`` and ``size`` are never filtered.

        Args:
            detections: A dict for each image, as in ``fit``.
            alpha: A different miss rate for this call. It cannot be used together with
                ``box_alpha``.
        """
        table = self._result_in_layout(boxes.detection_table(detections), alpha=alpha)
        return self._kept_detections(table, detections, calibrated=False)

    def _result_in_layout(
        self, output: Tensor, *, alpha: float | None = None, **options: Any
    ) -> Tensor:
        """Give a copy of the detections' table, in which ``PRESENT`` marks only the kept ones.

        It also has columns for the outer boxes, which without ``box_alpha`` equal the boxes.
        """
        self._require_fit()
        self._refuse_options(groups=options.get("groups"), weights=options.get("weights"))
        thresholds = self._thresholds_at(alpha)
        margin = 0.0
        if self.box_alpha is not None:
            margin = float(self.margins) + MARGIN_TOLERANCE
        table = append_outer_boxes(output, margin)
        table[..., PRESENT] = self.score.region(output, thresholds)
        return table

    def _thresholds_at(self, alpha: float | None) -> Tensor:
        """Give the fitted thresholds, or work out those of a caller's other ``alpha``."""
        if alpha is None:
            return self.thresholds
        alpha = check_rate(alpha, "alpha")
        if alpha == self.alpha:
            return self.thresholds
        if self.box_alpha is not None:
            raise ValueError(
                "The outer boxes hold for the objects found at the fitted alpha. For another "
                "alpha, fit another rule."
            )
        return checked_thresholds(self._miss_curves(), alpha, self.delta, self.by_class)

    def _miss_curves(self) -> MissCurves:
        return MissCurves(
            self.knots.cpu(), self.total_loss.cpu(), self.class_rows.cpu(), self.class_ends.cpu()
        )

    def _kept_detections(
        self, table: Tensor, detections: Any, *, calibrated: bool
    ) -> list[dict[str, Any]]:
        """Cut the detector's own dicts down to what :meth:`_result_in_layout` kept in ``table``.

        ``calibrated`` says that a calibrator came first. The dicts then get its "probs" too.
        """
        has_margin = self.box_alpha is not None
        return [
            kept_detections(image, image_table, with_probs=calibrated, with_outer_boxes=has_margin)
            for image, image_table in zip(detections, table, strict=True)
        ]

    def _for_caller(self, result: dict[str, Tensor], detections: Any, *, calibrated: bool) -> Any:
        return self._kept_detections(result["detections"], detections or [], calibrated=calibrated)

    def _guarantee(self) -> str:
        within = []
        if self.by_class:
            within.append("class")
        missed = percent(self.alpha)
        claim = f"The mean share of a new image's objects that is missed is at most {missed}"
        recall = sentence(claim, within=within, delta=self.delta)
        if self.box_alpha is None:
            return recall
        sticking_out = percent(self.box_alpha)
        return f"{recall} On average, at most {sticking_out} of those found exceed their outer box."

    def _claims(self) -> list[Claim]:
        def losses(result: WrapperResult, objects: Tensor) -> Losses:
            matches = matches_in(result, objects, self.iou)
            return missed_shares(matches.found_by >= 0, matches.counted)

        def class_losses(result: WrapperResult, objects: Tensor) -> Losses:
            return missed_objects_by_class(objects, matches_in(result, objects, self.iou))

        def box_losses(result: WrapperResult, objects: Tensor) -> Losses:
            matches = matches_in(result, objects, self.iou)
            is_contained = are_contained(result["detections"], objects, matches)
            return missed_shares(is_contained, matches.found_by >= 0)

        n_images = self.class_rows.tolist()
        basis = class_risk.basis([n_images], self.alpha, self.delta)
        recall = Claim("recall", self.alpha, losses, basis, class_losses=class_losses)
        if self.by_class:
            recall = recall._replace(losses=class_losses, cell_kind="class")
        if self.box_alpha is None:
            return [recall]
        # The margin comes from the images with a found object, which are at least so many.
        n_with_a_find = int(max(n_images) * (1 - self.alpha))
        box_basis = class_risk.basis([[n_with_a_find]], self.box_alpha, None)
        return [recall, Claim("box_coverage", self.box_alpha, box_losses, box_basis)]

    def _lowest_kept_score(self, alpha: float | None) -> float:
        """Give the lowest detection score that is kept, among the classes that the fit has seen.

        An ``alpha`` of None stands for the fitted one.
        """
        thresholds = self.thresholds
        if alpha is not None:
            curves = self._miss_curves()
            thresholds = curves.thresholds_within(curves.budgets(alpha, self.delta))
        is_seen = self.class_rows.cpu() > 0
        loosest = float(thresholds.cpu().reshape(-1)[is_seen].max())
        return -loosest * (1 - ROUNDING_TOLERANCE)

    def _check_exportable(self) -> None:
        raise TypeError(
            "DetectionControl cannot be exported to ONNX. Export the detector alone, and keep "
            "the scores from rule.threshold on, or give its output to postprocess."
        )

    def measures(self) -> dict[str, Measure]:
        from ...metrics.detection import detection_measures

        return detection_measures(self.iou, self.box_alpha is not None)


def _chunks_of_images(detections: Sequence[Any], targets: Sequence[Any]) -> Iterator[slice]:
    """Cut the images into slices, each of which becomes one table.

    A table is padded to its most crowded image, so a slice ends where it would be mostly padding.
    """
    start = 0
    padding = PaddingTally()
    for index, (detected, target) in enumerate(zip(detections, targets, strict=True)):
        n_boxes = len(detected.get("boxes", ())) + len(target.get("boxes", ()))
        if index - start == _IMAGES_AT_ONCE or not padding.can_add(1, n_boxes):
            yield slice(start, index)
            start = index
            padding = PaddingTally()
        padding.add(1, n_boxes)
    yield slice(start, len(targets))
