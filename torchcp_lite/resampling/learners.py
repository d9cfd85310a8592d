"""Adapters that make a learner of a scikit-learn estimator or a LightningModule."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .._inputs.arguments import check_integer
from .._inputs.class_names import holds_text
from .._inputs.logits import to_logits
from .._torch.generators import isolated_generators
from .._torch.modes import eval_mode
from .._torch.modules import device_of
from .._torch.tensors import as_tensor


class SklearnLearner:
    """A learner that fits a clone of a scikit-learn estimator.

    For a classifier, the returned function gives logits. They are computed from ``predict_proba``,
    or from ``decision_function`` if there is none. Labels must be 0 to K − 1, or strings. A class
    that is absent from a training fold gets probability 0.

    Args:
        estimator: A scikit-learn regressor or classifier.

    Example:
        >>> from sklearn.linear_model import LinearRegression
        >>> learner = SklearnLearner(LinearRegression())
        >>> predict = learner([[0.0], [1.0]], [1.0, 3.0])
        >>> predict([[2.0]]).round().tolist()
        [5.0]
    """

    def __init__(self, estimator: Any) -> None:
        if isinstance(estimator, type) or not hasattr(estimator, "fit"):
            raise TypeError(
                f"Expected a scikit-learn estimator such as Lasso(), got {estimator!r}."
            )
        self.estimator = estimator

    def __call__(self, x: Any, y: Any, names: Any = None) -> Callable[[Any], Tensor]:
        """Fit a clone of the estimator, and return its prediction function.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
            names: For string labels, all the classes in sorted order, which is the order of the
                output's columns. By default, those in ``y``.
        """
        from sklearn.base import clone

        fitted = clone(self.estimator).fit(_for_sklearn(x), _for_sklearn(y))
        return functools.partial(_sklearn_outputs, fitted, names=names)


def _for_sklearn(table: Any) -> Any:
    if isinstance(table, Tensor):
        return table.detach().cpu().numpy()
    return table


# Pickled predictors name this function and its arguments.
def _sklearn_outputs(fitted: Any, x: Any, names: Any = None) -> Tensor:
    """Give a regressor's predictions, or a classifier's logits with class k in column k."""
    x = _for_sklearn(x)
    if not hasattr(fitted, "classes_"):
        return as_tensor(fitted.predict(x), "The estimator's output")
    if isinstance(fitted.classes_, list):  # a multi-label estimator has an array for each label
        return _multilabel_logits(fitted, x)
    columns = _columns_of_classes(fitted.classes_, names)
    logits = _logits_of_seen_classes(fitted, x)
    n_classes = max(2, int(columns.max()) + 1)
    all_logits = logits.new_full((len(logits), n_classes), -torch.inf)
    return all_logits.index_copy(1, columns.long(), logits)


def _multilabel_logits(fitted: Any, x: Any) -> Tensor:
    """Give a logit for each label, from the estimator's matrix of probabilities for that label."""
    positive_probs = []
    for probs, classes in zip(fitted.predict_proba(x), fitted.classes_, strict=True):
        positive_probs.append(probs @ (classes == 1))  # 0 if the label was never positive
    return to_logits(np.stack(positive_probs, axis=1), multilabel=True)


def _columns_of_classes(classes: Any, names: Any) -> Tensor:
    """Give the column that each of an estimator's ``classes_`` has among all the classes."""
    if holds_text(classes):
        if names is None:
            names = classes
        classes = np.searchsorted(names, classes)
    columns = as_tensor(classes, "y")
    if columns.long().min() < 0:
        raise ValueError(
            f"y has the labels {columns.tolist()}; expected 0 to K − 1. For −1 and +1, pass y > 0."
        )
    return columns


def _logits_of_seen_classes(fitted: Any, x: Any) -> Tensor:
    """Give logits with a column for each of the estimator's ``classes_``."""
    if hasattr(fitted, "predict_proba"):
        if len(fitted.classes_) > 1:
            return to_logits(fitted.predict_proba(x))
        return torch.zeros(len(x), 1)  # it has seen only one class
    logits = as_tensor(fitted.decision_function(x), "The estimator's output")
    if logits.ndim == 1:  # with two classes, there is only the second one's score
        return torch.stack([torch.zeros_like(logits), logits], dim=1)
    return logits


class LightningLearner:
    """A learner that trains a new LightningModule with a new Trainer, on ``(x, y)`` batches.

    Args:
        make_module: Returns an untrained module, whose ``forward`` gives the outputs.
        make_trainer: Returns a Trainer. Turn its logger, checkpoints and progress bar off.
        batch_size: For training and prediction.
        seed: Each training run is seeded with this. The global random generators are restored
            afterwards.
    """

    def __init__(
        self,
        make_module: Callable[[], nn.Module],
        make_trainer: Callable[[], Any],
        *,
        batch_size: int = 64,
        seed: int = 0,
    ) -> None:
        for name, factory in (("make_module", make_module), ("make_trainer", make_trainer)):
            if isinstance(factory, nn.Module) or not callable(factory):
                raise TypeError(
                    f"{name} is a {type(factory).__name__}; expected a function that builds a new "
                    "one, since each fit must start afresh. Pass lambda: ..."
                )
        self.make_module = make_module
        self.make_trainer = make_trainer
        self.batch_size = check_integer(batch_size, "batch_size", 1)
        self.seed = check_integer(seed, "seed")

    def __call__(self, x: Any, y: Any) -> Callable[[Any], Tensor]:
        """Train a new module, and return a function that runs it in eval mode.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
        """
        with isolated_generators(self.seed), torch.inference_mode(False), torch.enable_grad():
            module = self.make_module()
            if _has_trainer(module):
                raise ValueError(
                    "make_module returned a module that has been trained, and so has seen the "
                    "held-out samples. It must build a new one at each call."
                )
            target = _for_module(y, "y", module)
            if not target.is_floating_point():
                target = target.long()
            data = TensorDataset(_for_module(x, "x", module), target)
            self.make_trainer().fit(module, DataLoader(data, self.batch_size, shuffle=True))
        return functools.partial(_module_outputs, module, self.batch_size)


def _has_trainer(module: nn.Module) -> bool:
    try:
        return getattr(module, "trainer", None) is not None
    except RuntimeError:  # Lightning's way of saying that it has none
        return False


def _for_module(table: Any, name: str, module: nn.Module) -> Tensor:
    """Give a table as a tensor, with any floats in the module's dtype."""
    values = as_tensor(table, name)
    if values.is_floating_point():
        return values.to(getattr(module, "dtype", torch.float32))
    return values


# Pickled predictors name this function.
def _module_outputs(module: nn.Module, batch_size: int, x: Any) -> Tensor:
    batches = _for_module(x, "x", module).split(batch_size)
    outputs = []
    with torch.no_grad(), eval_mode(module):
        for batch in batches:
            output = module(batch.to(device_of(module)))
            outputs.append(torch.atleast_1d(output))  # a module may squeeze one sample to a scalar
        return torch.cat(outputs)
