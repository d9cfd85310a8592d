"""A quantile head: an ordinary last layer, or one fitted on a frozen network's features.

A fitted head is a small MLP with one hidden layer. Its *inputs* are the F features and the D point
predictions, and it gives the *offsets* of Q quantiles from each prediction. A *level* is the
probability of a quantile, such as 0.05. An output is *dense* if it has a value for each pixel.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ._inputs.arguments import check_integer, check_rate
from ._inputs.targets import regression_targets
from ._inputs.values import check_not_empty, check_same_length, refuse_non_finite
from ._math.arrays import MAX_VALUES, classes_last, map_in_chunks, pinball
from ._math.draws import seeded_permutation
from ._math.positions import at_positions, by_position, chosen_positions, is_feature_map
from ._storage import older_formats
from ._storage.fitted_module import FitMetadata, FittedModule
from ._torch.tensors import (
    ArrayLike,
    as_float,
    as_tensor,
    on_device_of,
    per_sample,
    without_autocast,
)

_USUAL_QUANTILES = (0.05, 0.95)
#: The buffers of the MLP, in the order in which functions here pass them around as ``layers``.
_LAYERS = ("hidden_weight", "hidden_bias", "last_weight", "last_bias")
_HIDDEN_WIDTH = 128
_LARGEST_INPUT = 8  # in standard deviations
_BATCH_SIZE = 256
_MOST_STEPS = 20_000
_HELD_OUT_SHARE = 0.15
_FEWEST_HELD_OUT = 5
_PATIENCE = 12  # rounds of training without a gain on the held-out samples
_LEAST_GAIN = 1e-4  # as a share of the loss
_MOST_FOR_QUANTILES = 100_000  # samples for the initial quantiles; more would only cost time


class QuantileHeadMetadata(FitMetadata, total=False):
    """What a head that was fitted on frozen features keeps beside its tensors."""

    #: How many samples, or pixels, it learnt from.
    rows: int
    #: Whether it was fitted on feature maps, and so predicts for each pixel.
    dense: bool


class QuantileHead(FittedModule):
    """A layer that predicts quantiles of a regression target, always in increasing order.

    Its output is ``(N, Q)``, or ``(N, D, Q)`` for D targets. There are two ways to use it:

    - Pass ``head=QuantileHead()`` to a wrapper or callback, which fits it for you on the frozen
      network's features.
    - Give it ``in_features``, use it as your network's last layer, and train it with
      :func:`pinball_loss`.

    In the first case it is a small network with one hidden layer, which predicts how far each
    quantile lies from your model's prediction. It standardises its inputs, and uses early stopping.
    For image outputs it works on each pixel's features and coordinates, so images may have any
    size.

    Args:
        in_features: The width of its input, if you train it yourself.
        quantiles: Which quantiles to predict. A wrapper or callback uses the first and the last. By
            default they are alpha / 2 and 1 − alpha / 2. If the score has ``side="upper"``, the
            upper one is 1 − alpha; with ``side="lower"``, the lower one is alpha. Without a rule
            they are 0.05 and 0.95.
        n_targets: The number of targets, if you train it yourself.
        layer: In a wrapper or callback, the name of the submodule whose input is used as the
            features. By default it is the last ``nn.Linear`` that runs, or for image outputs the
            last convolution.

    Example:
        >>> QuantileHead(8)(torch.zeros(5, 8)).shape
        torch.Size([5, 2])
    """

    fit_metadata: QuantileHeadMetadata
    #: The mean of each input, and the inverse of its standard deviation (0 for a constant one).
    centre: Tensor
    unit: Tensor
    #: Each target's mean absolute residual, which is the unit of the learnt offsets.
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
        if quantiles is None:
            self.quantiles: tuple[float, ...] = _USUAL_QUANTILES
            self._automatic = ("quantiles",)  # the arguments left at None, which a fit may choose
        else:
            self.quantiles = _check_quantiles(quantiles)
            self._automatic = ()
        self.n_targets = check_integer(n_targets, "n_targets", 1)
        self.layer = layer
        if in_features is not None:
            in_features = check_integer(in_features, "in_features", 1)
            self.linear = nn.Linear(in_features, self.n_targets * len(self.quantiles))
        self.in_features = in_features

    def forward(self, features: Tensor, prediction: Tensor | None = None) -> Tensor:
        """Return the predicted quantiles.

        Args:
            features: The input of the network's last layer.
            prediction: The network's point predictions. They are needed after :meth:`fit`.
        """
        if prediction is None:
            return self._as_layer(features)
        self._require_fit()
        if self.fit_metadata.get("dense"):
            return self._for_images(features, prediction)
        quantiles = self._for_samples(features, prediction)
        if prediction.ndim > 2:
            return torch.unflatten(quantiles, 1, prediction.shape[1:])
        if quantiles.shape[1] == 1:
            return quantiles[:, 0]
        return quantiles

    def _as_layer(self, features: Tensor) -> Tensor:
        """Give the quantiles of the linear layer that the user trains."""
        if self.in_features is None or self.fitted:
            raise ValueError(
                "To train a QuantileHead as a layer, build it with in_features. One that is "
                "fitted on frozen features is called as head(features, prediction)."
            )
        quantiles = _uncrossed(self.linear(features).unflatten(-1, (self.n_targets, -1)))
        if self.n_targets == 1:
            return quantiles[..., 0, :]
        return quantiles

    def _for_images(self, features: Tensor, prediction: Tensor) -> Tensor:
        """Give the quantiles of each pixel, along a new last axis of the prediction."""
        check_same_length(features, prediction, "features")
        if features.ndim < 3 or prediction.ndim - features.ndim not in (-1, 0):
            raise ValueError(
                f"Got features of shape {tuple(features.shape)} for a prediction of shape "
                f"{tuple(prediction.shape)}, but fit saw (N, C, ...) feature maps. Use the same "
                "network and layer, or fit again."
            )

        def for_some_images(point: Tensor, maps: Tensor) -> Tensor:
            # Each pixel becomes a sample, and then (N · pixels, D, Q) becomes (N, D, pixels, Q).
            quantiles = map_in_chunks(
                self._for_samples, *map(classes_last, by_position(maps, point))
            )
            quantiles = quantiles.reshape(point.shape[0], -1, *quantiles.shape[1:]).transpose(1, 2)
            return quantiles.reshape(*point.shape, len(self.quantiles))

        return map_in_chunks(for_some_images, prediction, features)

    def _for_samples(self, features: Tensor, prediction: Tensor) -> Tensor:
        """Give the ``(N, D, Q)`` quantiles of the fitted MLP."""
        inputs, point = _inputs_and_point(features, prediction)
        if inputs.shape[1] != self.centre.shape[0]:
            raise ValueError(
                f"Got {inputs.shape[1]} features and predictions for each sample, but fit saw "
                f"{self.centre.shape[0]}. Use the same network and layer, or fit again."
            )
        device = inputs.device
        with without_autocast(device):
            inputs = ((inputs - self.centre.to(device)) * self.unit.to(device)).float()
            layers = [self.get_buffer(name).to(device) for name in _LAYERS]
            offsets = _offsets(inputs, layers, len(self.quantiles))
            offsets = offsets * self.spread.to(device)[:, None]
        return (point[..., None] + offsets).to(point.dtype)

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
        """Learn from a frozen network's predictions, and its ``(N, F)`` features or feature maps.

        Args:
            features: The input of the network's last layer.
            prediction: The network's point predictions.
            target: The true label or value of each sample.
            seed: The seed for the random choices.
            ignore_nan: Leave out the targets that are NaN.
            quantiles: Quantiles to learn in place of those that the head was built with. If you
                gave the constructor ``quantiles``, the two lists must have the same length.
        """
        levels = self.quantiles
        if quantiles is not None:
            levels = _check_quantiles(quantiles)
        if len(levels) != len(self.quantiles) and not self._automatic:
            raise ValueError(f"Got the quantiles {levels}; expected as many as {self.quantiles}.")
        inputs, residuals, dense = _training_data(features, prediction, target, ignore_nan)

        spread = residuals.abs().nanmean(dim=0).nan_to_num(nan=1).clamp(min=1e-30)
        deviation, centre = torch.std_mean(inputs, dim=0, correction=0)
        varies = deviation > 1e-6 * centre.abs()  # else it is one value, and its rounding
        unit = torch.where(varies, 1 / deviation, 0)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_autocast(inputs.device),
        ):
            inputs = ((inputs - centre) * unit).float()
            residuals = (residuals / spread).float()
            layers = _train(inputs.clone(), residuals.clone(), levels, seed)

        with self._transaction():
            self._forget()
            if self._automatic:
                # A plain assignment would count as the user's choice, and clear _automatic.
                vars(self)["quantiles"] = levels
            self.store(
                centre=centre, unit=unit, spread=spread, **dict(zip(_LAYERS, layers, strict=True))
            )
            self.fit_metadata = {"rows": len(inputs), "dense": dense}
        return self

    def _quantiles_for(self, side: str, alpha: float) -> tuple[float, ...]:
        """Give the levels to learn: the user's, or else those for a rule's side and alpha."""
        if not self._automatic:
            return self.quantiles
        if side == "both":
            return alpha / 2, 1 - alpha / 2
        # The end that the rule does not use needs a level too, and the two must rise.
        unused_tail = min(alpha, (1 - alpha) / 2)
        if side == "upper":
            return unused_tail, 1 - alpha
        return alpha, 1 - unused_tail

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        n_inputs = len(self.centre)
        n_outputs = len(self.spread) * len(self.quantiles)
        return {
            "unit": (n_inputs,),
            "hidden_weight": (n_inputs, _HIDDEN_WIDTH),
            "hidden_bias": (_HIDDEN_WIDTH,),
            "last_weight": (_HIDDEN_WIDTH, n_outputs),
            "last_bias": (n_outputs,),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(older_formats.upgraded_head(state, _USUAL_QUANTILES))


def pinball_loss(output: ArrayLike, target: ArrayLike, quantiles: Sequence[float]) -> Tensor:
    """The quantile loss: the mean of max(q·(y − ŷ), (q − 1)·(y − ŷ)) for each quantile q.

    It is lowest when the prediction ŷ is the true q-quantile of the target y.

    Args:
        output: ``(N, Q)`` or ``(N, D, Q)``, one column for each of ``quantiles``.
        target: ``(N,)``, ``(N, 1)`` or ``(N, D)``.
        quantiles: The quantiles that the output predicts, in increasing order.

    Example:
        >>> round(float(pinball_loss([[0.0, 2.0]], [1.0], (0.1, 0.9))), 3)
        0.1
    """
    levels = _check_quantiles(quantiles)
    predicted = as_float(output, "output")
    truth = as_float(target, "target")
    check_same_length(predicted, truth)
    shape = predicted.shape[:-1]
    # Axes of length 1 do not count, so that (N, 1) targets pass for (N,).
    target_axes = [length for length in truth.shape[1:] if length != 1]
    output_axes = [length for length in shape[1:] if length != 1]
    if predicted.ndim < 2 or predicted.shape[-1] != len(levels) or target_axes != output_axes:
        raise ValueError(
            f"output has shape {tuple(predicted.shape)} and target {tuple(truth.shape)}; expected "
            f"(N, {len(levels)}) with (N,), or (N, D, {len(levels)}) with (N, D): a last axis "
            "with one column for each quantile."
        )
    shortfall = truth.to(predicted.device).reshape(*shape, 1) - predicted
    return on_device_of(output, pinball(shortfall, shortfall.new_tensor(levels)).mean())


def _check_quantiles(quantiles: Sequence[float]) -> tuple[float, ...]:
    levels = tuple(check_rate(level, "quantiles") for level in quantiles)
    if not levels or any(low >= high for low, high in pairwise(levels)):
        raise ValueError(f"quantiles must rise strictly, as (0.05, 0.95) does; got {quantiles!r}.")
    return levels


def _uncrossed(raw: Tensor) -> Tensor:
    """Turn Q free numbers on the last axis into Q rising quantiles.

    The first number is the middle between the lowest and the highest quantile. The softplus of each
    other one is the gap between two neighbours.
    """
    middle = raw[..., :1]
    above_lowest = torch.cat([torch.zeros_like(middle), softplus(raw[..., 1:]).cumsum(-1)], dim=-1)
    return middle + (above_lowest - above_lowest[..., -1:] / 2)


def _inputs_and_point(features: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Give the MLP's ``(N, F + D)`` inputs, and the ``(N, D)`` point prediction among them."""
    point = per_sample(as_float(prediction, "prediction"))
    features = per_sample(as_float(features, "features"))
    check_same_length(features, point, "features")
    return torch.cat([features, point.to(features.dtype)], dim=1), point


