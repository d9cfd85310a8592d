"""What the refitting methods share: calling a learner, and a limit on how often."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._errors import NotFittedError
from .._inputs.arguments import check_alpha, check_instance, check_integer, check_rate
from .._inputs.class_names import from_names, holds_text, text_per_sample
from .._inputs.values import check_not_empty, refuse_non_finite
from .._math.ties import relative_error, typical_size
from .._torch.modes import eval_mode
from .._torch.tensors import ArrayLike, as_tensor
from ..conformal.quantiles import plain_rank
from ..scores import RegressionScore, Residual, Score, SetScore
from ..scores.bands import Band
from .learners import SklearnLearner
from .ridge import Ridge
from .tables import Table, as_table, column_names, row_count

Predictor = Callable[[Any], Any]
Learner = Callable[[Any, Any], Predictor]
_Item = TypeVar("_Item")
_Self = TypeVar("_Self", bound="Refitter")

MAX_REFITS = 10_000
MOST_CLASSES = 1_000_000


class Refitter(ABC):
    """Fits ``learner(x, y)``, which returns a function from x to outputs, many times over."""

    #: Tells one fit from another.
    _fit_id: str | None = None
    #: After a fit on classes, the label of each column of the outputs, as in scikit-learn.
    classes_: np.ndarray[Any, Any] | None = None

    def __init__(self, learner: Learner, max_refits: int, progress: bool) -> None:
        if (
            hasattr(learner, "get_params")
            or isinstance(learner, nn.Module | type)
            or not callable(learner)
        ):
            raise TypeError(
                f"learner must be a function learner(x, y) that returns a predictor, got "
                f"{learner!r} from {type(learner).__module__}. Use torchcp_lite.Ridge(),"
                " SklearnLearner(estimator) or LightningLearner(...)."
            )
        self.learner, self.progress = learner, progress
        self.max_refits = check_integer(max_refits, "max_refits", 1)
        self._fitted = False

    @abstractmethod
    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        """Learn, and change ``self`` only once nothing can fail. ``target`` is ``y``'s tensor."""

    @property
    @abstractmethod
    def _one_class(self) -> bool:
        """Whether each sample's target is one class."""

    def fit(self: _Self, x: ArrayLike, y: ArrayLike) -> _Self:
        """Learn from all the samples. The learner gets them in the type in which they came.

        With a ``SklearnLearner``, labels may be strings; ``classes_`` then has their order.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
        """
        names, y = self._numbered(y) if holds_text(y) else (None, y)
        target = as_tensor(y, "y").detach()
        x, y = as_table(x, "x"), as_table(y, "y")
        if row_count(x) != len(target):
            raise ValueError(
                f"x has {row_count(x)} samples but y has {len(target)}; pass one target for each "
                "sample."
            )
        check_not_empty(len(target))
        refuse_non_finite(target, "y")
        count = count_classes(target) if self._one_class else None
        before, self.classes_ = (
            self.classes_,
            np.arange(count) if count and names is None else names,
        )
        try:
            self._fit(x, y, target)
        except BaseException:
            self.classes_ = before
            raise
        self._fitted, self._columns, self._fit_id = True, column_names(x), uuid.uuid4().hex
        return self

    def _numbered(self, labels: ArrayLike) -> tuple[np.ndarray[Any, Any], Tensor]:
        """Give the distinct strings among ``labels`` in order, and each label's place there."""
        rows = text_per_sample(labels)
        if not (isinstance(self.learner, SklearnLearner) and self._one_class):
            raise TypeError(
                f"y holds text such as {rows[0]!r}, which needs a SklearnLearner and a score for "
                "one class, such as score=LAC(). For any other learner, pass class indices."
            )
        flat = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in rows]
        if odd := [label for label in flat if not isinstance(label, str)]:
            raise ValueError(f"y holds {odd[0]!r} among its strings. Drop samples without a label.")
        names = sorted(set(flat))
        return np.array(names), from_names(flat, names, multilabel=False)

    def _new_rows(self, x: ArrayLike) -> Table:
        if not self._fitted:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit(x, y) first.")
        if (columns := column_names(x)) and self._columns and columns != self._columns:
            raise ValueError(
                f"x has the columns {columns}, but fit saw {self._columns}. Pass the same columns, "
                "in the same order."
            )
        return as_table(x, "x")

    def _allow(self, refits: int, cheaper: str) -> None:
        if refits > self.max_refits:
            raise ValueError(
                f"This {type(self).__name__} needs {refits:,} refits, past the limit of "
                f"{self.max_refits:,}. Cheaper are {cheaper}. To run it anyway, pass "
                f"max_refits={refits}."
            )

    def _with_progress(self, items: Sequence[_Item], unit: str) -> Iterable[_Item]:
        name = type(self).__name__
        return tqdm(items, desc=name, unit=unit, delay=1, leave=False, disable=not self.progress)

    def _train(self, x: Table, y: Table, classes: int | None = None) -> "Outputs":
        if self.classes_ is not None and self.classes_.dtype.kind == "U":
            # The estimator sees the strings, since a class_weight may name them.
            labels = self.classes_[np.asarray(y)]
            predictor = cast("SklearnLearner", self.learner)(x, labels, self.classes_)
        else:
            predictor = self.learner(x, y)
        if not callable(predictor):
            raise TypeError(
                f"The learner returned a {type(predictor).__name__}; expected a function from x to "
                "outputs. For an estimator, return its predict method."
            )
        seen = 0 if classes is None else int(as_tensor(y, "y").max()) + 1
        return Outputs(predictor, seen, max(0, (classes or 0) - seen))


