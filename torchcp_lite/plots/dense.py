"""The sets of a segmentation and the intervals of dense regression, as images."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.values import check_not_empty
from .._tasks.regions import as_intervals, as_sets, hits
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics.drawing import new_axes
from .images import as_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_IMAGES = 16
#: The *outcome* of a pixel: it has no target, it was covered, or it was missed.
_HOLE, _COVERED, _MISSED = range(3)
#: The RGB colour of each outcome, in that order: grey, white and red.
_COLOURS = [[0.7, 0.7, 0.7], [1.0, 1.0, 1.0], [0.84, 0.15, 0.16]]


class _Maps(NamedTuple):
    """The ``(H, W)`` maps that are drawn for one image."""

    #: The size of each pixel's set, or the width of its interval.
    sizes: Tensor
    #: ``_HOLE``, ``_COVERED`` or ``_MISSED`` for each pixel; None without a target.
    outcomes: Tensor | None


def plot_image_intervals(
    images: Any,
    intervals: ArrayLike,
    target: ArrayLike,
    *,
    max_images: int = 4,
    ignore_index: int | None = None,
    ignore_nan: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """For the first images: the input, the width of each pixel's interval, and the misses.

    Args:
        images: As for :func:`plot_image_sets`, or None to leave the inputs out.
        intervals: ``(N, H, W, 2)``, or ``(N, C, H, W, 2)``, which shows the mean width and a miss
            in any channel. Images of several sizes come in lists.
        target: The truths.
        max_images: At most 16.
        ignore_index: A target value that marks holes, which are grey.
        ignore_nan: A target of NaN marks a hole too.
        ax: Where to draw; each picture gets one of its ``child_axes``.
    """
    maps = [
        _interval_maps(intervals[index], target[index], ignore_index, ignore_nan)
        for index in range(_count_shown(images, intervals, target, max_images))
    ]
    return _draw_maps(ax, images, maps, "width")


def plot_mask_sets(
    images: Any,
    sets: ArrayLike,
    target: ArrayLike | None = None,
    *,
    multilabel: bool | None = None,
    max_images: int = 4,
    ignore_index: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """For the first images: the input, the number of classes in each pixel's set, and the misses.

    Args:
        images: As for :func:`plot_image_sets`, or None to leave the inputs out.
        sets: Bool ``(N, K, H, W)``, or ``(N, H, W)`` for one binary mask. Images of several sizes
            come in lists.
        target: The true masks, if they are known.
        multilabel: Whether each channel is a binary mask of its own. By default it is if there is
            only one, or if the target has the shape of the sets.
        max_images: At most 16.
        ignore_index: A target value that marks unlabelled pixels, which are grey.
        ax: Where to draw; each picture gets one of its ``child_axes``.
    """
    maps = []
    for index in range(_count_shown(images, sets, target, max_images)):
        image_sets = _image_sets(sets[index])
        outcomes = None
        if target is not None:
            outcomes = _set_outcomes(image_sets, target[index], multilabel, ignore_index)
        maps.append(_Maps(image_sets[0].sum(dim=0).float(), outcomes))
    return _draw_maps(ax, images, maps, "set size")


def _count_shown(images: Any, regions: ArrayLike, target: ArrayLike | None, max_images: int) -> int:
    """Check that the arguments have equally many samples, and say how many of them to draw."""
    check_not_empty(len(regions))
    for name, other in (("images", images), ("target", target)):
        if other is not None and len(other) != len(regions):
            raise ValueError(f"Got {len(regions)} samples of regions, but {name} has {len(other)}.")
    return min(len(regions), check_integer(max_images, "max_images", 1, _MOST_IMAGES))


def _interval_maps(
    intervals: ArrayLike, target: ArrayLike, ignore_index: int | None, ignore_nan: bool
) -> _Maps:
    """Give the maps of one image's intervals, with the mean width over its channels."""
    ends = as_intervals(as_tensor(intervals, "intervals").cpu()[None])
    if ends.ndim not in (4, 5):
        raise ValueError(
            f"An image's intervals have shape {tuple(ends.shape[1:])}; expected (H, W, 2) or "
            "(C, H, W, 2). For other intervals, use plot_intervals."
        )
    truth = as_tensor(target, "target")[None]
    covered, counted = hits(ends, truth, ignore_index, ignore_nan=ignore_nan)
    height, width = ends.shape[-3:-1]
    widths = ends.diff().reshape(-1, height, width)
    return _Maps(widths.mean(dim=0), _pixel_outcomes(covered, counted))


