"""A quantile head: an ordinary last layer, or one fitted on a frozen network's features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ._inputs.arguments import check_integer, check_rate
from ._inputs.targets import real_targets
from ._inputs.values import check_not_empty, check_same_length, refuse_non_finite
from ._math.arrays import MAX_VALUES, classes_last, map_rows, pinball
from ._math.draws import shuffled
from ._math.positions import at_positions, by_position, chosen_positions, is_feature_map
from ._storage import older_formats
from ._storage.fitted_module import FittedModule
from ._torch.tensors import (
    ArrayLike,
    as_float,
    as_tensor,
    on_device_of,
    per_sample,
    without_autocast,
)

_USUAL_QUANTILES = (0.05, 0.95)
_HIDDEN = 128
_BATCH = 256
_HELD_OUT_SHARE = 0.15
_MOST_STEPS = 20_000
_PATIENCE = 12  # looks at the held-out rows without a gain
_LAYERS = ("hidden_weight", "hidden_bias", "last_weight", "last_bias")


def _check_quantiles(quantiles: Sequence[float]) -> tuple[float, ...]:
    levels = tuple(check_rate(level, "quantiles") for level in quantiles)
    if not levels or any(low >= high for low, high in pairwise(levels)):
        raise ValueError(f"quantiles must rise strictly, as (0.05, 0.95) does; got {quantiles!r}.")
    return levels


def pinball_loss(output: ArrayLike, target: ArrayLike, quantiles: Sequence[float]) -> Tensor:
    """The mean of max(q·(y − ŷ), (q − 1)·(y − ŷ)), which the true q-quantiles minimise.

    Args:
        output: ``(N, Q)`` or ``(N, D, Q)``, one column for each of ``quantiles``.
        target: ``(N,)``, ``(N, 1)`` or ``(N, D)``.
        quantiles: The levels, rising.

    Example:
        >>> round(float(pinball_loss([[0.0, 2.0]], [1.0], (0.1, 0.9))), 3)
        0.1
    """
    levels = _check_quantiles(quantiles)
    predicted, truth = as_float(output, "output"), as_float(target, "target")
    check_same_length(predicted, truth)
    shape = predicted.shape[:-1]
    fits = [n for n in truth.shape[1:] if n != 1] == [n for n in shape[1:] if n != 1]
    if predicted.ndim < 2 or predicted.shape[-1] != len(levels) or not fits:
        raise ValueError(
            f"output has shape {tuple(predicted.shape)} and target {tuple(truth.shape)}; expected "
            f"(N, {len(levels)}) with (N,), or (N, D, {len(levels)}) with (N, D): a last axis "
            "with one column for each quantile."
        )
    shortfall = truth.to(predicted.device).reshape(*shape, 1) - predicted
    return on_device_of(output, pinball(shortfall, shortfall.new_tensor(levels)).mean())


def _uncrossed(raw: Tensor) -> Tensor:
    """A centre and positive gaps make quantiles that cannot cross."""
    ladder = torch.cat([torch.zeros_like(raw[..., :1]), softplus(raw[..., 1:]).cumsum(-1)], dim=-1)
    return raw[..., :1] + (ladder - ladder[..., -1:] / 2)


class QuantileHead(FittedModule):
    """A layer that predicts quantiles of the target, which cannot cross.

    Its output is ``(N, Q)``, or ``(N, D, Q)`` for D targets.

    With ``in_features`` it is a last layer to train yourself, with :func:`pinball_loss`. Given as
    ``head=QuantileHead()`` to a wrapper or callback, it is fitted for you on the frozen network's
    features: one hidden layer that learns offsets from the point prediction, on standardised
    values, and stops early on held-out samples. For a dense output it does so for each pixel, from
    the last feature map and the pixel's place, and then takes images of any size.

    Args:
        in_features: The width of its input, if you train it yourself.
        quantiles: The levels, of which ``head=`` uses the first and the last. By default they
            follow the rule: alpha/2 and 1 − alpha/2, or the one that a score with ``side`` needs.
            Without a rule they are 0.05 and 0.95.
        n_targets: D, if you train it yourself.
        layer: As ``head=``, the name of the submodule whose input is the features. By default
            the last ``nn.Linear`` that runs, or for a dense output the last convolution.

    Example:
        >>> QuantileHead(8)(torch.zeros(5, 8)).shape
        torch.Size([5, 2])
    """

    centre: Tensor
    unit: Tensor
    spread: Tensor

    def __init__(
        self,
        in_features: int | None = None,
        quantiles: Sequence[float] | None = None,
        *,
        n_targets: int = 1,
        layer: str | None = None,
    ) -> None:
        super().__init__()
        self.quantiles = _USUAL_QUANTILES if quantiles is None else _check_quantiles(quantiles)
        self._automatic = ("quantiles",) if quantiles is None else ()
        self.n_targets = check_integer(n_targets, "n_targets", 1)
        self.layer = layer
        self.in_features = (
            None if in_features is None else check_integer(in_features, "in_features", 1)
        )
        if self.in_features is not None:
            self.linear = nn.Linear(self.in_features, self.n_targets * len(self.quantiles))

    def forward(self, features: Tensor, prediction: Tensor | None = None) -> Tensor:
        """Quantiles from ``features``; after :meth:`fit`, around the point ``prediction``.

        Args:
            features: The input of the network's last layer.
            prediction: The network's point predictions, if the head was fitted on those.
        """
        if prediction is None:
            if self.in_features is None or self.fitted:
                raise ValueError(
                    "To train a QuantileHead as a layer, build it with in_features. One that is "
                    "fitted on frozen features is called as head(features, prediction)."
                )
            quantiles = _uncrossed(self.linear(features).unflatten(-1, (self.n_targets, -1)))
            return quantiles[..., 0, :] if self.n_targets == 1 else quantiles
        self._require_fit()
        if self.fit_metadata.get("dense"):
            return self._of_images(features, prediction)
        quantiles = self._of_rows(features, prediction)
        if prediction.ndim > 2:
            return torch.unflatten(quantiles, 1, prediction.shape[1:])
        return quantiles[:, 0] if quantiles.shape[1] == 1 else quantiles

    def _of_images(self, features: Tensor, prediction: Tensor) -> Tensor:
        def quantiles(point: Tensor, maps: Tensor) -> Tensor:
            found = map_rows(self._of_rows, *map(classes_last, by_position(maps, point)))
            found = found.reshape(point.shape[0], -1, *found.shape[1:]).transpose(1, 2)
            return found.reshape(*point.shape, len(self.quantiles))

        check_same_length(features, prediction, "features")
        if features.ndim < 3 or prediction.ndim - features.ndim not in (-1, 0):
            raise ValueError(
                f"Got features of shape {tuple(features.shape)} for a prediction of shape "
                f"{tuple(prediction.shape)}, but fit saw (N, C, ...) feature maps. Use the same "
                "network and layer, or fit again."
            )
        return map_rows(quantiles, prediction, features)

    def _of_rows(self, features: Tensor, prediction: Tensor) -> Tensor:
        x, point = _inputs(features, prediction)
        if x.shape[1] != self.centre.shape[0]:
            raise ValueError(
                f"Got {x.shape[1]} features and predictions for each sample, but fit saw "
                f"{self.centre.shape[0]}. Use the same network and layer, or fit again."
            )
        with without_autocast(x.device):
            x = ((x - self.centre.to(x.device)) * self.unit.to(x.device)).float()
            layers = [self.get_buffer(name).to(x.device) for name in _LAYERS]
            offsets = _offsets(x, layers, len(self.quantiles)) * self.spread.to(x.device)[:, None]
        return (point[..., None] + offsets).to(point.dtype)

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        inputs, outputs = len(self.centre), len(self.spread) * len(self.quantiles)
        layers = ((inputs, _HIDDEN), (_HIDDEN,), (_HIDDEN, outputs), (outputs,))
        return {"unit": (inputs,), **dict(zip(_LAYERS, layers, strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(older_formats.upgraded_head(state, _USUAL_QUANTILES))

    def _quantiles_for(self, side: str, alpha: float) -> tuple[float, ...]:
        """The levels to learn for a rule: those that were given, or else those that it needs."""
        if not self._automatic:
            return self.quantiles
        if side == "both":
            return alpha / 2, 1 - alpha / 2
        other = min(alpha, (1 - alpha) / 2)
        return (other, 1 - alpha) if side == "upper" else (alpha, 1 - other)

    def fit(
        self,
        features: ArrayLike,
        prediction: ArrayLike,
        target: ArrayLike,
        *,
        seed: int = 0,
        ignore_nan: bool = False,
        quantiles: Sequence[float] | None = None,
    ) -> "QuantileHead":
        """Learn from a frozen network's ``(N, F)`` features, or maps, and its predictions.

        ``quantiles`` are as many levels to learn in place of its own.

        Args:
            features: The input of the network's last layer.
            prediction: The network's point predictions.
            target: The truth for each sample.
            seed: For the random choices, so that they repeat.
            ignore_nan: Leave out the targets that are NaN.
            quantiles: Other levels to learn than its own, and as many.
        """
        levels = self.quantiles if quantiles is None else _check_quantiles(quantiles)
        if len(levels) != len(self.quantiles) and not self._automatic:
            raise ValueError(f"Got the quantiles {levels}; expected as many as {self.quantiles}.")
        output = as_tensor(prediction, "prediction").detach()
        truth = real_targets(target, tuple(output.shape), output, ignore_nan)
        refuse_non_finite(output, "The output")
        seen = as_tensor(features, "features").detach().to(output.device)
        check_same_length(seen, output, "features")
        refuse_non_finite(seen, "features")
        if dense := is_feature_map(seen, output):
            seen, output, truth = _some_pixels(seen, output, truth)
        x, point = _inputs(seen, output)
        residuals = per_sample(truth).double() - point.double()
        if (unknown := residuals.isnan().all(dim=1)).any():
            x, residuals = x[~unknown], residuals[~unknown]
        check_not_empty(len(x))
        spread = residuals.abs().nanmean(dim=0).nan_to_num(1).clamp(min=1e-30)
        deviation, centre = torch.std_mean(x, dim=0, correction=0)
        unit = torch.where(deviation > 1e-6 * centre.abs(), 1 / deviation, 0)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_autocast(x.device),
        ):
            x, y = ((x - centre) * unit).float(), (residuals / spread).float()
            layers = _train(x.clone(), y.clone(), levels, seed)
        with self._transaction():
            self._forget()
            if self._automatic:
                vars(self)["quantiles"] = levels
            self.store(
                centre=centre, unit=unit, spread=spread, **dict(zip(_LAYERS, layers, strict=True))
            )
            self.fit_metadata = {"rows": len(x), "dense": dense}
        return self


def _some_pixels(features: Tensor, prediction: Tensor, truth: Tensor) -> list[Tensor]:
    """A row for each pixel; of whole images, only so many that memory stays bounded."""
    if features.ndim == 3:
        return [classes_last(values) for values in (features, prediction, truth)]
    check_not_empty(len(features))
    most, pixels = max(1, MAX_VALUES // features.shape[:2].numel()), []
    for row in range(len(features)):
        maps, point = by_position(features[row : row + 1], prediction[row : row + 1])
        own = truth[row].reshape(point.shape)
        counted = ~own.isnan().all(dim=1)
        places = chosen_positions(torch.tensor([row]), counted, min(most, own.shape[2]))
        pixels.append([classes_last(at_positions(v, places)) for v in (maps, point, own)])
    return [torch.cat(column) for column in zip(*pixels, strict=True)]


def _inputs(features: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """What the fitted head sees, and the ``(N, D)`` prediction."""
    point, x = (
        per_sample(as_float(prediction, "prediction")),
        per_sample(as_float(features, "features")),
    )
    check_same_length(x, point, "features")
    return torch.cat([x, point.to(x.dtype)], dim=1), point


def _offsets(x: Tensor, layers: Sequence[Tensor], levels: int) -> Tensor:
    hidden_weight, hidden_bias, last_weight, last_bias = layers
    # A feature that was all but constant in training must not explode later.
    hidden = silu(torch.addmm(hidden_bias, x.clamp(-8, 8), hidden_weight))
    return _uncrossed(torch.addmm(last_bias, hidden, last_weight).unflatten(1, (-1, levels)))


def _start(x: Tensor, y: Tensor, levels: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Layers that give every row the residuals' overall quantiles."""
    overall = y[:: max(1, len(y) // 100_000)].nanquantile(levels, dim=0).T.nan_to_num(0)
    gaps = overall.diff(dim=1).clamp(min=1e-3)
    raw = torch.cat([(overall[:, :1] + overall[:, -1:]) / 2, gaps + (-gaps).expm1().neg().log()], 1)
    weight = torch.randn(x.shape[1], _HIDDEN, generator=generator, dtype=x.dtype).to(x.device)
    last_weight = x.new_zeros(_HIDDEN, raw.numel())
    return [weight / math.sqrt(x.shape[1]), x.new_zeros(_HIDDEN), last_weight, raw.flatten()]


def _train(x: Tensor, y: Tensor, quantiles: tuple[float, ...], seed: int) -> list[Tensor]:
    generator, levels = torch.Generator().manual_seed(seed % 2**63), y.new_tensor(quantiles)
    start = _start(x, y, levels, generator)
    order = shuffled(len(x), seed, "head").to(x.device)
    held, train = order.tensor_split([int(len(x) * _HELD_OUT_SHARE)])
    if len(held) < 5:
        return start

    def row_losses(layers: Sequence[Tensor], rows: Tensor) -> Tensor:
        truth = y[rows, :, None]
        shortfall = (truth - _offsets(x[rows], layers, len(quantiles))).where(~truth.isnan(), 0)
        return pinball(shortfall, levels).mean(dim=(1, 2))

    layers = [layer.clone().requires_grad_() for layer in start]
    averaged, best = [layer.clone() for layer in start], start
    optimizer = torch.optim.AdamW(
        layers, lr=3e-3 * min(1, math.sqrt(64 / x.shape[1])), weight_decay=0.01
    )
    start_losses = best_losses = row_losses(start, held)
    steps_per_look = min(200, max(10, 2 * len(train) // _BATCH))
    stale = 0
    for _ in range(_MOST_STEPS // steps_per_look):
        draws = torch.randint(len(train), (steps_per_look, _BATCH), generator=generator)
        for rows in train[draws.to(x.device)]:
            optimizer.zero_grad()
            row_losses(layers, rows).mean().backward()
            optimizer.step()
            for mean, layer in zip(averaged, layers, strict=True):  # evens out the steps' noise
                mean.lerp_(layer.detach(), 1 / steps_per_look)
        losses = row_losses(averaged, held)
        stale = 0 if losses.mean() < best_losses.mean() * (1 - 1e-4) else stale + 1
        if stale == 0:
            best, best_losses = [layer.clone() for layer in averaged], losses
        elif stale == _PATIENCE:
            break
    gains = start_losses - best_losses
    return best if gains.mean() > gains.std() / math.sqrt(len(gains)) else start
