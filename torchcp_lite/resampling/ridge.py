"""Ridge regression, and its closed forms for leaving rows out and adding one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._inputs.arguments import check_positive
from .._inputs.targets import needs_float64
from .._inputs.values import check_not_empty, check_same_length, refuse_non_finite
from .._torch.tensors import ArrayLike, as_tensor, on_device_of, per_sample


class Ridge:
    """A learner: least squares with ``penalty`` · ‖coefficients‖², solved by SVD in float64.

    With it, ``JackknifePlus``, ``CVPlus`` and ``FullConformal`` refit nothing. Features are not
    rescaled, and choosing the penalty on the same samples makes the guarantee approximate.

    Args:
        penalty: As scikit-learn's ``Ridge(alpha=penalty)``.
        intercept: Fit an intercept, which is not penalised.

    Example:
        >>> Ridge(penalty=0.0)([[0.0], [1.0]], [1.0, 3.0])([[2.0]]).round().tolist()
        [5.0]
    """

    def __init__(self, penalty: float = 1.0, *, intercept: bool = True) -> None:
        self.penalty = check_positive(penalty, "penalty", or_zero=True)
        self.intercept = bool(intercept)

    def __repr__(self) -> str:
        return f"Ridge(penalty={self.penalty}, intercept={self.intercept})"

    def __call__(self, x: ArrayLike, y: ArrayLike) -> "RidgeFit":
        """The predictor fitted to ``(N, F)`` features and ``(N,)`` or ``(N, D)`` targets.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
        """
        return RidgeFit(x, y, self.penalty, self.intercept)


class RidgeFit:
    """The fit in the basis of the left singular vectors, where the hat matrix is diagonal.

    With the constant as one more basis vector, H = basis · diag(1 − kept) · basisᵀ, and the
    prediction at x is coordinates(x) · basisᵀ · y.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike, penalty: float, intercept: bool) -> None:
        given, target = as_tensor(x, "x").detach(), as_tensor(y, "y").detach()
        check_same_length(given, target, "x")
        check_not_empty(len(given))
        features, target = per_sample(given).double(), target.to(given.device)
        refuse_non_finite(features, "x")
        refuse_non_finite(target, "y")
        self.n, self.penalty, self.intercept = len(features), penalty, intercept
        self.target_shape, self.float64 = target.shape[1:], needs_float64(target)
        self.centre = features.mean(dim=0) * intercept
        left, values, right = torch.linalg.svd(features - self.centre, full_matrices=False)
        noise = torch.finfo(torch.float64).eps * max(features.shape) * features.norm()
        rank = min(int((values > noise).sum()), self.n - intercept)
        left, values, self.directions = left[:, :rank], values[:rank], right[:rank].T
        self.variances = values**2 + penalty
        self.gains = values / self.variances
        #: The share of each basis vector that stays in the residuals, free of cancellation.
        self.kept = torch.cat([values.new_zeros(int(intercept)), penalty / self.variances])
        self.basis = self._with_constant(left)
        values = per_sample(target).double()
        self.offset = values.mean(dim=0) * intercept
        self.loadings = self.basis.T @ (values - self.offset)
        self.residuals = self.basis @ (self.kept[:, None] * self.loadings)
        self.spans_all = self.basis.shape[1] == self.n
        if not self.spans_all:
            self.residuals += values - self.offset - self.basis @ self.loadings

    def _with_constant(self, columns: Tensor) -> Tensor:
        constant = columns.new_full((len(columns), int(self.intercept)), self.n**-0.5)
        return torch.cat([constant, columns], dim=1)

    def centred(self, x: ArrayLike) -> Tensor:
        """New rows' float64 features, less the training mean."""
        features = per_sample(as_tensor(x, "x").detach()).to(self.centre)
        if features.shape[1] != len(self.centre):
            raise ValueError(
                f"x has {features.shape[1]} features for each sample, but fit saw "
                f"{len(self.centre)}. Pass (N, F) with the same features; one sample is shaped (1, "
                "F)."
            )
        return features - self.centre

    def coordinates(self, centred: Tensor) -> Tensor:
        """``(M, R)``: new rows in the basis."""
        return self._with_constant(centred @ self.directions * self.gains)

    def mean(self, coordinates: Tensor) -> Tensor:
        """``(M, D)`` predictions."""
        return self.offset + coordinates @ self.loadings

    def __call__(self, x: ArrayLike) -> Tensor:
        """Predictions for new rows, shaped as the targets were."""
        mean = self.mean(self.coordinates(self.centred(x))).reshape(-1, *self.target_shape)
        return on_device_of(x, mean if self.float64 else mean.float())

    def leverage(self, centred: Tensor) -> Tensor:
        """``(M,)``: xᵀ(XᵀX + penalty)⁻¹x, with the intercept's 1/n."""
        along = centred @ self.directions
        inside: Tensor = (along**2 / self.variances).sum(dim=1) + self.intercept / self.n
        if along.shape[1] == centred.shape[1]:
            return inside
        outside: Tensor = (centred - along @ self.directions.T).square().sum(dim=1)
        if self.penalty == 0:  # nothing restrains the fit in a direction that no row had
            return inside.masked_fill(outside > 1e-20 * centred.square().sum(dim=1), math.inf)
        return inside + outside / self.penalty

    def left_out(self, folds: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Held-out residuals ``(N, D)``, and each fold's change of the loadings ``(R, F, D)``.

        The residuals of fold F without it are (I − H)_FF⁻¹ times its residuals with it, and
        leaving it out is the same as taking those off its targets.
        """
        if len(folds) == self.n:
            squares = self.basis**2
            free = squares @ self.kept + (0 if self.spans_all else 1 - squares.sum(dim=1))
            self._check_free(free)
            held, order = self.residuals / free[:, None], torch.cat(list(folds))
            return held, -(self.basis.T[:, :, None] * held)[:, order]
        held = torch.empty_like(self.residuals)
        for rows in folds:
            held[rows] = self._solve_fold(self.basis[rows], self.residuals[rows])
        return held, -torch.stack([self.basis[rows].T @ held[rows] for rows in folds], dim=1)

    def _solve_fold(self, basis: Tensor, residuals: Tensor) -> Tensor:
        rows, rank = basis.shape
        eye = torch.eye(min(rows, rank), dtype=basis.dtype, device=basis.device)
        if rows <= rank:
            free = (basis * self.kept) @ basis.T + (0 if self.spans_all else eye - basis @ basis.T)
            return self._solve(free, residuals)
        root = basis * (1 - self.kept).sqrt()  # Woodbury's identity avoids a rows × rows matrix
        return residuals + root @ self._solve(eye - root.T @ root, root.T @ residuals)

    def _solve(self, matrix: Tensor, values: Tensor) -> Tensor:
        scales, vectors = torch.linalg.eigh(matrix)
        self._check_free(scales)
        solution: Tensor = vectors @ (vectors.T @ values / scales[:, None])
        return solution

    def _check_free(self, free: Tensor) -> None:
        least = 1e-12 * (float(self.kept.max()) if self.spans_all else 1)
        if (free <= least).any():
            raise ValueError(
                f"With penalty={self.penalty:g} the fit passes exactly through some samples, so "
                "their held-out predictions are not determined. Use a larger penalty."
            )
