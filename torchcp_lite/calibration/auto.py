"""Choosing and blending calibrators by cross-validation.

A *blend* is a weighted mean of the probabilities that its *entries* give, and an entry's weight is
its *share*. An entry is a *candidate* (here a calibrator to try), the model's unchanged output, or
the *curve* of ``curve.py``. Only the default candidates come with the curve. A *zero* is a class of
probability exactly 0; see ``zeros.py``.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import CalibrationWarning
from .._inputs.arguments import check_integer
from .._inputs.logits import to_log_probs
from .._math.draws import seeded_permutation
from .._tasks.labelled import Labelled
from .base import Calibrator, CalibratorMetadata
from .curve import AfterCurve, along_curve, fit_curve
from .isotonic import IsotonicCalibration
from .log_loss import true_log_probs
from .platt import PlattScaling
from .temperature import TemperatureScaling
from .vector import VectorScaling
from .zeros import ZERO, is_zero

_DEFAULTS = (TemperatureScaling, PlattScaling, VectorScaling, IsotonicCalibration)
# What may enter a blend is known by an index: a candidate by its place in the list, and the model's
# own output and the bare curve by negative numbers. Saved fits hold these indices.
_PLATT = 1  # this and the next are places in _DEFAULTS
_VECTOR = 2
_UNCHANGED = -1
_CURVE = -2

_MOST_POSITIONS = 200_000  # of dense outputs; more would cost time and change nothing
_MOST_COMPARED = 1 << 24  # logits in the cross-validation; the blend is then fitted on all samples
_MANY_CLASSES = 2000  # past this, maps of one class against the rest only repeat the curve
_MOST_FOLDS = 1000  # each fits every candidate again
_FEW_SAMPLES = 500  # with fewer, a real gain often stays within its standard error
# The classes have biases of their own if vector scaling takes this much off the curve's log loss.
_CLASSES_DIFFER = 0.01

# The search for a blend's shares. Late in it, those below the smallest share are dropped.
_BLEND_ITERATIONS = 150
_DROP_AT_ITERATION = 110
_SMALLEST_SHARE = 0.03

# Beyond these sizes, values grow only logarithmically; see _squeezed.
_LOG_PROB_LIMIT = 30.0
_LOG_ODDS_LIMIT = 12.0


class AutoMetadata(CalibratorMetadata, total=False):
    """What :class:`AutoCalibration` chose, and why."""

    #: ``[index, share]`` for each entry of the blend.
    blend: list[list[Any]]
    #: ``[index, cross-validated log loss]`` for everything that was tried.
    losses: list[list[Any]]
    #: Whether vector scaling takes the model's own output, and not that of the curve.
    plain_vector: bool
    #: Only in a fit that was saved in format 1: the negative logit that first replaces each zero.
    floor: float | None


class AutoCalibration(Calibrator):
    """Try several calibrators, and blend them to get the lowest cross-validated log loss.

    If none beats the uncalibrated logits by more than a standard error, the logits stay unchanged.
    With under 500 samples, that comparison is too noisy, so the blend stays close to temperature
    scaling unless that is significantly worse. After ``fit``, ``choice`` says what was chosen, and
    ``losses`` says why.

    By default it tries:

    - temperature scaling and isotonic calibration;
    - ``"curve"``, a piecewise linear function of the log-probabilities, which in effect gives
      likely and unlikely classes different temperatures, and learns a small value for probabilities
      of 0;
    - that curve followed by Platt scaling;
    - that curve followed by vector scaling, which with 3 to 128 classes also learns how each
      class's logit should affect the others;
    - vector scaling without the curve, if the model favours some classes.

    Args:
        candidates: Your own list of calibrators to try instead. They are applied directly to the
            logits, without the curve.
        folds: The number of cross-validation folds. The pixels of one image stay in one fold.
        seed: The seed for the folds.
        multilabel: True for independent yes-or-no labels, with a sigmoid for each logit.
        ignore_index: A target value to leave out of the fit.
    """

    fit_metadata: AutoMetadata
    #: The result of ``fit_curve``. It is stored only if the blend needs it.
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
            candidates = [kind() for kind in _DEFAULTS]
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
        """The cross-validated log loss of each calibrator that was tried."""
        self._require_fit()
        return {self._name(index): loss for index, loss in self.fit_metadata["losses"]}

    def extra_repr(self) -> str:
        if not self.fitted:
            return "chose: nothing yet"
        return "chose: " + " + ".join(f"{share:.0%} {name}" for name, share in self.choice.items())

    def _candidate(self, index: int) -> Calibrator:
        return cast("Calibrator", self.candidates[index])

    def _name(self, index: int) -> str:
        if index == _UNCHANGED:
            return "unchanged"
        if index == _CURVE:
            return "curve"
        names = [type(candidate).__name__ for candidate in self.candidates]
        if names.count(names[index]) > 1:
            return f"{names[index]}[{index}]"
        return names[index]

    def learn(self, data: Labelled) -> None:
        data = data.thinned(max(1, _MOST_POSITIONS // len(data)))
        tried = self._indices_to_try(data.classes)
        # A candidate that fits badly just loses the comparison, so its warnings are of no use.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CalibrationWarning)
            log_probs, weights, plain_vector = self._compare(_samples_to_compare(data), tried)
            blend = self._choose_blend(data, tried, log_probs, weights)
            self._fit_blend(data, blend, plain_vector, has_curve=_CURVE in tried)
        mean_losses = (-weights @ log_probs).tolist()
        losses = [[index, loss] for index, loss in zip(tried, mean_losses, strict=True)]
        if _CURVE in tried:
            self.fit_metadata = {"plain_vector": plain_vector}
        self.fit_metadata = {**self.fit_metadata, "blend": blend, "losses": losses}

    def _indices_to_try(self, n_classes: int) -> list[int]:
        """List what may enter the blend, with the unchanged output first."""
        has_defaults = tuple(map(type, self.candidates)) == _DEFAULTS
        left_out: tuple[type, ...] = ()
        if self.multilabel:
            left_out = (VectorScaling,)
        elif has_defaults and n_classes > _MANY_CLASSES:
            left_out = (PlattScaling, IsotonicCalibration)
        tried = [_UNCHANGED]
        if has_defaults:
            tried.append(_CURVE)
        for index, candidate in enumerate(self.candidates):
            if not isinstance(candidate, left_out):
                tried.append(index)
        return tried

    def _compare(self, data: Labelled, tried: list[int]) -> tuple[Tensor, Tensor, bool]:
        """Do :meth:`_cross_validate`, and also tell whether vector scaling is best without a curve.

        Where classes have biases of their own, the curve bends to make up for them, and vector
        scaling behind it cannot undo that. It is then also tried *plain*, on the model's own
        output, and its column of the log-probabilities holds the better of the two forms.
        """
        log_probs, weights = self._cross_validate(data, tried, plain_vector=False)
        if _CURVE not in tried or _VECTOR not in tried:
            return log_probs, weights, False
        with_curve = log_probs[:, tried.index(_VECTOR)]
        curve_alone = log_probs[:, tried.index(_CURVE)]
        classes_differ = weights @ (with_curve - curve_alone) > _CLASSES_DIFFER
        if not classes_differ:
            return log_probs, weights, False
        plain_log_probs, _ = self._cross_validate(data, [_VECTOR], plain_vector=True)
        without_curve = plain_log_probs[:, 0]
        plain_vector = bool(weights @ without_curve > weights @ with_curve)
        if plain_vector:
            log_probs[:, tried.index(_VECTOR)] = without_curve
        return log_probs, weights, plain_vector

    def _cross_validate(
        self, data: Labelled, tried: list[int], *, plain_vector: bool
    ) -> tuple[Tensor, Tensor]:
        """Give the out-of-fold log-probabilities of the M true labels, and their weights.

        The log-probabilities are ``(M, len(tried))``. The weights are ``(M,)``, and sum to 1.
        """
        n_folds = min(self.folds, len(data))
        fold_of_sample = (seeded_permutation(len(data), self.seed, "folds") % n_folds).to(
            data.values.device
        )
        all_log_probs = []
        all_weights = []
        for fold in range(n_folds):
            training = data.rows(fold_of_sample != fold)
            held_out = data.rows(fold_of_sample == fold)
            log_probs, weights = self._try_on_fold(training, held_out, tried, plain_vector)
            all_log_probs.append(log_probs)
            all_weights.append(weights)
        weights = torch.cat(all_weights)
        return torch.cat(all_log_probs), weights / weights.sum()

    def _try_on_fold(
        self, training: Labelled, held_out: Labelled, tried: list[int], plain_vector: bool
    ) -> tuple[Tensor, Tensor]:
        """Do :meth:`_cross_validate` for one fold, without scaling the weights to a sum of 1."""
        can_train = training.has_positions()
        plain_split = curved_split = (training, held_out)
        if can_train and _CURVE in tried:
            curve = fit_curve(training)
            curved_split = (
                AfterCurve.of(training, curve, self.multilabel),
                AfterCurve.of(held_out, curve, self.multilabel),
            )
        columns = []
        for index in tried:
            if _follows_curve(index, plain_vector):
                trial_training, trial_held_out = curved_split
            else:
                trial_training, trial_held_out = plain_split
            trial = None  # the held-out logits are then judged as they are
            if can_train and _is_candidate(index):
                trial = copy.deepcopy(self._candidate(index))
                trial._fit_checked(trial_training)
            log_probs, weights = true_log_probs(trial_held_out, trial)
            columns.append(_squeezed(log_probs, _LOG_PROB_LIMIT))
        return torch.stack(columns, dim=1), weights

    def _choose_blend(
        self, data: Labelled, tried: list[int], log_probs: Tensor, weights: Tensor
    ) -> list[list[Any]]:
        """Give ``[index, share]`` for each entry of the blend."""
        shares = _blend_shares(log_probs, weights, self._favoured_column(tried))
        is_partly_unchanged = 0 < shares[0] < 1  # the unchanged output is first in `tried`
        if is_partly_unchanged and _has_label_at_zero(data):
            # The unchanged output gives such a label nothing, so its share would only dilute the
            # probability that the other entries give to that label.
            shares[0] = 0
            shares /= shares.sum()
        pairs = zip(tried, shares.tolist(), strict=True)
        return [[index, share] for index, share in pairs if share > 0]

    def _favoured_column(self, tried: list[int]) -> int:
        """Give the place in ``tried`` of TemperatureScaling, or else of the unchanged output."""
        for column, index in enumerate(tried):
            if _is_candidate(index) and type(self.candidates[index]) is TemperatureScaling:
                return column
        return 0

    def _fit_blend(
        self, data: Labelled, blend: list[list[Any]], plain_vector: bool, *, has_curve: bool
    ) -> None:
        """Fit what the blend holds, now on all the samples."""
        indices = [index for index, _ in blend]
        curved = data
        if has_curve and any(_follows_curve(index, plain_vector) for index in indices):
            self.store(curve=fit_curve(data))
            curved = AfterCurve.of(data, self.curve, self.multilabel)
        for index in filter(_is_candidate, indices):
            if _follows_curve(index, plain_vector):
                self._candidate(index)._fit_checked(curved)
            else:
                self._candidate(index)._fit_checked(data)

    def _keep_unchanged(self, data: Labelled) -> None:
        log_probs, weights = true_log_probs(data, calibrate=None)
        loss = -float(weights @ _squeezed(log_probs, _LOG_PROB_LIMIT) / weights.sum())
        self.fit_metadata = {"blend": [[_UNCHANGED, 1.0]], "losses": [[_UNCHANGED, loss]]}

    def transform(self, logits: Tensor) -> Tensor:
        sigmoid = self.multilabel or logits.shape[1] == 1
        format_1_floor = self.fit_metadata.get("floor")
        if format_1_floor is not None:
            logits = _with_zeros_replaced(logits, sigmoid, format_1_floor)
        mixed = self._blended_log_probs(logits, sigmoid)
        limit = _LOG_PROB_LIMIT
        if sigmoid:
            mixed = mixed[1] - mixed[0]  # the log-odds
            limit = _LOG_ODDS_LIMIT
        # Zeros are not squeezed, so that the base class still finds them and applies its floor.
        return mixed.where(is_zero(mixed, sigmoid), _squeezed(mixed, limit))

    def _blended_log_probs(self, logits: Tensor, sigmoid: bool) -> Tensor:
        """Give the blend's ``(M, K)`` log p; for a sigmoid, log(1 − p) and log p, stacked."""
        curved = logits
        if hasattr(self, "curve"):
            curved = along_curve(logits, self.curve, self.multilabel)
        plain_vector = self.fit_metadata.get("plain_vector", False)
        terms = []
        for index, share in self.fit_metadata["blend"]:
            term = logits
            if _follows_curve(index, plain_vector):
                term = curved
            if _is_candidate(index):
                term = self._candidate(index)(term)
            term = to_log_probs(term, sigmoid)
            terms.append(term.clamp(min=ZERO) + math.log(share))
        if len(terms) == 1:
            return terms[0]
        return torch.stack(terms).logsumexp(dim=0)


