"""The metrics that tasks name, as measures of a pipeline's answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.logits import class_count, with_class_axis
from .._inputs.samples import Samples
from .._inputs.targets import class_labels
from .._tasks.base import PADDING, Measure, Task, WrapperResult
from .._tasks.candidates import Candidates, classification
from .._tasks.regions import truth_classes
from .._torch.tensors import per_sample
from .base import ExactMetric, share_among, share_by_sample, target_sums, total_and_count
from .calibration_error import ExpectedCalibrationError
from .conditional import GroupCoverage, distinct_groups, worst_coverage
from .proper import BrierScore, LogLoss
from .regions import Coverage, EmptyRate, IntervalScore, IntervalWidth, SetSize, set_sizes


def of_metric(metric: ExactMetric, key: str) -> Measure:
    """``metric`` of the answer's entry ``key``."""
    return Measure(lambda answer, target: metric.statistics(answer[key], target), metric.value)


def output_measures(task: Task) -> dict[str, Measure]:
    """How good the probabilities are, before and after the calibrator."""
    if isinstance(task, Candidates):
        return _candidate_output_measures(task)
    kinds: dict[str, tuple[Callable[..., ExactMetric], str]] = {
        "ece": (ExpectedCalibrationError, "logits"),
        "ece_uncalibrated": (ExpectedCalibrationError, "uncalibrated"),
        "brier": (BrierScore, "logits"),
        "log_loss": (LogLoss, "logits"),
    }
    options = {
        "from_logits": True,
        "multilabel": task.multilabel,
        "ignore_index": task.ignore_index,
    }
    measures = {name: of_metric(kind(**options), key) for name, (kind, key) in kinds.items()}

    def accuracy(answer: WrapperResult, target: Tensor) -> Tensor:
        data = classification(task.multilabel, task.ignore_index).read(answer["logits"], target)
        sums = data.values.new_zeros(2, dtype=torch.float64)
        for logits, labels, _ in data.pooled().blocks():
            sums += total_and_count(with_class_axis(logits).argmax(dim=1) == labels)
        return sums

    measures["accuracy"] = Measure(accuracy)
    return {name: measures[name] for name in task.output_metrics}


