"""What the refitting methods share: calling a learner, and a limit on how often.

A *learner* is a function ``learner(x, y)`` that trains a model. It returns a *predictor*, which is
a function from x to outputs. A ``Table`` is x or y in the caller's own type (see ``tables.py``).
"""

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
from .learners import SklearnLearner
from .ridge import Ridge
from .tables import Table, as_table, column_names, count_samples

Predictor = Callable[[Any], Any]
Learner = Callable[[Any, Any], Predictor]
_Item = TypeVar("_Item")
_Self = TypeVar("_Self", bound="Refitter")

#: The default of ``max_refits``.
MAX_REFITS = 10_000
#: A higher label than this is no class index.
MOST_CLASSES = 1_000_000
#: Float64 intervals grow by this share of their ends' size, for the rounding of their arithmetic.
_FLOAT64_ROUNDING = 5e-14


class Refitter(ABC):
    """Fits ``learner(x, y)``, which returns a function from x to outputs, many times over."""

    #: Tells one fit from another.
    _fit_id: str | None = None
    #: After a fit on classes, the label of each column of the outputs, as in scikit-learn.
    classes_: np.ndarray[Any, Any] | None = None

    def __init__(self, learner: Learner, max_refits: int, progress: bool) -> None:
        is_model_or_class = hasattr(learner, "get_params") or isinstance(learner, nn.Module | type)
        if is_model_or_class or not callable(learner):
            raise TypeError(
                f"learner must be a function learner(x, y) that returns a predictor, got "
                f"{learner!r} from {type(learner).__module__}. Use torchcp_lite.Ridge(),"
                " SklearnLearner(estimator) or LightningLearner(...)."
            )
        self.learner = learner
        self.progress = progress
        self.max_refits = check_integer(max_refits, "max_refits", 1)
        self._fitted = False

    @abstractmethod
    def _fit(self, x: Table, y: Table, target: Tensor) -> None:
        """Learn, and change ``self`` only once nothing can fail. ``target`` is ``y``'s tensor."""

    @property
    @abstractmethod
    def _has_one_class_each(self) -> bool:
        """Whether each sample's target is one class."""

    def fit(self: _Self, x: ArrayLike, y: ArrayLike) -> _Self:
        """Learn from all the samples. The learner gets ``x`` and ``y`` in the types that you pass.

        With a ``SklearnLearner``, labels may be strings. The attribute ``classes_`` then lists them
        in the order of the output's columns.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
        """
        classes = None
        if holds_text(y):
            classes, y = self._number_labels(y)
        target = as_tensor(y, "y").detach()
        x = as_table(x, "x")
        y = as_table(y, "y")
        if count_samples(x) != len(target):
            raise ValueError(
                f"x has {count_samples(x)} samples but y has {len(target)}; pass one target for "
                "each sample."
            )
        check_not_empty(len(target))
        refuse_non_finite(target, "y")
        if self._has_one_class_each:
            n_classes = count_classes(target)
            if n_classes and classes is None:
                classes = np.arange(n_classes)

        # Training reads classes_, so it is set first, and put back if the fit fails.
        earlier_classes = self.classes_
        self.classes_ = classes
        try:
            self._fit(x, y, target)
        except BaseException:
            self.classes_ = earlier_classes
            raise
        #: The column names of ``x``; empty unless it is a data frame.
        self._columns = column_names(x)
        self._fit_id = uuid.uuid4().hex
        self._fitted = True
        return self

    def _number_labels(self, y: ArrayLike) -> tuple[np.ndarray[Any, Any], Tensor]:
        """Give the distinct strings of ``y`` in order, and each sample's index among them."""
        entries = text_per_sample(y)
        if not (isinstance(self.learner, SklearnLearner) and self._has_one_class_each):
            raise TypeError(
                f"y holds text such as {entries[0]!r}, which needs a SklearnLearner and a score "
                "for one class, such as score=LAC(). For any other learner, pass class indices."
            )
        labels = []
        for label in entries:
            if isinstance(label, list) and len(label) == 1:  # y is a column
                label = label[0]
            if not isinstance(label, str):
                raise ValueError(
                    f"y holds {label!r} among its strings. Drop samples without a label."
                )
            labels.append(label)
        names = sorted(set(labels))
        return np.array(names), from_names(labels, names, multilabel=False)

    def _read_call_input(self, x: ArrayLike) -> Table:
        """Give new inputs as a table, checked against what ``fit`` saw."""
        if not self._fitted:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit(x, y) first.")
        columns = column_names(x)
        if columns and self._columns and columns != self._columns:
            raise ValueError(
                f"x has the columns {columns}, but fit saw {self._columns}. Pass the same columns, "
                "in the same order."
            )
        return as_table(x, "x")

    def _check_refits(self, n_refits: int, cheaper: str) -> None:
        """Refuse a job of more than ``max_refits``. ``cheaper`` lists what to use instead."""
        if n_refits > self.max_refits:
            raise ValueError(
                f"This {type(self).__name__} needs {n_refits:,} refits, past the limit of "
                f"{self.max_refits:,}. Cheaper are {cheaper}. To run it anyway, pass "
                f"max_refits={n_refits}."
            )

    def _with_progress(self, items: Sequence[_Item], unit: str) -> Iterable[_Item]:
        name = type(self).__name__
        return tqdm(items, desc=name, unit=unit, delay=1, leave=False, disable=not self.progress)

    def _train(self, x: Table, y: Table, n_classes: int | None = None) -> "Outputs":
        """Run the learner once, and give its predictor.

        ``n_classes`` counts all classes, of which ``y`` may lack some. With None, as in regression,
        the predictor's outputs get no columns for missing classes.
        """
        if self.classes_ is not None and self.classes_.dtype.kind == "U":
            # The labels came as strings, and ``y`` holds their indices. The estimator gets the
            # strings back, since its class_weight may name them.
            labels = self.classes_[np.asarray(y)]
            predictor = cast("SklearnLearner", self.learner)(x, labels, self.classes_)
        else:
            predictor = self.learner(x, y)
        if not callable(predictor):
            raise TypeError(
                f"The learner returned a {type(predictor).__name__}; expected a function from x to "
                "outputs. For an estimator, return its predict method."
            )
        if n_classes is None:
            return Outputs(predictor, seen_classes=0, unseen_classes=0)
        n_seen = int(as_tensor(y, "y").max()) + 1
        return Outputs(predictor, seen_classes=n_seen, unseen_classes=max(0, n_classes - n_seen))


