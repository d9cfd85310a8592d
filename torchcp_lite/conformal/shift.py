"""Estimating ``weights`` and ``class_weights`` from unlabelled new data.

Estimated weights are not the true ones, so the guarantee that uses them is approximate.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from .._inputs.arguments import check_positive
from .._inputs.logit_checks import check_not_probabilities
from .._inputs.logits import check_logits, check_same_classes, class_count, with_class_axis
from .._inputs.targets import class_labels
from .._inputs.values import check_not_empty, refuse_non_finite
from .._math.isotonic import Floats
from .._storage.fitted_module import FitMetadata, FittedModule
from .._torch.tensors import ArrayLike, on_device_of, per_sample
from ..scores.base import read_output

#: The log of a weight is kept within this, so that no weight is 0 or infinite.
_MOST_LOG_RATIO = 60


class DensityRatioMetadata(FitMetadata, total=False):
    """The plain values of a :class:`DensityRatio`'s fit."""

    #: How many features each sample has.
    features: int


class DensityRatio(FittedModule):
    """Estimate the sample weights for covariate shift, which is a change in the inputs.

    It trains a logistic regression to tell new samples from calibration samples, and a sample's
    weight is its odds of being new. That model is linear, so give it informative features, such as
    a network's embeddings. Coverage with these weights is **approximate**: it is only as good as
    the estimate.

    Args:
        penalty: The L2 penalty on the standardised coefficients.

    Example:
        >>> old = torch.linspace(-2, 2, 200)
        >>> ratio = DensityRatio().fit(old, old + 1)
        >>> bool(ratio(torch.tensor([2.0])) > 1 > ratio(torch.tensor([-2.0])))
        True

    References:
        Tibshirani, Barber, Candès and Ramdas (2019). Conformal Prediction Under Covariate Shift.
        https://arxiv.org/abs/1904.06019
    """

    fit_metadata: DensityRatioMetadata
    #: The log of a weight is (features − centre) · coefficients + intercept.
    centre: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __init__(self, penalty: float = 1.0) -> None:
        super().__init__()
        self.penalty = check_positive(penalty, "penalty")

    def fit(self, calibration_features: ArrayLike, new_features: ArrayLike) -> "DensityRatio":
        """Learn from ``(N, F)`` features of the calibration samples and of unlabelled new samples.

        Args:
            calibration_features: ``(N, F)`` features of the calibration set, such as embeddings.
            new_features: The same features of unlabelled new samples.
        """
        old = _read_features(calibration_features)
        new = _read_features(new_features)
        n_features = old.shape[1]
        for name, features in (("calibration_features", old), ("new_features", new)):
            check_not_empty(len(features))
            refuse_non_finite(features, name)
            _check_n_features(features, n_features)

        x = torch.cat([old, new.to(old.device)])
        centre = x.mean(dim=0)
        spread = x.std(dim=0)
        spread = spread.masked_fill(spread == 0, 1)
        # Standardise the features, and add a column of ones for the intercept, without a penalty.
        x = torch.cat([(x - centre) / spread, torch.ones_like(x[:, :1])], dim=1)
        penalties = torch.cat([torch.full_like(centre, self.penalty), centre.new_zeros(1)])
        is_new = (torch.arange(len(x), device=x.device) >= len(old)).double()
        beta = _logistic_regression(x, is_new, penalties)

        # The odds are the density ratio times the ratio of the two numbers of samples.
        intercept = beta[-1] + float(np.log(len(old) / len(new)))
        with self._transaction():
            self.store(centre=centre, coefficients=beta[:-1] / spread, intercept=intercept)
            self.fit_metadata = {"features": n_features}
        return self

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (self.fit_metadata["features"],)
        return {"centre": shape, "coefficients": shape, "intercept": ()}

    def forward(self, features: ArrayLike) -> Tensor:
        """Give a weight for each sample, to pass as ``weights`` to a rule's fit or call.

        Args:
            features: ``(N, F)`` features, as in ``fit``.
        """
        self._require_fit()
        x = _read_features(features)
        _check_n_features(x, self.fit_metadata["features"])
        log_ratio = (x - self.centre.to(x)) @ self.coefficients.to(x) + self.intercept.to(x)
        return on_device_of(features, log_ratio.clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO).exp())


def _read_features(features: ArrayLike) -> Tensor:
    return per_sample(read_output(features)).double()


def _check_n_features(features: Tensor, expected: int) -> None:
    if features.shape[1] != expected:
        raise ValueError(
            f"Got {features.shape[1]} features for each sample; expected {expected}, as the "
            "calibration samples have. Compute both in the same way."
        )


def _logistic_regression(x: Tensor, labels: Tensor, penalties: Tensor) -> Tensor:
    """Fit ``(F,)`` coefficients to ``(N, F)`` inputs and 0/1 labels, under L2 ``penalties``."""
    from scipy.optimize import minimize

    def loss_and_gradient(coefficients: Floats) -> tuple[float, Floats]:
        beta = torch.from_numpy(coefficients).to(x)
        logits = x @ beta
        loss = (softplus(logits) - labels * logits).sum() + (penalties * beta**2).sum() / 2
        gradient = (logits.sigmoid() - labels) @ x + penalties * beta
        return float(loss) / len(x), gradient.cpu().numpy() / len(x)

    start = np.zeros(x.shape[1])
    result = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-10)
    return torch.from_numpy(result.x).to(x)


def estimate_class_weights(logits: ArrayLike, target: ArrayLike, new_logits: ArrayLike) -> Tensor:
    """Estimate by what factor each class's frequency has changed (label shift).

    Pass the ``(K,)`` result to ``SplitConformal`` as ``class_weights``. Coverage is then
    **approximate**: it is only as good as the estimate.

    The method is black-box shift estimation. It finds non-negative weights under which the
    calibration samples' mean predicted probabilities match those of the new samples.

    Args:
        logits: The model's logits on the calibration set.
        target: Their labels.
        new_logits: Its logits on unlabelled new samples.

    References:
        Lipton, Wang and Smola (2018). Detecting and Correcting for Label Shift with Black Box
        Predictors.
        https://arxiv.org/abs/1802.03916
    """
    from scipy.optimize import nnls

    old = read_output(logits)
    new = read_output(new_logits)
    labels = class_labels(target, old).long().cpu()
    check_same_classes(new, class_count(old))
    for values in (old, new):
        check_not_empty(len(values))
        check_logits(values)
        check_not_probabilities(values)
        if values.ndim > 2:
            raise ValueError(f"Got logits of shape {tuple(values.shape)}; expected (N, K).")

    probs = with_class_axis(old.double()).softmax(dim=1).cpu()
    new_probs = with_class_axis(new.double()).softmax(dim=1).cpu()
    is_in_class = one_hot(labels, probs.shape[1]).double()
    absent = (is_in_class.sum(dim=0) == 0).nonzero()[:, 0].tolist()
    if absent:
        raise ValueError(f"Classes {absent} have no labelled sample; expected some of every class.")

    # Column k holds what the samples of class k add to the mean prediction.
    confusion = probs.T @ is_in_class / len(probs)
    weights, _ = nnls(confusion.numpy(), new_probs.mean(dim=0).numpy())
    return on_device_of(logits, torch.from_numpy(weights))
