"""Choosing and blending calibrators by cross-validation."""

import copy
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from .._errors import CalibrationWarning
from .._inputs.arguments import check_integer
from .._inputs.logits import to_log_probs
from .._math.draws import shuffled
from .._tasks.labelled import Labelled
from .base import Calibrator
from .curve import along_curve, fit_curve
from .isotonic import IsotonicCalibration
from .log_loss import true_log_probs
from .platt import PlattScaling
from .temperature import TemperatureScaling
from .vector import VectorScaling
from .zeros import ZERO, is_zero

_DEFAULTS = (TemperatureScaling, PlattScaling, VectorScaling, IsotonicCalibration)
#: The places of Platt and vector scaling among them.
_PLATT, _VECTOR = 1, 2
#: What a blend may hold beside the candidates, which are numbered from 0.
_UNCHANGED, _CURVE = -1, -2
_MOST_POSITIONS = 200_000  # of dense outputs; more would cost time and change nothing
_MOST_COMPARED = 1 << 24  # logits in the cross-validation; what it chooses learns from all
_MANY_CLASSES = 2000  # past this, maps of one class against the rest only repeat the curve
_MOST_FOLDS = 1000  # each fits every candidate again
_SMALLEST_SHARE = 0.03
_FEW_ROWS = 500
_CLASSES_DIFFER = 0.01  # what vector scaling must take off the curve's log loss


