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
from .log_loss import class_gaps
from .temperature import fit_inverse_temperature

_ZERO = -1e20  # log-probabilities below this stay impossible
_MOST_MIXED = 128  # classes; past this a matrix costs much, and its prior leaves it near zero
_MIXING_VARIANCE = 0.5  # of all its entries together, as in structured matrix scaling


class VectorScaling(Calibrator):
    """Vector scaling: a temperature, and then a slope and an intercept for each class.

    The formula is slope_k · log softmax(z / T)_k + intercept_k, shrunk toward temperature.

    Guo, Pleiss, Sun and Weinberger (2017), with a Gaussian prior around slope 1 and intercept 0.
    The prior's width is estimated from how much more the classes differ than chance explains, so
    with few samples of each class the result is close to :class:`TemperatureScaling`.

    Args:
        multilabel: Each value is a label of its own, under a sigmoid.
        ignore_index: A target value that marks what to leave out.
    """

    inverse: Tensor
    slope: Tensor
    intercept: Tensor
    #: Within ``AutoCalibration``, what each class takes from the others' log-probabilities.
    mixing: Tensor

    _unchanged_from = 0
    #: Whether it follows that calibrator's curve, which has a temperature already.
    _within_auto = False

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
        inverse = 1.0 if self._within_auto else fit_inverse_temperature(data)
        mixes = self._within_auto and 2 < data.classes <= _MOST_MIXED
        found = _Problem(data, inverse).solve(mixes)
        self.store(inverse=found["slope"].new_tensor(inverse), **found)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return dict.fromkeys(("slope", "intercept"), (max(2, self.fit_metadata["classes"]),))

    def transform(self, logits: Tensor) -> Tensor:
        log_probs = (with_class_axis(logits) * self.inverse.to(logits)).log_softmax(dim=1)
        scaled = log_probs * self.slope.to(logits) + self.intercept.to(logits)
        if hasattr(self, "mixing"):  # a matrix product would run in TF32 on some GPUs
            scaled = scaled + (log_probs.double() @ self.mixing.to(logits.device)).to(logits.dtype)
        return scaled[:, 1:] - scaled[:, :1] if logits.shape[1] == 1 else scaled


class _Problem:
    """Penalised log loss in (tilt, shift): z_k = x_k + tilt_k (x_k − centre_k) + shift_k."""

    def __init__(self, data: Labelled, inverse: float) -> None:
        self.data, self.inverse = data, inverse
        self._held = list(self._read()) if data.values.numel() <= 4 * CHUNK_VALUES else None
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

    def _blocks(self) -> Iterable[Block]:
        return self._read() if self._held is None else self._held

    def _read(self) -> Iterator[Block]:
        for block in self.data.blocks():
            log_probs = (class_gaps(block).values * self.inverse).log_softmax(dim=1)
            block = block._replace(values=log_probs.clamp_(min=10 * _ZERO))
            possible = log_probs.gather(1, block.labels[:, None])[:, 0] > _ZERO
            yield block if possible.all() else block.keep(possible)

    def _line(self, change: Tensor) -> tuple[Tensor, Tensor]:
        return 1 + change[0], change[1] - change[0] * self.centre

    def _loss(self, change: Tensor) -> tuple[Tensor, Tensor]:
        """Give the log loss and its gradient. Rows of ``change`` past the second are a matrix."""
        slope, intercept = self._line(change)
        loss, gradient = change.new_zeros(()), torch.zeros_like(change)
        mixing = self.axes @ change[2:] if len(change) > 2 else None
        for block in self._blocks():
            x, labels = block.values, block.labels[:, None]
            logits = torch.addcmul(intercept.to(x), x, slope.to(x))
            if mixing is not None:
                logits += (centred := x - self.mean.to(x)) @ mixing.to(x)
            true = (log_probs := logits.log_softmax(dim=1)).gather(1, labels)
            loss -= block.total(true[:, 0])
            error = log_probs.masked_fill(log_probs < -70, -torch.inf).exp_()
            error.scatter_(1, labels, true.expm1())
            gradient[:2] += torch.stack([block.total(error * x), block.total(error)])
            if mixing is not None:
                error *= 1 if block.weights is None else block.weights[:, None].to(x)
                gradient[2:] += self.axes.T @ (centred.T @ error).double()
        gradient[0] -= self.centre * gradient[1]
        return loss, gradient

    def _mixing_information(self) -> Tensor:
        """Turn the matrix's inputs to their principal axes, and give the information about each."""
        count, first, second = 0, 0 * self.centre, 0 * self.centre.diag()
        for x in (block.values.double() for block in self._blocks()):
            count, first, second = count + len(x), first + x.sum(dim=0), second + x.T @ x
        self.mean = first / count
        spread, self.axes = torch.linalg.eigh(second / count - self.mean.outer(self.mean))
        return torch.outer(spread.clamp(min=0), self.information[1])

    def solve(self, mixes: bool) -> dict[str, Tensor]:
        """Find the slopes, the intercepts and, if it ``mixes`` classes, the matrix."""
        from scipy.optimize import Bounds, minimize

        information, classes = self.information, len(self.centre)
        start, gradient = self._loss(torch.zeros_like(information))
        # Under a prior of variance v, E[gradient²] = information + v · information².
        excess = (gradient**2 - information).sum(dim=1, keepdim=True).clamp(min=0)
        variance = excess / (information**2).sum(dim=1, keepdim=True).clamp(min=1e-300)
        variance = variance.clamp(1e-12, 25.0)
        if mixes:
            each = variance.new_full((classes, 1), _MIXING_VARIANCE / (classes**2 - classes))
            variance = torch.cat([variance, each])
            information = torch.cat([information, self._mixing_information()])
        unit = (information + 1 / variance).rsqrt()  # the posterior's width, as a preconditioner

        def objective(flat: Floats) -> tuple[float, Floats]:
            change = unit * torch.from_numpy(flat).to(unit).view_as(unit)
            loss, gradient = self._loss(change)
            loss = loss - start + (change**2 / variance).sum() / 2
            return float(loss), (unit * (gradient + change / variance)).flatten().cpu().numpy()

        lowest = torch.stack([-0.99 / unit[0], torch.full_like(unit[1], -torch.inf)])
        positive_slopes = Bounds(lowest.flatten().cpu().numpy(), np.inf)
        result = minimize(
            objective,
            np.zeros(unit.numel()),
            jac=True,
            method="L-BFGS-B",
            bounds=None if mixes else positive_slopes,
            options={"gtol": 0.1 if mixes else 1e-2, "ftol": 1e-7, "maxiter": 12 if mixes else 100},
        )
        change = unit * torch.from_numpy(result.x).to(unit).view_as(unit)
        slope, intercept = self._line(change)
        if not mixes:
            return {"slope": slope, "intercept": intercept}
        mixing = self.axes @ change[2:]
        return {"slope": slope, "intercept": intercept - self.mean @ mixing, "mixing": mixing}
