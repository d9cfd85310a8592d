"""The pixels or tokens of a sample: their features, and a pseudo-random choice of them."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .._torch.tensors import to_device_async
from .draws import sample_uniforms

#: The sides of a feature map shrink by about the same factor, but strides round them differently.
#: This limits the ratio between the largest factor and the smallest.
_MOST_STRETCH = 1.5


def is_feature_map(features: Tensor, prediction: Tensor) -> bool:
    """Tell whether ``(N, C, ...)`` features lie over the positions of a dense prediction.

    The prediction may have a channel axis or not. Features of tokens must be as long as the
    prediction; those of an image or a volume may be at another resolution.
    """
    n_axes = features.ndim - 2
    if not 1 <= n_axes <= 3 or prediction.ndim < 3:
        return False
    if prediction.ndim - n_axes not in (1, 2):
        return False
    if n_axes == 1:
        return features.shape[2] == prediction.shape[2]
    sides = zip(prediction.shape[-n_axes:], features.shape[2:], strict=True)
    strides = [prediction_side / feature_side for prediction_side, feature_side in sides]
    return features.shape[2:].numel() > 1 and max(strides) <= _MOST_STRETCH * min(strides)


def by_position(features: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Give a feature map and its prediction, both as ``(N, channels, positions)``.

    The features of an image or a volume are resized to the prediction. They also gain a channel for
    each coordinate, since a convolution's features do not tell where in the image they lie.
    """
    n_axes = features.ndim - 2
    size = prediction.shape[-n_axes:]
    if prediction.ndim != features.ndim:
        prediction = prediction[:, None]
    prediction = prediction.flatten(2)
    if n_axes == 1:
        return features, prediction
    mode = "bilinear" if n_axes == 2 else "trilinear"
    channels = [interpolate(features.float(), size, mode=mode)]
    for axis, length in enumerate(size):
        pixels = torch.arange(length, device=features.device, dtype=torch.float32)
        coordinates = ((pixels + 0.5) / length).reshape(-1, *[1] * (n_axes - 1 - axis))
        channels.append(coordinates.expand(features.shape[0], 1, *size))
    return torch.cat(channels, dim=1).flatten(2), prediction


def chosen_positions(index: Tensor, counted: Tensor, most: int) -> Tensor:
    """Choose ``most`` positions of each sample at random, as ``(N, most)``.

    The choice follows from the samples' ``(N,)`` ``index`` alone. The positions that the
    ``(N, positions)`` mask ``counted`` marks are chosen before any other.
    """
    positions = torch.arange(counted.shape[1])
    # Each pair of a sample and a position has its own key, with the sample in the upper bits.
    draws = to_device_async(
        sample_uniforms(0, "positions", index[:, None] << 32 | positions), counted.device
    )
    # Adding 1 puts the positions that are not counted after all the draws, which lie in [0, 1).
    return (draws + ~counted).topk(most, dim=1, largest=False).indices


def at_positions(values: Tensor, positions: Tensor) -> Tensor:
    """Pick each sample's ``(N, P)`` positions from ``(N, channels, positions, ...)`` values."""
    samples = torch.arange(len(values), device=values.device)[:, None]
    return values.transpose(1, 2)[samples, positions].transpose(1, 2)