def _converted(
    measure: Measure, key: str, convert: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Measure:
    """Apply a measure to what ``convert`` makes of the answer's entry ``key`` and the target."""

    def statistics(answer: WrapperResult, target: Tensor) -> Tensor:
        values, labels = convert(answer[key], target)
        return measure.statistics({key: values}, labels)

    return measure._replace(statistics=statistics)


def _candidate_output_measures(task: Candidates) -> dict[str, Measure]:
    """Judge probabilities among the candidates; for accuracy, a truth outside them is an error."""

    def among(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        data = task.read(logits, target)
        return data.values, data.labels

    def accuracy(answer: WrapperResult, target: Tensor) -> Tensor:
        logits = answer["logits"]
        top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
        right, counted = task.hits(top & (logits > -torch.inf), target)
        return total_and_count(right[counted])

    mark = PADDING if task.ignore_index is None else task.ignore_index
    measures = {
        name: _converted(measure, "uncalibrated" if name == "ece_uncalibrated" else "logits", among)
        for name, measure in output_measures(classification(task.multilabel, mark)).items()
    }
    return measures if task.multilabel else measures | {"accuracy": Measure(accuracy)}


def region_measures(task: Task, alpha: float) -> dict[str, Measure]:
    """Coverage and size, and the sums behind the figures of sets."""
    if isinstance(task, Candidates):
        plain = region_measures(classification(task.multilabel, task.ignore_index), alpha)
        del plain["worst_class_coverage"]
        return {name: _converted(m, "sets", task.sets_as_classes) for name, m in plain.items()}
    marks = task.marks
    layout: dict[str, Any] = {"multilabel": task.multilabel, "class_axis": 1}
    metrics = {
        "coverage": Coverage(joint=task.whole_samples, **layout, **marks),
        "set_size": SetSize(**layout, ignore_index=task.ignore_index),
        "empty_rate": EmptyRate(**layout, ignore_index=task.ignore_index),
        "interval_width": IntervalWidth(side=task.side if task.open_ended else "both", **marks),
        "interval_score": IntervalScore(alpha, side=task.side, **marks),
    }
    measures = {name: of_metric(metrics[name], task.region_key) for name in task.region_metrics}

    def sizes(answer: WrapperResult, target: Tensor) -> Tensor:
        return set_sizes(answer["sets"], target, task.multilabel, **marks).bincount()

    def by_target(answer: WrapperResult, target: Tensor) -> Tensor:
        covered, counted = task.hits(answer["intervals"], target)
        several = covered.ndim == 2 and covered.shape[1] > 1
        return target_sums(covered, counted, covered.shape[1]) if several else torch.zeros(2, 0)

    if task.regression:
        measures["worst_target_coverage"] = Measure(by_target, worst_coverage)
    else:
        measures["set_sizes"] = Measure(sizes, None)
        # Multi-label sets of three axes may be masks without a label axis, of any height.
        measures |= _class_measures(task, unknown=(3,) if task.multilabel else ())
    return measures


class _Cells(NamedTuple):
    """For each class in each row: the class, its covered truths, and all its truths."""

    classes: int
    label: Tensor
    covered: Tensor
    counted: Tensor

    @classmethod
    def of(cls, task: Task, sets: Tensor, target: Tensor) -> "_Cells":
        covered, counted = task.hits(sets, target)
        classes = class_count(sets)
        label = per_sample(truth_classes(target, counted, task.multilabel))
        cell = label + classes * torch.arange(len(label), device=label.device)[:, None]
        tallies = [
            cell[per_sample(m)].bincount(minlength=len(label) * classes) for m in (covered, counted)
        ]
        present = tallies[1].nonzero()[:, 0]
        return cls(classes, present % classes, *(tally[present].double() for tally in tallies))

    def totals(self, *values: Tensor) -> Tensor:
        """``(len(values), classes)`` sums over the rows."""
        stacked = torch.stack(values)
        return stacked.new_zeros(len(values), self.classes).index_add_(1, self.label, stacked)


def _class_measures(task: Task, unknown: tuple[int, ...] = ()) -> dict[str, Measure]:
    def coverage(answer: WrapperResult, target: Tensor) -> Tensor:
        if answer["sets"].ndim in unknown:
            return torch.zeros(3, 0)
        cells = _Cells.of(task, answer["sets"], target)
        return cells.totals(cells.covered, cells.counted, cells.counted.square())

    # The third row, of squared counts, tells the figure how much chance explains.
    return {"worst_class_coverage": Measure(coverage, worst_coverage)}


def by_class_measures(task: Task) -> dict[str, Measure]:
    """Also the largest of the classes' missed shares, each over the rows that contain it."""

    def shares(answer: WrapperResult, target: Tensor) -> Tensor:
        cells = _Cells.of(task, answer["sets"], target)
        return cells.totals(cells.covered / cells.counted, torch.ones_like(cells.counted))

    risk = Measure(shares, lambda sums: 1 - worst_coverage(sums))
    return {**_class_measures(task), "worst_class_risk": risk}


def found_measures(task: Task) -> dict[str, Measure]:
    """Give the share of a sample's labels or object pixels that is found, and of a mask flagged."""

    def recall(answer: WrapperResult, target: Tensor) -> Tensor:
        return share_by_sample(*map(per_sample, task.hits(answer["sets"], target)))

    def flagged(answer: WrapperResult, target: Tensor) -> Tensor:
        sets = answer["sets"]
        if sets.ndim < 3 or task.class_axis == -1:
            return torch.zeros(0)
        return total_and_count(sets[task.labelled(target).reshape(sets.shape)])

    return {"recall": Measure(recall), "flagged_share": Measure(flagged)}


def group_tallies(task: Task, rows: Samples) -> dict[int | str, Tensor]:
    """Count each group's covered truths and all its truths. The rows' output is their regions."""
    names = distinct_groups(rows.groups)
    metric = GroupCoverage(
        names, joint=task.whole_samples, multilabel=task.multilabel, **task.marks
    )
    data = rows.output, rows.target
    data = task.sets_as_classes(*data) if isinstance(task, Candidates) else data
    tallies = metric.statistics(*data, rows.groups).T.cpu()
    return dict(zip(names, tallies, strict=True))


def operating_point_measures() -> dict[str, Measure]:
    """The share that is flagged and the three rates, with the labels pooled."""
    parts = {
        "flagged_share": lambda flagged, positive: (flagged, torch.ones_like(flagged)),
        "precision": lambda flagged, positive: (positive, flagged),
        "recall": lambda flagged, positive: (flagged, positive),
        "false_positive_rate": lambda flagged, positive: (flagged, ~positive),
    }

    def measure(masks: Any) -> Measure:
        def sums(answer: WrapperResult, target: Tensor) -> Tensor:
            positive = class_labels(target, answer["flagged"], multilabel=True) != 0
            return share_among(*masks(answer["flagged"], positive))

        return Measure(sums)

    return {name: measure(masks) for name, masks in parts.items()}