def _offsets(inputs: Tensor, layers: Sequence[Tensor], n_levels: int) -> Tensor:
    """Run the MLP on standardised inputs, for ``(N, D, Q)`` offsets from the prediction."""
    hidden_weight, hidden_bias, last_weight, last_bias = layers
    # A feature that was all but constant in training must not explode later.
    hidden = silu(
        torch.addmm(hidden_bias, inputs.clamp(-_LARGEST_INPUT, _LARGEST_INPUT), hidden_weight)
    )
    return _uncrossed(torch.addmm(last_bias, hidden, last_weight).unflatten(1, (-1, n_levels)))


def _training_data(
    features: ArrayLike, prediction: ArrayLike, target: ArrayLike, ignore_nan: bool
) -> tuple[Tensor, Tensor, bool]:
    """Check the arguments of ``fit``, and give the MLP's inputs and the ``(M, D)`` residuals.

    It also tells whether the output is dense, in which case the M samples are pixels.
    """
    output = as_tensor(prediction, "prediction").detach()
    truth = regression_targets(target, tuple(output.shape), output, ignore_nan)
    refuse_non_finite(output, "The output")
    feature_values = as_tensor(features, "features").detach().to(output.device)
    check_same_length(feature_values, output, "features")
    refuse_non_finite(feature_values, "features")
    dense = is_feature_map(feature_values, output)
    if dense:
        feature_values, output, truth = _pixels_as_samples(feature_values, output, truth)
    inputs, point = _inputs_and_point(feature_values, output)
    residuals = per_sample(truth).double() - point.double()
    lacks_target = residuals.isnan().all(dim=1)
    if lacks_target.any():
        inputs = inputs[~lacks_target]
        residuals = residuals[~lacks_target]
    check_not_empty(len(inputs))
    return inputs, residuals, dense


