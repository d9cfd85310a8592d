"""The pixels or tokens of a sample: their features, and a pseudo-random choice of them."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .._torch.tensors import sent
from .draws import sample_uniforms

_MOST_STRETCH = 1.5  # strides round the sides of a map differently


def is_feature_map(features: Tensor, prediction: Tensor) -> bool:
    """Whether ``(N, C, ...)`` features lie over the positions of a dense prediction."""
    axes = features.ndim - 2
    if not 1 <= axes <= 3 or prediction.ndim < 3 or prediction.ndim - axes not in (1, 2):
        return False
    if axes == 1:
        return features.shape[2] == prediction.shape[2]
    steps = [a / b for a, b in zip(prediction.shape[-axes:], features.shape[2:], strict=True)]
    return features.shape[2:].numel() > 1 and max(steps) <= _MOST_STRETCH * min(steps)


def by_position(features: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """Both as ``(N, channels, positions)``. An image's features gain its coordinates."""
    axes = features.ndim - 2
    size = prediction.shape[-axes:]
    point = (prediction if prediction.ndim == features.ndim else prediction[:, None]).flatten(2)
    if axes == 1:
        return features, point
    channels = [interpolate(features.float(), size, mode="bilinear" if axes == 2 else "trilinear")]
    for axis, length in enumerate(size):  # a convolution cannot tell where it is
        place = (torch.arange(length, device=features.device, dtype=torch.float32) + 0.5) / length
        place = place.reshape(-1, *[1] * (axes - 1 - axis))
        channels.append(place.expand(features.shape[0], 1, *size))
    return torch.cat(channels, dim=1).flatten(2), point


def chosen_positions(index: Tensor, counted: Tensor, most: int) -> Tensor:
    """``(N, most)`` pseudo-random positions of the rows with these numbers, counted ones first."""
    places = torch.arange(counted.shape[1])
    keys = sent(sample_uniforms(0, "positions", index[:, None] << 32 | places), counted.device)
    return (keys + ~counted).topk(most, dim=1, largest=False).indices


def at_positions(values: Tensor, places: Tensor) -> Tensor:
    """Of ``(N, channels, positions, ...)`` values, each row's ``places``."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values.transpose(1, 2)[rows, places].transpose(1, 2)