def _is_candidate(index: int) -> bool:
    return index >= 0


def _follows_curve(index: int, plain_vector: bool) -> bool:
    """Tell whether an entry of the blend takes the curve's output, where there is a curve."""
    if index == _VECTOR:
        return not plain_vector
    return index in (_CURVE, _PLATT)


def _samples_to_compare(data: Labelled) -> Labelled:
    """Choose as many samples as the cross-validation can afford."""
    chosen = data.sample(max(_FEW_SAMPLES // 2, _MOST_COMPARED // data.classes))
    if chosen.has_positions():
        return chosen
    return data


def _has_label_at_zero(data: Labelled) -> bool:
    log_probs, _ = true_log_probs(data, calibrate=None)
    return bool((log_probs <= ZERO).any())


def _blend_shares(log_probs: Tensor, weights: Tensor, favoured: int) -> Tensor:
    """Give the likeliest shares of a mixture of the columns, of which 0 is the unchanged output.

    The unchanged output gets it all, unless some column beats it by more than a standard error.
    With few samples, it is enough that the column ``favoured`` is not clearly worse. The likeliest
    shares are noisy, so a prior leans towards that column, and towards those near the best.

    The arguments ``log_probs`` and ``weights`` are the results of ``_cross_validate``.
    """
    n_samples = len(weights)
    gains = log_probs - log_probs[:, :1]
    mean_gain = weights @ gains
    standard_error = (weights**2 @ (gains - mean_gain) ** 2).sqrt()
    all_on = torch.eye(len(mean_gain)).to(mean_gain)  # all_on[c] gives every share to column c

    any_clearly_better = (mean_gain > standard_error + 1e-9).any()
    favoured_may_be_better = mean_gain[favoured] > -2 * standard_error[favoured]
    worth_blending = any_clearly_better or (n_samples < _FEW_SAMPLES and favoured_may_be_better)
    if not worth_blending:
        return all_on[0]

    preference = 1 + all_on[0] + 5 * all_on[favoured]
    nearness_to_best = (0.2 * n_samples * mean_gain).softmax(dim=0)
    prior = preference * nearness_to_best
    prior *= 0.4 / math.sqrt(n_samples) / prior.sum()  # it weighs as much as 0.4 √n samples

    probs = log_probs.exp()
    shares = all_on.mean(dim=0)
    for iteration in range(_BLEND_ITERATIONS):  # expectation-maximisation
        responsibilities = shares * ((weights / (probs @ shares)) @ probs)
        shares = responsibilities + prior * (shares > 0)
        shares /= shares.sum()
        if iteration == _DROP_AT_ITERATION:
            least_kept = shares.max().clamp(max=_SMALLEST_SHARE)  # the largest always stays
            shares = shares * (shares >= least_kept)
    return shares


def _squeezed(logits: Tensor, limit: float) -> Tensor:
    """Make the values beyond ±limit grow only logarithmically.

    Unlike a clamp that keeps their order, and they stay small enough for float32 to show it.
    """
    inside = logits.clamp(-limit, limit)
    beyond = (logits - inside).clamp(-1e9, 1e9)
    return inside + 0.2 * beyond.sign() * beyond.abs().log1p()


def _with_zeros_replaced(logits: Tensor, sigmoid: bool, floor: float) -> Tensor:
    """Put the negative logit ``floor`` in place of zeros, as a fit of format 1 expects.

    Under a sigmoid, a probability of 1 likewise gets ``-floor``.
    """
    if not sigmoid:
        logits = logits.log_softmax(dim=1)
    return torch.where(is_zero(logits, sigmoid), -floor * logits.sign(), logits)