class Outputs:
    """A predictor's outputs as a tensor, in eval mode, with a column for every class."""

    def __init__(self, predictor: Predictor, seen_classes: int, unseen_classes: int) -> None:
        self.predictor, self.seen, self.unseen = predictor, seen_classes, unseen_classes

    def __call__(self, x: Table) -> Tensor:
        module = self.predictor if isinstance(self.predictor, nn.Module) else nn.Identity()
        with torch.no_grad(), eval_mode(module):
            output = as_tensor(self.predictor(x), "The predictor's output").detach()
        if row_count(x) == 1 and output.shape[:1] != (1,):  # squeeze() took the row axis
            output = output[None]
        if output.shape[:1] != (row_count(x),):
            raise ValueError(
                f"The predictor gave shape {tuple(output.shape)} for {row_count(x)} samples; "
                "expected one output for each sample."
            )
        if self.unseen and output.ndim == 2 and output.shape[1] == self.seen > 1:
            output = nn.functional.pad(output, (0, self.unseen), value=-math.inf)
        return output


def check_unchanged(predictor: Outputs, x: Table, output: Tensor) -> None:
    """Refuse a first predictor that later fits have trained further, on its held-out rows too."""
    if not torch.allclose(predictor(x).double(), output.double(), rtol=1e-5, atol=1e-6):
        raise ValueError(
            "The first fold's predictor gives other outputs after the later fits. The learner "
            "must build a new model at each call (clone an estimator), and predict without noise."
        )


class Room(NamedTuple):
    """Room for ties: a share ``error`` of an output's size, and for each target at least this."""

    error: float = 0.0
    least: Tensor | None = None

    def at(self, size: Tensor) -> Tensor:
        """The room for outputs of this size."""
        room = self.error * size
        return room if self.least is None else room.maximum(self.least.to(room).squeeze())

    def around(self, intervals: Tensor, size: Tensor) -> Tensor:
        """Float64 ``intervals`` with that room on both sides."""
        return intervals + torch.stack([-self.at(size), self.at(size)], dim=-1)


def ridge_room(x: Table, target: Tensor) -> Room:
    """``Ridge`` computes in float64, but its features may come from a network."""
    deviations = (target.double() - target.double().mean(dim=0)).abs()
    return Room(least=relative_error(as_tensor(x, "x").dtype) * typical_size(deviations))


def finished(intervals: Tensor, float64: bool) -> Tensor:
    """Float64 intervals in the targets' precision, with a tie inside however it was rounded."""
    if not float64:
        return intervals.float()
    room = 5e-14 * intervals.abs().nan_to_num(posinf=0).sum(dim=-1, keepdim=True)
    return intervals + torch.cat([-room, room], dim=-1)


def count_classes(target: Tensor) -> int | None:
    """One more than the highest label, if ``target`` is one class for each row."""
    if target.numel() != len(target):
        return None
    return check_integer(int(target.max()), "The highest class label", most=MOST_CLASSES) + 1


class Resampler(Refitter):
    """A refitting method that gives regions."""

    _room = Room()

    def __init__(
        self,
        learner: Learner,
        score: Score | None,
        alpha: float,
        seed: int,
        max_refits: int,
        progress: bool,
    ) -> None:
        super().__init__(learner, max_refits, progress)
        self.score = Residual() if score is None else score
        check_instance(self.score, "score", Score, "Residual() or LAC()")
        if self.score.learns:
            raise ValueError(
                f"{self.score!r} learns from samples of its own, and this method has none to "
                "spare. Fix its parameters, or use SplitConformal."
            )
        if type(learner) is Ridge and not self._exact:
            raise ValueError(
                f"Ridge predicts points, which goes with the Residual score, not with "
                f"{type(self.score).__name__}. Pass a learner whose outputs that score expects."
            )
        self.alpha, self.seed = check_alpha(alpha), check_integer(seed, "seed")

    @property
    def _exact(self) -> bool:
        """Whether closed forms stand in for refitting."""
        return type(self.learner) is Ridge and self.score._is_plain_residual

    @property
    def _regression(self) -> bool:
        return self.score._prediction_task().regression

    @property
    def _one_class(self) -> bool:
        return not (self._regression or self.score._prediction_task().multilabel)

    def _band(self, outputs: Tensor) -> Band:
        return cast("RegressionScore", self.score).band(outputs)

    def _check_bounds(self, target: Tensor) -> None:
        if self._regression:
            cast("RegressionScore", self.score)._check_bounds(target)

    def _finished(self, intervals: Tensor, float64: bool) -> Tensor:
        return cast("RegressionScore", self.score)._clipped(finished(intervals, float64))

    def _entries(self, outputs: Tensor, u: ArrayLike | None) -> Tensor:
        return cast("SetScore", self.score).entry_thresholds(*self.score._inputs(outputs, u))

    def _room_for(self, outputs: Tensor) -> Room:
        if not self._regression:
            return Room()
        error = relative_error(outputs.dtype)
        return Room(error, error * typical_size(self._band(outputs).size()))

    def _rank(self, n: int, alpha: float | None) -> int:
        """The conformal rank among ``n`` scores; ``n + 1``, with a warning, if they are too few."""
        level = self.alpha if alpha is None else check_rate(alpha, "alpha")
        return plain_rank(n, level, self.score.tails)

    @abstractmethod
    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """The region of each new row."""

    @abstractmethod
    def predict(self, x: ArrayLike) -> Tensor:
        """The learner's own output for new rows."""