class AutoCalibration(Calibrator):
    """The blend of calibrators with the least cross-validated log loss, or none of them.

    By default it tries a temperature, isotonic calibration, and a rising curve on the
    log-probabilities that also learns what a probability of 0 is worth. Behind that curve it tries
    Platt and vector scaling; with 3 to 128 classes, the latter gets a small matrix that mixes them.
    Where the classes have biases of their own, it also tries vector scaling without the curve.

    The outputs are left alone unless a calibrator beats them by more than a standard error. Under
    500 samples that test often misses, so the blend is then held close to a temperature, unless
    that is clearly worse. ``choice`` and ``losses`` say what was chosen and why.

    Args:
        candidates: Calibrators of your own choice, which get the outputs as they are.
        folds: For the cross-validation. Folds hold whole samples (images).
        seed: For the folds.
        multilabel: Each logit is a label of its own.
        ignore_index: A target value to leave out of the fit.
    """

    curve: Tensor

    _unchanged_from = 0

    def __init__(
        self,
        candidates: Sequence[Calibrator] | None = None,
        *,
        folds: int = 5,
        seed: int = 0,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        if candidates is None:
            candidates = [make() for make in _DEFAULTS]
        self.candidates = self._members(candidates, "candidates")
        self.folds = check_integer(folds, "folds", 2, _MOST_FOLDS)
        self.seed = check_integer(seed, "seed")

    @property
    def _takes_any_scale(self) -> bool:  # type: ignore[override]
        return any(candidate._takes_any_scale for candidate in self.candidates)

    @property
    def choice(self) -> dict[str, float]:
        """The share of each calibrator in the blend, such as ``{"unchanged": 1.0}``."""
        self._require_fit()
        return {self._name(index): share for index, share in self.fit_metadata["blend"]}

    @property
    def losses(self) -> dict[str, float]:
        """The cross-validated log loss of everything that was tried."""
        self._require_fit()
        return {self._name(index): loss for index, loss in self.fit_metadata["losses"]}

    def extra_repr(self) -> str:
        shares = self.choice.items() if self.fitted else ()
        return "chose: " + (" + ".join(f"{s:.0%} {name}" for name, s in shares) or "nothing yet")

    def _candidate(self, index: int) -> Calibrator:
        return cast("Calibrator", self.candidates[index])

    def _name(self, index: int) -> str:
        names = [type(candidate).__name__ for candidate in self.candidates]
        if index < 0:
            return "unchanged" if index == _UNCHANGED else "curve"
        return names[index] + (f"[{index}]" if names.count(names[index]) > 1 else "")

    def _follows_curve(self, index: int) -> bool:
        """Tell whether an entry of the blend takes the curve's output, where there is a curve."""
        plain_vector = self.fit_metadata.get("plain_vector", False)
        return index in (_CURVE, _PLATT) or (index == _VECTOR and not plain_vector)

    def _set_plain_vector(self, plain: bool) -> None:
        self.fit_metadata = {"plain_vector": plain}
        vars(self.candidates[_VECTOR])["_within_auto"] = not plain

    def learn(self, data: Labelled) -> None:
        data = data.thinned(max(1, _MOST_POSITIONS // len(data)))
        curved = tuple(map(type, self.candidates)) == _DEFAULTS
        left_out: tuple[type, ...] = (VectorScaling,) if self.multilabel else ()
        if curved and not self.multilabel and data.classes > _MANY_CLASSES:
            left_out = (PlattScaling, IsotonicCalibration)
        tried = [_UNCHANGED, *[_CURVE] * curved] + [
            index
            for index, candidate in enumerate(self.candidates)
            if not isinstance(candidate, left_out)
        ]
        if curved:
            self._set_plain_vector(False)
        with warnings.catch_warnings():  # the comparison is the verdict on a candidate
            warnings.simplefilter("ignore", CalibrationWarning)
            compared = data.sample(max(_FEW_ROWS // 2, _MOST_COMPARED // data.classes))
            compared = compared if compared.has_positions() else data
            log_probs, weights = self._held_out(compared, tried)
            if curved and _VECTOR in tried:
                self._try_plain_vector(compared, log_probs, weights, tried)
            shares = _blend(log_probs, weights, self._plain_column(tried))
            if 0 < shares[0] < 1 and (true_log_probs(data, None)[0] <= ZERO).any():
                shares[0] = 0  # it would only take from what the others give to zeros
                shares /= shares.sum()
            blend = [[i, s] for i, s in zip(tried, shares.tolist(), strict=False) if s > 0]
            bent = data
            if curved and any(self._follows_curve(index) for index, _ in blend):
                self.store(curve=fit_curve(data))
                bent = data.mapped(lambda logits: along_curve(logits, self.curve, self.multilabel))
            for index in (index for index, _ in blend if index >= 0):
                self._candidate(index)._fit_checked(bent if self._follows_curve(index) else data)
        losses = (-weights @ log_probs).tolist()
        self.fit_metadata = {
            **self.fit_metadata,
            "blend": blend,
            "losses": [*map(list, zip(tried, losses, strict=False))],
        }

    def _try_plain_vector(
        self, data: Labelled, log_probs: Tensor, weights: Tensor, tried: list[int]
    ) -> None:
        """Put vector scaling without the curve in its column of ``log_probs``, if that is better.

        The curve bends to make up for the classes' biases, and no later step can undo that.
        """
        bent = log_probs[:, tried.index(_VECTOR)]
        if weights @ (bent - log_probs[:, tried.index(_CURVE)]) > _CLASSES_DIFFER:
            self._set_plain_vector(True)
            plain = self._held_out(data, [_VECTOR])[0][:, 0]
            if weights @ plain > weights @ bent:
                bent.copy_(plain)
            else:
                self._set_plain_vector(False)

    def _plain_column(self, tried: list[int]) -> int:
        """Find the temperature among what was tried, or else the unchanged output."""
        kinds = [type(self.candidates[index]) if index >= 0 else None for index in tried]
        return kinds.index(TemperatureScaling) if TemperatureScaling in kinds else 0

    def _keep_unchanged(self, data: Labelled) -> None:
        log_probs, weights = true_log_probs(data, None)
        loss = -float(weights @ _softened(log_probs, 30.0) / weights.sum())
        self.fit_metadata = {"blend": [[-1, 1.0]], "losses": [[-1, loss]]}

    def _held_out(self, data: Labelled, tried: list[int]) -> tuple[Tensor, Tensor]:
        """The out-of-fold log-probability of each truth under each candidate, and its weight."""
        folds = min(self.folds, len(data))
        fold_of = (shuffled(len(data), self.seed, "folds") % folds).to(data.values.device)
        pieces, masses = [], []
        for fold in range(folds):
            plain = bent = data.rows(fold_of != fold), data.rows(fold_of == fold)
            trainable = plain[0].has_positions()
            if trainable and _CURVE in tried:
                curve = partial(along_curve, curve=fit_curve(plain[0]), multilabel=self.multilabel)
                bent = plain[0].mapped(curve), plain[1].mapped(curve)
            columns = []
            for index in tried:
                train, held = bent if self._follows_curve(index) else plain
                trial = copy.deepcopy(self._candidate(index)) if index >= 0 and trainable else None
                if trial is not None:
                    trial._fit_checked(train)
                true, mass = true_log_probs(held, trial)
                columns.append(_softened(true, 30.0))
            pieces.append(torch.stack(columns, dim=1))
            masses.append(mass)
        weights = torch.cat(masses)
        return torch.cat(pieces), weights / weights.sum()

    def transform(self, logits: Tensor) -> Tensor:
        sigmoid = self.multilabel or logits.shape[1] == 1
        if (floor := self.fit_metadata.get("floor")) is not None:  # format 1 lifted zeros first
            logits = logits if sigmoid else logits.log_softmax(dim=1)
            logits = torch.where(is_zero(logits, sigmoid), -floor * logits.sign(), logits)
        curved = hasattr(self, "curve")
        bent, terms = along_curve(logits, self.curve, self.multilabel) if curved else logits, []
        for index, share in self.fit_metadata["blend"]:
            own = bent if self._follows_curve(index) else logits
            own = own if index < 0 else self._candidate(index)(own)
            own = to_log_probs(own, sigmoid)
            terms.append(own.clamp(min=-1e30) + math.log(share))
        mixed = terms[0] if len(terms) == 1 else torch.stack(terms).logsumexp(dim=0)
        mixed = mixed[1] - mixed[0] if sigmoid else mixed
        # A zero that the blend has left is for the floor to lift.
        return mixed.where(is_zero(mixed, sigmoid), _softened(mixed, 12.0 if sigmoid else 30.0))


def _softened(logits: Tensor, limit: float) -> Tensor:
    """Unchanged within ±limit and squeezed beyond it: the order stays, and float32 holds it."""
    inside = logits.clamp(-limit, limit)
    beyond = (logits - inside).clamp(-1e9, 1e9)
    return inside + 0.2 * beyond.sign() * beyond.abs().log1p()


def _blend(log_probs: Tensor, weights: Tensor, plain: int) -> Tensor:
    """Give the likeliest shares of a mixture of the columns, of which 0 is the unchanged output.

    Those shares are noisy, so a prior favours the column ``plain``, and those near the best.
    """
    gains = log_probs - log_probs[:, :1]
    mean = weights @ gains
    error = (weights**2 @ (gains - mean) ** 2).sqrt()
    few, columns = len(weights) < _FEW_ROWS, torch.eye(len(mean)).to(mean)
    if not ((mean > error + 1e-9).any() or (few and mean[plain] > -2 * error[plain])):
        return columns[0]
    prior = (1 + columns[0] + 5 * columns[plain]) * (0.2 * len(weights) * mean).softmax(dim=0)
    prior *= 0.4 / math.sqrt(len(weights)) / prior.sum()  # it weighs as much as 0.4 √n samples
    probs, shares = log_probs.exp(), columns.mean(dim=0)
    for iteration in range(150):  # expectation-maximisation
        shares = shares * ((weights / (probs @ shares)) @ probs) + prior * (shares > 0)
        shares /= shares.sum()
        if iteration == 110:
            shares = shares * (shares >= shares.max().clamp(max=_SMALLEST_SHARE))
    return shares
