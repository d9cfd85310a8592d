"""Ridge regression, and its closed forms for leaving samples out and adding one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._inputs.arguments import check_positive
from .._inputs.targets import needs_float64
from .._inputs.values import check_not_empty, check_same_length, refuse_non_finite
from .._torch.tensors import ArrayLike, as_tensor, on_device_of, per_sample

#: A new sample counts as outside the training samples' span if more than this share of its squared
#: length lies in directions that they lack.
_OUTSIDE_SHARE = 1e-20
#: An eigenvalue of I − H counts as 0 if it is below this share of the largest possible one.
_SINGULAR_SHARE = 1e-12


class Ridge:
    """A learner for ridge regression: least squares with an L2 penalty, solved in float64.

    Its leave-out fits have a closed form, so ``JackknifePlus``, ``CVPlus`` and ``FullConformal``
    need to fit it only once. It does not rescale the features. If you tune the penalty on the
    samples that you then fit on, the guarantee is only approximate.

    Args:
        penalty: The strength of the L2 penalty, which scikit-learn calls ``alpha``.
        intercept: Fit an intercept, which is not penalised.

    Example:
        >>> predict = Ridge(penalty=0.0)([[0.0], [1.0]], [1.0, 3.0])
        >>> predict([[2.0]]).round().tolist()
        [5.0]
    """

    def __init__(self, penalty: float = 1.0, *, intercept: bool = True) -> None:
        self.penalty = check_positive(penalty, "penalty", or_zero=True)
        self.intercept = bool(intercept)

    def __repr__(self) -> str:
        return f"Ridge(penalty={self.penalty}, intercept={self.intercept})"

    def __call__(self, x: ArrayLike, y: ArrayLike) -> "RidgeFit":
        """Fit to ``(N, F)`` features and their targets, and return the prediction function.

        Args:
            x: The inputs, as a tensor, an array, a data frame or a list.
            y: The target of each sample.
        """
        return RidgeFit(x, y, self.penalty, self.intercept)


class RidgeFit:
    """A fitted ridge regression, held in the basis of the features' left singular vectors.

    The hat matrix H takes the training targets to their fitted values, and is diagonal in that
    basis. With the constant as one more basis vector, H = basis · diag(1 − kept) · basisᵀ, and the
    prediction at x is coordinates(x) · basisᵀ · y.

    In shapes, N counts the training samples, M the new samples, F the features, D the targets and
    R the basis vectors. All tensors are float64.
    """

    #: ``(F,)``: the features' mean, and ``(D,)``: the targets'. Both are 0 without an intercept.
    centre: Tensor
    offset: Tensor
    #: The right singular vectors, as columns: the directions in which the features vary.
    directions: Tensor
    #: s² + penalty, for the singular value s of each direction.
    variances: Tensor
    #: s / (s² + penalty), for each direction.
    gains: Tensor
    #: ``(N, R)``: orthonormal columns. The constant comes first, if there is an intercept.
    basis: Tensor
    #: Whether R = N, so that no part of the targets lies outside the basis.
    spans_all: bool
    #: ``(R,)``: the share of each basis vector that stays in the residuals. It is worked out as
    #: penalty / variances, since 1 − (the fitted share) would lose digits.
    kept: Tensor
    #: ``(R, D)``: the targets less ``offset``, in the basis.
    loadings: Tensor
    #: ``(N, D)``: the targets less their fitted values.
    residuals: Tensor

    def __init__(self, x: ArrayLike, y: ArrayLike, penalty: float, intercept: bool) -> None:
        features = as_tensor(x, "x").detach()
        target = as_tensor(y, "y").detach()
        check_same_length(features, target, "x")
        check_not_empty(len(features))
        features = per_sample(features).double()
        target = target.to(features.device)
        refuse_non_finite(features, "x")
        refuse_non_finite(target, "y")
        self.n = len(features)
        self.penalty = penalty
        self.intercept = intercept
        self.target_shape = target.shape[1:]
        self.float64 = needs_float64(target)
        self._decompose(features)
        self._fit_targets(per_sample(target).double())

    def _decompose(self, features: Tensor) -> None:
        """Set what follows from the ``(N, F)`` features alone."""
        self.centre = features.mean(dim=0) * float(self.intercept)
        left, singular_values, right = torch.linalg.svd(features - self.centre, full_matrices=False)
        # Drop the directions that are only rounding error. N centred samples span at most N − 1.
        noise = torch.finfo(torch.float64).eps * max(features.shape) * features.norm()
        n_constants = int(self.intercept)
        n_directions = min(int((singular_values > noise).sum()), self.n - n_constants)
        singular_values = singular_values[:n_directions]

        self.directions = right[:n_directions].T
        self.variances = singular_values**2 + self.penalty
        self.gains = singular_values / self.variances
        # The constant is not penalised, so none of it stays in the residuals.
        self.kept = torch.cat(
            [singular_values.new_zeros(n_constants), self.penalty / self.variances]
        )
        self.basis = self._with_constant(left[:, :n_directions])
        self.spans_all = self.basis.shape[1] == self.n

    def _fit_targets(self, target: Tensor) -> None:
        self.offset = target.mean(dim=0) * float(self.intercept)
        self.loadings = self.basis.T @ (target - self.offset)
        self.residuals = self.basis @ (self.kept[:, None] * self.loadings)
        if not self.spans_all:  # what lies outside the basis stays in the residuals whole
            self.residuals += target - self.offset - self.basis @ self.loadings

    def _with_constant(self, columns: Tensor) -> Tensor:
        """Put the constant basis vector's column first, if there is an intercept."""
        constant = columns.new_full((len(columns), int(self.intercept)), self.n**-0.5)
        return torch.cat([constant, columns], dim=1)

    def __call__(self, x: ArrayLike) -> Tensor:
        """Predict for new samples, in the shape and the precision that the targets had."""
        predictions = self.mean(self.coordinates(self.centred(x))).reshape(-1, *self.target_shape)
        if not self.float64:
            predictions = predictions.float()
        return on_device_of(x, predictions)

    def centred(self, x: ArrayLike) -> Tensor:
        """Give new samples' ``(M, F)`` features, less the training mean."""
        features = per_sample(as_tensor(x, "x").detach()).to(self.centre)
        if features.shape[1] != len(self.centre):
            raise ValueError(
                f"x has {features.shape[1]} features for each sample, but fit saw "
                f"{len(self.centre)}. Pass (N, F) with the same features; one sample is shaped (1, "
                "F)."
            )
        return features - self.centre

    def coordinates(self, centred: Tensor) -> Tensor:
        """Give the ``(M, R)`` weights that new samples' predictions put on the loadings."""
        return self._with_constant(centred @ self.directions * self.gains)

    def mean(self, coordinates: Tensor) -> Tensor:
        """Give the ``(M, D)`` predictions of samples with these coordinates."""
        return self.offset + coordinates @ self.loadings

    def leverage(self, centred: Tensor) -> Tensor:
        """Give the ``(M,)`` leverages xᵀ(XᵀX + penalty)⁻¹x, with the intercept's 1/n."""
        projections = centred @ self.directions
        inside: Tensor = (projections**2 / self.variances).sum(dim=1) + self.intercept / self.n
        if projections.shape[1] == centred.shape[1]:  # the directions span all the features
            return inside
        # The squared length of what lies in directions that no training sample had.
        outside: Tensor = (centred - projections @ self.directions.T).square().sum(dim=1)
        if self.penalty == 0:  # nothing restrains the fit there
            is_outside = outside > _OUTSIDE_SHARE * centred.square().sum(dim=1)
            return inside.masked_fill(is_outside, math.inf)
        return inside + outside / self.penalty

    def leave_out(self, folds: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Give the ``(N, D)`` held-out residuals, and ``(R, folds, D)`` changes of the loadings.

        ``folds`` holds the indices of each fold. The held-out residuals of a fold S are
        (I − H)_SS⁻¹ times its residuals in the full fit. Leaving S out gives the same fit as
        subtracting those held-out residuals from its targets.
        """
        if len(folds) == self.n:
            return self._leave_each_sample_out(torch.cat(list(folds)))
        held_out = torch.empty_like(self.residuals)
        for fold in folds:
            held_out[fold] = self._held_out_residuals(self.basis[fold], self.residuals[fold])
        changes = -torch.stack([self.basis[fold].T @ held_out[fold] for fold in folds], dim=1)
        return held_out, changes

    def _leave_each_sample_out(self, order: Tensor) -> tuple[Tensor, Tensor]:
        """Do :meth:`leave_out` for folds of one sample, which need only the diagonal of I − H.

        ``order`` holds the sample of each fold.
        """
        squares = self.basis**2
        diagonal = squares @ self.kept
        if not self.spans_all:
            diagonal = diagonal + (1 - squares.sum(dim=1))
        self._check_invertible(diagonal)
        held_out = self.residuals / diagonal[:, None]
        changes = -(self.basis.T[:, :, None] * held_out)[:, order]
        return held_out, changes

    def _held_out_residuals(self, basis: Tensor, residuals: Tensor) -> Tensor:
        """Give (I − H)_SS⁻¹ · residuals, from fold S's rows of the basis and of the residuals."""
        n_samples, n_vectors = basis.shape
        eye = torch.eye(min(n_samples, n_vectors), dtype=basis.dtype, device=basis.device)
        if n_samples <= n_vectors:
            matrix = (basis * self.kept) @ basis.T
            if not self.spans_all:
                matrix = matrix + (eye - basis @ basis.T)
            return self._solve(matrix, residuals)
        # H_SS = root · rootᵀ, so Woodbury's identity needs only an R × R matrix.
        root = basis * (1 - self.kept).sqrt()
        return residuals + root @ self._solve(eye - root.T @ root, root.T @ residuals)

    def _solve(self, matrix: Tensor, values: Tensor) -> Tensor:
        """Give matrix⁻¹ · values for a symmetric matrix, whose eigenvalues are checked first."""
        eigenvalues, vectors = torch.linalg.eigh(matrix)
        self._check_invertible(eigenvalues)
        solution: Tensor = vectors @ (vectors.T @ values / eigenvalues[:, None])
        return solution

    def _check_invertible(self, eigenvalues: Tensor) -> None:
        """Raise if a fold's block of I − H, which has these eigenvalues, is as good as singular."""
        largest_possible = 1.0
        if self.spans_all:
            largest_possible = float(self.kept.max())
        if (eigenvalues <= _SINGULAR_SHARE * largest_possible).any():
            raise ValueError(
                f"With penalty={self.penalty:g} the fit passes exactly through some samples, so "
                "their held-out predictions are not determined. Use a larger penalty."
            )