class Room(NamedTuple):
    """The tolerance for ties: how far another batch size's rounding may move an output.

    Pickles hold this class's name, its fields' names and the attribute ``_room``, so those stay.
    """

    #: The tolerance as a share of the output's size.
    error: float = 0.0
    #: For each target, the least tolerance, since an output near 0 has as much rounding error as an
    #: output of typical size. None sets no such floor.
    least: Tensor | None = None

    def tie_tolerance(self, size: Tensor) -> Tensor:
        """Give the tolerance for outputs of these sizes."""
        tolerance = self.error * size
        if self.least is None:
            return tolerance
        return tolerance.maximum(self.least.to(tolerance).squeeze())

    def widen(self, intervals: Tensor, size: Tensor) -> Tensor:
        """Move both ends of float64 ``(..., 2)`` intervals outwards by :meth:`tie_tolerance`."""
        tolerance = self.tie_tolerance(size)
        return intervals + torch.stack([-tolerance, tolerance], dim=-1)


class Resampler(Refitter):
    """A refitting method that gives regions."""

    #: The tolerance for ties, which a fit for regression sets.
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
        if score is None:
            score = Residual()
        self.score = score
        check_instance(self.score, "score", Score, "Residual() or LAC()")
        if self.score.learns:
            raise ValueError(
                f"{self.score!r} learns from samples of its own, and this method has none to "
                "spare. Fix its parameters, or use SplitConformal."
            )
        if type(learner) is Ridge and not self._has_closed_form:
            raise ValueError(
                f"Ridge predicts points, which goes with the Residual score, not with "
                f"{type(self.score).__name__}. Pass a learner whose outputs that score expects."
            )
        self.alpha = check_alpha(alpha)
        self.score = self.score._at_alpha(self.alpha)
        self.seed = check_integer(seed, "seed")

    @abstractmethod
    def __call__(
        self, x: ArrayLike, *, alpha: float | None = None, u: ArrayLike | None = None
    ) -> Tensor:
        """The region of each new sample."""

    @abstractmethod
    def predict(self, x: ArrayLike) -> Tensor:
        """The learner's own output for new samples."""

    @property
    def _has_closed_form(self) -> bool:
        """Whether formulas give what refitting would, as they do for ``Ridge``."""
        return type(self.learner) is Ridge and self.score._is_plain_residual

    @property
    def _is_regression(self) -> bool:
        return self.score._prediction_task().regression

    @property
    def _has_one_class_each(self) -> bool:
        return not (self._is_regression or self.score._prediction_task().multilabel)

    @property
    def _regression_score(self) -> RegressionScore:
        """The score, for code that runs only in regression."""
        return cast("RegressionScore", self.score)

    def _check_bounds(self, target: Tensor) -> None:
        if self._is_regression:
            self._regression_score._check_bounds(target)

    def _rank(self, n_scores: int, alpha: float | None) -> int:
        """Give the conformal rank; ``n_scores + 1``, with a warning, if the scores are too few."""
        if alpha is None:
            return plain_rank(n_scores, self.alpha, self.score.tails)
        return plain_rank(n_scores, check_rate(alpha, "alpha"), self.score.tails)

    def _tolerance_for(self, outputs: Tensor) -> Room:
        """Give the tolerance for ties among outputs like these.

        For sets it is 0, since their scores apply a tolerance themselves.
        """
        if not self._is_regression:
            return Room()
        error = relative_error(outputs.dtype)
        sizes = self._regression_score.band(outputs).size()
        return Room(error, least=error * typical_size(sizes))

    def _entry_thresholds(self, outputs: Tensor, u: ArrayLike | None) -> Tensor:
        """Give ``(N, K)``: the least threshold at which each class enters the set."""
        outputs, u = self.score._inputs(outputs, u)
        return cast("SetScore", self.score).entry_thresholds(outputs, u)

    def _finish_intervals(self, intervals: Tensor, float64: bool) -> Tensor:
        """Clip float64 intervals to the score's bounds, and bring them to the targets' precision.

        That is float32, unless ``float64`` is set. Float64 intervals are widened a little, so that
        a target which ties with an end stays inside, however the end was rounded.
        """
        if not float64:
            return self._regression_score._clipped(intervals.float())
        tolerance = _FLOAT64_ROUNDING * intervals.abs().nan_to_num(posinf=0).sum(-1, keepdim=True)
        widened = intervals + torch.cat([-tolerance, tolerance], dim=-1)
        return self._regression_score._clipped(widened)