def _image_sets(sets: ArrayLike) -> Tensor:
    """Check one image's sets, and give them as a batch of one: ``(1, K, H, W)``."""
    batch = as_sets(as_tensor(sets, "sets").cpu()[None])
    if batch.ndim not in (3, 4):
        raise ValueError(
            f"An image's sets have shape {tuple(batch.shape[1:])}; expected (K, H, W) or "
            "(H, W). For one set of classes for each image, use plot_image_sets."
        )
    return batch.reshape(1, -1, *batch.shape[-2:])


def _set_outcomes(
    sets: Tensor, target: ArrayLike, multilabel: bool | None, ignore_index: int | None
) -> Tensor:
    """Give the outcome of each pixel, from one image's ``(1, K, H, W)`` sets and its true mask."""
    truth = as_tensor(target, "target").cpu()
    if multilabel is None:
        multilabel = truth.numel() == sets.numel()
    shape = sets.shape if multilabel else (1, *truth.shape[-2:])
    covered, counted = hits(sets, truth.reshape(shape), ignore_index, multilabel)
    return _pixel_outcomes(covered, counted)


def _pixel_outcomes(covered: Tensor, counted: Tensor) -> Tensor:
    """Give ``(H, W)`` outcomes from ``(..., H, W)`` masks. A miss in any channel is a miss."""
    covered = covered.reshape(-1, *covered.shape[-2:])
    counted = counted.reshape(-1, *counted.shape[-2:])
    outcomes = torch.where(counted.any(dim=0), _COVERED, _HOLE)
    is_missed = (counted & ~covered).any(dim=0)
    return outcomes.masked_fill(is_missed, _MISSED)


def _draw_maps(ax: "Axes | None", images: Any, maps: Sequence[_Maps], size_name: str) -> "Axes":
    """Draw a column for each image: its input, its regions' sizes, and its pixels' outcomes."""
    largest = _largest_finite_size(maps)
    has_outcomes = maps[0].outcomes is not None
    row_names = [size_name]
    if images is not None:
        row_names.insert(0, "input")
    if has_outcomes:
        row_names.append("misses (red)")
    ax = new_axes(ax, (1.2 + 2 * len(maps), 0.3 + 2 * len(row_names)))
    ax.set_axis_off()

    for column, (sizes, outcomes) in enumerate(maps):
        panels = _add_column(ax, column, len(maps), row_names)
        if images is not None:
            panels["input"].imshow(as_picture(images[column]).numpy(), cmap="gray")
        size_image = panels[size_name].imshow(
            sizes.clamp(max=largest).numpy(), vmin=0, vmax=largest
        )
        if outcomes is not None:
            _draw_outcomes(panels["misses (red)"], outcomes)

    # All columns share one scale, whose colour bar stands beside the row of sizes.
    row_height = 1 / len(row_names)
    rows_below = int(has_outcomes)  # only the row of misses can lie below the sizes
    bar_ax = ax.inset_axes((0.91, (rows_below + 0.05) * row_height, 0.02, 0.9 * row_height))
    ax.figure.colorbar(size_image, cax=bar_ax)
    return ax


def _largest_finite_size(maps: Sequence[_Maps]) -> float:
    finite = torch.cat([sizes[sizes.isfinite()] for sizes, _ in maps])
    if len(finite) == 0:
        return 1.0
    return max(1e-30, float(finite.max()))  # a colour scale cannot be empty


def _add_column(ax: "Axes", column: int, n_columns: int, row_names: list[str]) -> dict[str, "Axes"]:
    """Add a column of panels for one image, and give them by the names of their rows.

    Only the first column is labelled with those names.
    """
    row_height = 1 / len(row_names)
    left = 0.9 * column / n_columns  # the last tenth is for the colour bar
    panels = {}
    for row, name in enumerate(row_names):
        bottom = 1 - (row + 0.95) * row_height
        bounds = (left, bottom, 0.85 / n_columns, 0.9 * row_height)
        label = name if column == 0 else ""
        panels[name] = ax.inset_axes(bounds, xticks=[], yticks=[], ylabel=label)
    return panels


def _draw_outcomes(panel: "Axes", outcomes: Tensor) -> None:
    panel.imshow(torch.tensor(_COLOURS)[outcomes].numpy())
    missed_share = float((outcomes == _MISSED).sum() / (outcomes != _HOLE).sum())
    if math.isnan(missed_share):
        panel.set_xlabel("no targets")
    else:
        panel.set_xlabel(f"{missed_share:.1%} missed")
