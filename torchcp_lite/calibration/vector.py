"""Vector scaling."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._core.isotonic import Floats
from .._core.labelled import Block, Labelled
from .._core.logits import with_class_axis
from .base import Calibrator, class_gaps
from .temperature import fit_inverse_temperature

_ZERO = -1e20  # log-probabilities below this stay impossible


class VectorScaling(Calibrator):
    """Vector scaling: slope_k · log softmax(z / T)_k + intercept_k, shrunk toward temperature.

    Guo, Pleiss, Sun and Weinberger (2017), with a Gaussian prior around slope 1 and intercept 0.
    The prior's width is estimated from how much more the classes differ than chance explains, so
    with few rows of each class the result is close to :class:`TemperatureScaling`.
    """

    inverse: Tensor
    slope: Tensor
    intercept: Tensor

    _unchanged_from = 0

    def _refuse_multilabel(self) -> None:
        if self.multilabel:
            raise ValueError(
                "VectorScaling is for classes that share a softmax. For multi-label outputs "
                "PlattScaling(multilabel=True) fits a slope and an intercept for each label."
            )

    def _keep_unchanged(self, data: Labelled) -> None:
        self._refuse_multilabel()
        ones = data.values.new_ones(max(2, data.classes), dtype=torch.float64)
        self.store(inverse=ones[0], slope=ones, intercept=0 * ones)

    def learn(self, data: Labelled) -> None:
        self._refuse_multilabel()
        inverse = fit_inverse_temperature(data)
        slope, intercept = _Problem(data, inverse).solve()
        self.store(inverse=slope.new_tensor(inverse), slope=slope, intercept=intercept)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return dict.fromkeys(("slope", "intercept"), (max(2, self.fit_metadata["classes"]),))

    def transform(self, logits: Tensor) -> Tensor:
        log_probs = (with_class_axis(logits) * self.inverse.to(logits)).log_softmax(dim=1)
        scaled = log_probs * self.slope.to(logits) + self.intercept.to(logits)
        return scaled[:, 1:] - scaled[:, :1] if logits.shape[1] == 1 else scaled


class _Problem:
    """Penalised log loss in (tilt, shift): z_k = x_k + tilt_k (x_k − centre_k) + shift_k."""

    def __init__(self, data: Labelled, inverse: float) -> None:
        self.data, self.inverse = data, inverse
        classes = max(2, data.classes)
        moments = torch.zeros(3, classes, dtype=torch.float64, device=data.values.device)
        for block in self._blocks():
            x = block.values.clamp(min=-1e3)
            spread = x.exp() * (1 - x.exp())
            moments += torch.stack([block.total(spread * x**power) for power in range(3)])
        # This centre makes a class's tilt and shift independent.
        self.centre = moments[1] / moments[0].clamp(min=1e-300)
        tilt_information = (moments[2] - self.centre * moments[1]).clamp(min=0)
        self.information = torch.stack([tilt_information, moments[0]])

    def _blocks(self) -> Iterator[Block]:
        for block in self.data.blocks():
            log_probs = (class_gaps(block).values * self.inverse).log_softmax(dim=1)
            block = block._replace(values=log_probs.clamp_(min=10 * _ZERO))
            possible = log_probs.gather(1, block.labels[:, None])[:, 0] > _ZERO
            yield block if possible.all() else block.keep(possible)

    def _line(self, change: Tensor) -> tuple[Tensor, Tensor]:
        return 1 + change[0], change[1] - change[0] * self.centre

    def _loss(self, change: Tensor) -> tuple[Tensor, Tensor]:
        slope, intercept = self._line(change)
        loss, gradient = change.new_zeros(()), torch.zeros_like(change)
        for block in self._blocks():
            x, labels = block.values, block.labels[:, None]
            log_probs = torch.addcmul(intercept.to(x), x, slope.to(x)).log_softmax(dim=1)
            true = log_probs.gather(1, labels)
            loss -= block.total(true[:, 0])
            error = log_probs.masked_fill(log_probs < -70, -torch.inf).exp_()
            error.scatter_(1, labels, true.expm1())
            gradient += torch.stack([block.total(error * x), block.total(error)])
        return loss, torch.stack([gradient[0] - self.centre * gradient[1], gradient[1]])

    def solve(self) -> tuple[Tensor, Tensor]:
        """Slopes and intercepts."""
        from scipy.optimize import Bounds, minimize

        information = self.information
        start, gradient = self._loss(torch.zeros_like(information))
        # Under a prior of variance v, E[gradient²] = information + v · information².
        excess = (gradient**2 - information).sum(dim=1, keepdim=True).clamp(min=0)
        variance = excess / (information**2).sum(dim=1, keepdim=True).clamp(min=1e-300)
        variance = variance.clamp(1e-12, 25.0)
        unit = (information + 1 / variance).rsqrt()  # the posterior's width, as a preconditioner

        def objective(flat: Floats) -> tuple[float, Floats]:
            change = unit * torch.from_numpy(flat).to(unit).view_as(unit)
            loss, gradient = self._loss(change)
            loss = loss - start + (change**2 / variance).sum() / 2
            return float(loss), (unit * (gradient + change / variance)).flatten().cpu().numpy()

        lowest = torch.stack([-0.99 / unit[0], torch.full_like(unit[1], -torch.inf)])
        result = minimize(
            objective,
            np.zeros(unit.numel()),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(lowest.flatten().cpu().numpy(), np.inf),  # slopes stay positive
            options={"gtol": 1e-2, "ftol": 1e-7, "maxiter": 100},
        )
        return self._line(unit * torch.from_numpy(result.x).to(unit).view_as(unit))