class Outputs:
    """Wraps a predictor, to give its outputs as a tensor, in eval mode, with every class.

    A model that never saw the highest labels may have no columns for them. They get logits of -inf.
    """

    def __init__(self, predictor: Predictor, seen_classes: int, unseen_classes: int) -> None:
        self.predictor = predictor
        #: One more than the highest label that the model trained on, or 0 if that does not matter.
        self.seen = seen_classes
        #: How many classes lie beyond that label.
        self.unseen = unseen_classes

    def __call__(self, x: Table) -> Tensor:
        module = self.predictor if isinstance(self.predictor, nn.Module) else nn.Identity()
        with torch.no_grad(), eval_mode(module):
            output = as_tensor(self.predictor(x), "The predictor's output").detach()
        n_samples = count_samples(x)
        if n_samples == 1 and output.shape[:1] != (1,):  # the predictor squeezed the sample axis
            output = output[None]
        if output.shape[:1] != (n_samples,):
            raise ValueError(
                f"The predictor gave shape {tuple(output.shape)} for {n_samples} samples; "
                "expected one output for each sample."
            )
        has_seen_classes_only = self.seen > 1 and output.shape[1:] == (self.seen,)
        if self.unseen and has_seen_classes_only:
            output = nn.functional.pad(output, (0, self.unseen), value=-math.inf)
        return output


def count_classes(target: Tensor) -> int | None:
    """Give one more than the highest label, or None unless each sample has just one label."""
    if target.numel() != len(target):
        return None
    return check_integer(int(target.max()), "The highest class label", most=MOST_CLASSES) + 1


def check_unchanged(predictor: Outputs, x: Table, output: Tensor) -> None:
    """Raise unless the first fold's predictor still gives the ``output`` that it gave for ``x``.

    If it does not, the later fits have trained it further, also on the samples that it held out.
    """
    if not torch.allclose(predictor(x).double(), output.double(), rtol=1e-5, atol=1e-6):
        raise ValueError(
            "The first fold's predictor gives other outputs after the later fits. The learner "
            "must build a new model at each call (clone an estimator), and predict without noise."
        )


def ridge_tolerance(x: Table, target: Tensor) -> Room:
    """Give the tolerance for ties with ``Ridge``, by the precision of its features.

    Ridge computes in float64, but its features may be another model's outputs, and so carry the
    rounding error of their own dtype.
    """
    deviations = (target.double() - target.double().mean(dim=0)).abs()
    return Room(least=relative_error(as_tensor(x, "x").dtype) * typical_size(deviations))