def _pixels_as_samples(features: Tensor, prediction: Tensor, truth: Tensor) -> list[Tensor]:
    """Give the three arguments as matrices, with a row for each pixel.

    Of whole images it takes only so many pixels that memory stays bounded.
    """
    if features.ndim == 3:  # a sequence, or pixels that were chosen already
        return [classes_last(values) for values in (features, prediction, truth)]
    check_not_empty(len(features))
    most_per_image = max(1, MAX_VALUES // features.shape[:2].numel())
    by_image = []
    for image in range(len(features)):
        maps, point = by_position(features[image : image + 1], prediction[image : image + 1])
        targets = truth[image].reshape(point.shape)
        has_target = ~targets.isnan().all(dim=1)
        n_pixels = min(most_per_image, targets.shape[2])
        chosen = chosen_positions(torch.tensor([image]), has_target, n_pixels)
        pixels = [classes_last(at_positions(values, chosen)) for values in (maps, point, targets)]
        by_image.append(pixels)
    return [torch.cat(pieces) for pieces in zip(*by_image, strict=True)]


def _train(
    inputs: Tensor, residuals: Tensor, quantiles: tuple[float, ...], seed: int
) -> list[Tensor]:
    """Learn the layers that give the quantiles of scaled residuals from standardised inputs.

    Training goes in rounds of some steps. After each, a running average of the layers is judged on
    held-out samples. The best average is kept only if it beats constant quantiles by more than a
    standard error.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    levels = residuals.new_tensor(quantiles)
    initial = _initial_layers(inputs, residuals, levels, generator)
    order = seeded_permutation(len(inputs), seed, "head").to(inputs.device)
    held_out, training = order.tensor_split([int(len(inputs) * _HELD_OUT_SHARE)])
    if len(held_out) < _FEWEST_HELD_OUT:
        return initial

    def sample_losses(layers: Sequence[Tensor], samples: Tensor) -> Tensor:
        """Give the pinball loss of the samples at these indices. A NaN target adds nothing."""
        truth = residuals[samples, :, None]
        shortfall = truth - _offsets(inputs[samples], layers, len(quantiles))
        return pinball(shortfall.where(~truth.isnan(), 0), levels).mean(dim=(1, 2))

    layers = [layer.clone().requires_grad_() for layer in initial]
    averages = [layer.clone() for layer in initial]  # they even out the noise of the steps
    learning_rate = 3e-3 * min(1, math.sqrt(64 / inputs.shape[1]))  # lower for wide inputs
    optimizer = torch.optim.AdamW(layers, lr=learning_rate, weight_decay=0.01)
    steps_per_round = min(200, max(10, 2 * len(training) // _BATCH_SIZE))  # about two epochs

    initial_losses = sample_losses(initial, held_out)
    best = initial
    best_losses = initial_losses
    rounds_without_gain = 0
    for _ in range(_MOST_STEPS // steps_per_round):
        draws = torch.randint(len(training), (steps_per_round, _BATCH_SIZE), generator=generator)
        for batch in training[draws.to(inputs.device)]:
            optimizer.zero_grad()
            sample_losses(layers, batch).mean().backward()
            optimizer.step()
            for average, layer in zip(averages, layers, strict=True):
                average.lerp_(layer.detach(), 1 / steps_per_round)
        losses = sample_losses(averages, held_out)
        if losses.mean() < best_losses.mean() * (1 - _LEAST_GAIN):
            best = [average.clone() for average in averages]
            best_losses = losses
            rounds_without_gain = 0
        else:
            rounds_without_gain += 1
        if rounds_without_gain == _PATIENCE:
            break

    gains = initial_losses - best_losses
    if gains.mean() > gains.std() / math.sqrt(len(gains)):
        return best
    return initial


def _initial_layers(
    inputs: Tensor, residuals: Tensor, levels: Tensor, generator: torch.Generator
) -> list[Tensor]:
    """Make layers that give every sample the overall quantiles of the residuals."""
    stride = max(1, len(residuals) // _MOST_FOR_QUANTILES)
    overall = residuals[::stride].nanquantile(levels, dim=0).T.nan_to_num(nan=0)
    # The last bias is what _uncrossed turns into these quantiles.
    middle = (overall[:, :1] + overall[:, -1:]) / 2
    gaps = overall.diff(dim=1).clamp(min=1e-3)
    before_softplus = gaps + (-gaps).expm1().neg().log()  # log(exp(gaps) − 1), without overflow
    last_bias = torch.cat([middle, before_softplus], dim=1).flatten()
    last_weight = inputs.new_zeros(_HIDDEN_WIDTH, len(last_bias))

    n_inputs = inputs.shape[1]
    normal = torch.randn(n_inputs, _HIDDEN_WIDTH, generator=generator, dtype=inputs.dtype)
    hidden_weight = normal.to(inputs.device) / math.sqrt(n_inputs)
    hidden_bias = inputs.new_zeros(_HIDDEN_WIDTH)
    return [hidden_weight, hidden_bias, last_weight, last_bias]
