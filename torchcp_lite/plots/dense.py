"""The sets of a segmentation and the intervals of dense regression, as images."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
#: A hole, a covered pixel and a missed one.
_COLOURS = [[0.7, 0.7, 0.7], [1.0, 1.0, 1.0], [0.84, 0.15, 0.16]]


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
        ignore_nan: NaN marks them too.
        ax: Where to draw; each picture gets one of its ``child_axes``.
    """
    count = _shown_count(images, intervals, target, max_images)
    maps = [_maps(intervals[row], target[row], ignore_index, ignore_nan) for row in range(count)]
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
    for row in range(_shown_count(images, sets, target, max_images)):
        members = as_sets(as_tensor(sets[row], "sets").cpu()[None])
        if members.ndim not in (3, 4):
            raise ValueError(
                f"An image's sets have shape {tuple(members.shape[1:])}; expected (K, H, W) or "
                "(H, W). For one set of classes for each image, use plot_image_sets."
            )
        members, outcome = members.reshape(1, -1, *members.shape[-2:]), None
        if target is not None:
            truth = as_tensor(target[row], "target").cpu()
            binary = truth.numel() == members.numel() if multilabel is None else multilabel
            truth = truth.reshape(members.shape if binary else (1, *truth.shape[-2:]))
            outcome = _outcome(*hits(members, truth, ignore_index, binary))
        maps.append((members[0].sum(dim=0).float(), outcome))
    return _draw_maps(ax, images, maps, "set size")


def _shown_count(images: Any, regions: ArrayLike, target: ArrayLike | None, most: int) -> int:
    check_not_empty(len(regions))
    for name, other in (("images", images), ("target", target)):
        if other is not None and len(other) != len(regions):
            raise ValueError(f"Got {len(regions)} samples of regions, but {name} has {len(other)}.")
    return min(len(regions), check_integer(most, "max_images", 1, _MOST_IMAGES))


def _draw_maps(
    ax: "Axes | None", images: Any, maps: Sequence[tuple[Tensor, Tensor | None]], size_name: str
) -> "Axes":
    """Draw a column for each image: its input, its regions' sizes, and its pixels' outcomes."""
    finite = torch.cat([size[size.isfinite()] for size, _ in maps])
    largest = max(1e-30, float(finite.max())) if len(finite) else 1.0
    count, judged, middle = len(maps), maps[0][1] is not None, int(images is not None)
    names = ["input"] * middle + [size_name] + ["misses (red)"] * judged
    ax, height = new_axes(ax, (1.2 + 2 * count, 0.3 + 2 * len(names))), 1 / len(names)
    ax.set_axis_off()
    for column, (size, outcome) in enumerate(maps):
        cells = [
            ax.inset_axes(
                (0.9 * column / count, 1 - (line + 0.95) * height, 0.85 / count, 0.9 * height),
                xticks=[],
                yticks=[],
                ylabel=name * (column == 0),
            )
            for line, name in enumerate(names)
        ]
        if images is not None:
            cells[0].imshow(as_picture(images[column]).numpy(), cmap="gray")
        drawn = cells[middle].imshow(size.clamp(max=largest).numpy(), vmin=0, vmax=largest)
        if outcome is not None:
            cells[-1].imshow(torch.tensor(_COLOURS)[outcome].numpy())
            missed = float((outcome == 2).sum() / (outcome > 0).sum())
            cells[-1].set_xlabel("no targets" if math.isnan(missed) else f"{missed:.1%} missed")
    bar = ax.inset_axes((0.91, (judged + 0.05) * height, 0.02, 0.9 * height))
    ax.figure.colorbar(drawn, cax=bar)
    return ax


def _outcome(covered: Tensor, counted: Tensor) -> Tensor:
    """Give each pixel's place in the colours, from masks that end in its height and width."""
    covered, counted = (mask.reshape(-1, *mask.shape[-2:]) for mask in (covered, counted))
    return counted.any(dim=0).long() + (counted & ~covered).any(dim=0)


def _maps(
    intervals: ArrayLike, target: ArrayLike, ignore_index: int | None, ignore_nan: bool
) -> tuple[Tensor, Tensor]:
    """One image's ``(H, W)`` widths, and each pixel's place in the colours."""
    ends = as_intervals(as_tensor(intervals, "intervals").cpu()[None])
    if ends.ndim not in (4, 5):
        raise ValueError(
            f"An image's intervals have shape {tuple(ends.shape[1:])}; expected (H, W, 2) or "
            "(C, H, W, 2). For other intervals, use plot_intervals."
        )
    masks = hits(ends, as_tensor(target, "target")[None], ignore_index, ignore_nan=ignore_nan)
    width, covered, counted = (v.reshape(-1, *ends.shape[-3:-1]) for v in (ends.diff(), *masks))
    return width.mean(dim=0), _outcome(covered, counted)
