"""Vector scaling."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._inputs.logits import with_class_axis
from .._math.arrays import CHUNK_VALUES
from .._math.isotonic import Floats
from .._tasks.labelled import Block, Labelled
from .base import Calibrator
from .curve import AfterCurve
from .log_loss import class_gaps
from .temperature import fit_inverse_temperature

_IMPOSSIBLE = -1e20  # the fit leaves out samples whose label has a lower log-probability
_NEGLIGIBLE = -70  # log-probabilities below this add nothing to a gradient
_MOST_MIXED_CLASSES = 128  # past this a matrix costs much, and its prior leaves it near zero
# The prior's variance for all entries of that matrix together, as in structured matrix scaling.
_MIXING_VARIANCE = 0.5
# The bounds on the variance of the prior for slopes and intercepts.
_LEAST_VARIANCE = 1e-12
_MOST_VARIANCE = 25.0
_LEAST_TILT = -0.99  # a slope is 1 + its tilt, so this keeps it positive
_TINY = 1e-300  # keeps a divisor above 0


class VectorScaling(Calibrator):
    """Vector scaling: a temperature, and then a slope and an intercept for each class.

    For logits z, the new logit of class k is ``slope[k] * log_softmax(z / T)[k] + intercept[k]``.

    A Gaussian prior pulls the slopes towards 1 and the intercepts towards 0. The pull is weaker the
    more evidence there is that the classes need different corrections. So with few samples of each
    class, the result is close to :class:`TemperatureScaling`.

    Args:
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    References:
        Guo, Pleiss, Sun and Weinberger (2017). On Calibration of Modern Neural Networks.
    """

    #: 1 / T, without axes.
    inverse: Tensor
    #: ``(K,)`` each; a single logit counts as two classes.
    slope: Tensor
    intercept: Tensor
    #: ``(K, K)``: what each class takes from the others' log-probabilities. It is learnt only after
    #: the curve of ``AutoCalibration``.
    mixing: Tensor

    _unchanged_from = 0

    def learn(self, data: Labelled) -> None:
        self._refuse_multilabel()
        if isinstance(data, AfterCurve):  # only within AutoCalibration
            inverse = 1.0  # the curve has a temperature already
            mixes = 2 < data.classes <= _MOST_MIXED_CLASSES
        else:
            inverse = fit_inverse_temperature(data)
            mixes = False
        solution = _Problem(data, inverse).solve(mixes)
        self.store(inverse=solution["slope"].new_tensor(inverse), **solution)

    def _keep_unchanged(self, data: Labelled) -> None:
        self._refuse_multilabel()
        ones = data.values.new_ones(max(2, data.classes), dtype=torch.float64)
        self.store(inverse=ones.new_ones(()), slope=ones, intercept=torch.zeros_like(ones))

    def _refuse_multilabel(self) -> None:
        if self.multilabel:
            raise ValueError(
                "VectorScaling is for classes that share a softmax. For multi-label outputs "
                "PlattScaling(multilabel=True) fits a slope and an intercept for each label."
            )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        shape = (max(2, self._n_classes),)
        return {"slope": shape, "intercept": shape}

    def transform(self, logits: Tensor) -> Tensor:
        log_probs = (with_class_axis(logits) * self.inverse.to(logits)).log_softmax(dim=1)
        scaled = log_probs * self.slope.to(logits) + self.intercept.to(logits)
        if hasattr(self, "mixing"):  # in float64, since some GPUs would multiply float32 in TF32
            scaled = scaled + (log_probs.double() @ self.mixing.to(logits.device)).to(logits.dtype)
        if logits.shape[1] == 1:
            return scaled[:, 1:] - scaled[:, :1]
        return scaled


class _Problem:
    """The penalised log loss of vector scaling, and the search for its minimum.

    With x for the log-probabilities after the temperature, the new logit of class k is
    x_k + tilt_k · (x_k − centre_k) + shift_k. The unknowns are one matrix, ``change``, with a
    column for each class. Its first row holds the tilts and its second the shifts. If classes mix,
    K more rows hold the mixing matrix, for inputs that are turned to their principal axes.

    The *information* about an unknown is the second derivative of the log loss in it, at 0.
    """

    #: Where classes mix, the ``(K,)`` mean of x and its ``(K, K)`` principal axes.
    mean: Tensor
    axes: Tensor

    def __init__(self, data: Labelled, inverse: float) -> None:
        self.data = data
        self.inverse = inverse
        self._cached_blocks = None
        if data.values.numel() <= 4 * CHUNK_VALUES:
            self._cached_blocks = list(self._read_blocks())

        n_classes = max(2, data.classes)
        moments = torch.zeros(3, n_classes, dtype=torch.float64, device=data.values.device)
        for block in self._blocks():
            x = block.values.clamp(min=-1e3)
            variance = x.exp() * (1 - x.exp())
            moments += torch.stack([block.total(variance * x**power) for power in range(3)])
        self.shift_information, first_moment, second_moment = moments
        # This centre makes a class's tilt and shift independent.
        self.centre = first_moment / self.shift_information.clamp(min=_TINY)
        self.tilt_information = (second_moment - self.centre * first_moment).clamp(min=0)

    def solve(self, mixes: bool) -> dict[str, Tensor]:
        """Find the slopes, the intercepts and, if it ``mixes`` classes, the matrix."""
        information = torch.stack([self.tilt_information, self.shift_information])
        start_loss, gradient = self._loss_and_gradient(torch.zeros_like(information))
        prior_variance = _prior_variance(gradient, information)
        if mixes:
            n_classes = len(self.centre)
            of_each_entry = _MIXING_VARIANCE / (n_classes**2 - n_classes)
            of_matrix = prior_variance.new_full((n_classes, 1), of_each_entry)
            prior_variance = torch.cat([prior_variance, of_matrix])
            information = torch.cat([information, self._prepare_mixing()])

        change = self._minimise(start_loss, information, prior_variance, mixes)
        slope, intercept = self._slope_and_intercept(change)
        if not mixes:
            return {"slope": slope, "intercept": intercept}
        mixing = self.axes @ change[2:]
        return {"slope": slope, "intercept": intercept - self.mean @ mixing, "mixing": mixing}

    def _minimise(
        self, start_loss: Tensor, information: Tensor, prior_variance: Tensor, mixes: bool
    ) -> Tensor:
        """Find the ``change`` of least penalised loss, by L-BFGS."""
        from scipy.optimize import Bounds, minimize

        # SciPy sees each unknown in units of its posterior's width, which preconditions the search.
        unit = (information + 1 / prior_variance).rsqrt()

        def as_change(flat: Floats) -> Tensor:
            return unit * torch.from_numpy(flat).to(unit).view_as(unit)

        def objective(flat: Floats) -> tuple[float, Floats]:
            change = as_change(flat)
            loss, gradient = self._loss_and_gradient(change)
            loss = loss - start_loss + (change**2 / prior_variance).sum() / 2
            gradient = unit * (gradient + change / prior_variance)
            return float(loss), gradient.flatten().cpu().numpy()

        if mixes:
            bounds = None
            options = {"gtol": 0.1, "ftol": 1e-7, "maxiter": 12}
        else:
            tilt_unit, shift_unit = unit
            lowest = torch.cat([_LEAST_TILT / tilt_unit, torch.full_like(shift_unit, -torch.inf)])
            bounds = Bounds(lowest.cpu().numpy(), np.inf)
            options = {"gtol": 1e-2, "ftol": 1e-7, "maxiter": 100}
        start = np.zeros(unit.numel())
        result = minimize(
            objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return as_change(result.x)

    def _loss_and_gradient(self, change: Tensor) -> tuple[Tensor, Tensor]:
        """Give the total log loss without the penalty, and its gradient in ``change``."""
        slope, intercept = self._slope_and_intercept(change)
        mixing = None
        if len(change) > 2:  # the rows after the tilts and the shifts
            mixing = self.axes @ change[2:]
        loss = change.new_zeros(())
        gradient = torch.zeros_like(change)
        for block in self._blocks():
            x = block.values
            labels = block.labels[:, None]
            logits = torch.addcmul(intercept.to(x), x, slope.to(x))
            if mixing is not None:
                centred = x - self.mean.to(x)
                logits += centred @ mixing.to(x)
            log_probs = logits.log_softmax(dim=1)
            of_label = log_probs.gather(1, labels)
            loss -= block.total(of_label[:, 0])

            # The derivative in each logit is its probability, less 1 for the label.
            error = log_probs.masked_fill(log_probs < _NEGLIGIBLE, -torch.inf).exp_()
            error.scatter_(1, labels, of_label.expm1())
            gradient[:2] += torch.stack([block.total(error * x), block.total(error)])
            if mixing is not None:
                if block.weights is not None:
                    error *= block.weights[:, None].to(x)
                gradient[2:] += self.axes.T @ (centred.T @ error).double()
        gradient[0] -= self.centre * gradient[1]  # a tilt acts on x − centre
        return loss, gradient

    def _slope_and_intercept(self, change: Tensor) -> tuple[Tensor, Tensor]:
        tilt, shift = change[:2]
        return 1 + tilt, shift - tilt * self.centre

    def _prepare_mixing(self) -> Tensor:
        """Set ``mean`` and ``axes``, and give the ``(K, K)`` information about the matrix."""
        count = 0
        total = torch.zeros_like(self.centre)
        total_of_products = torch.zeros_like(self.centre.diag())
        for block in self._blocks():
            x = block.values.double()
            count += len(x)
            total = total + x.sum(dim=0)
            total_of_products = total_of_products + x.T @ x
        self.mean = total / count
        covariance = total_of_products / count - self.mean.outer(self.mean)
        variances, self.axes = torch.linalg.eigh(covariance)
        return torch.outer(variances.clamp(min=0), self.shift_information)

    def _blocks(self) -> Iterable[Block]:
        if self._cached_blocks is None:
            return self._read_blocks()
        return self._cached_blocks

    def _read_blocks(self) -> Iterator[Block]:
        """Yield the log-probabilities after the temperature, of samples whose label is possible."""
        for block in self.data.blocks():
            log_probs = (class_gaps(block) * self.inverse).log_softmax(dim=1)
            # -inf is made finite, since the gradient multiplies it by a probability of 0.
            block = block._replace(values=log_probs.clamp_(min=10 * _IMPOSSIBLE))
            possible = log_probs.gather(1, block.labels[:, None])[:, 0] > _IMPOSSIBLE
            if not possible.all():
                block = block.keep(possible)
            yield block


def _prior_variance(gradient: Tensor, information: Tensor) -> Tensor:
    """Estimate the ``(2, 1)`` variances of tilts and shifts from their ``(2, K)`` gradient at 0.

    Under a prior of variance v, E[gradient²] = information + v · information².
    """
    excess = (gradient**2 - information).sum(dim=1, keepdim=True).clamp(min=0)
    variance = excess / (information**2).sum(dim=1, keepdim=True).clamp(min=_TINY)
    return variance.clamp(_LEAST_VARIANCE, _MOST_VARIANCE)
