"""The sets of a segmentation and the intervals of dense regression, as images."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.class_names import check_names
from .._inputs.values import check_not_empty
from .._tasks.regions import as_intervals, as_sets, hits
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics.drawing import LegendEntry, new_axes, plain_legend
from .images import as_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_IMAGES = 16
#: The *outcome* of a pixel: it has no target, it was covered, or it was missed.
_HOLE, _COVERED, _MISSED = range(3)
#: The RGB colour of each outcome, in that order: grey, white and red.
_COLOURS = [[0.7, 0.7, 0.7], [1.0, 1.0, 1.0], [0.84, 0.15, 0.16]]
#: In a map of classes, a pixel with no class, with several, or without a target; and their colours.
_NONE, _SEVERAL, _UNLABELLED = -1, -2, -3
_MARKS = {
    _NONE: ("none", "white"),
    _SEVERAL: ("several", "black"),
    _UNLABELLED: ("no target", "0.7"),
}
_MOST_LEGEND_ENTRIES = 12


class _Maps(NamedTuple):
    """The ``(H, W)`` maps that are drawn for one image."""

    #: The size of each pixel's set, or the width of its interval.
    sizes: Tensor
    #: ``_HOLE``, ``_COVERED`` or ``_MISSED`` for each pixel; None without a target.
    outcomes: Tensor | None
    #: For several classes, the maps of :func:`_sole_classes` by the names of their rows.
    classes: dict[str, Tensor] = {}  # noqa: RUF012
    #: For a volume, the slice that all these maps show.
    depth: int | None = None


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
    """Show the first few images, the width of each pixel's interval, and the missed pixels.

    Args:
        images: As for :func:`plot_image_sets`, or None to leave the inputs out.
        intervals: ``(N, H, W, 2)`` or ``(N, C, H, W, 2)``. With channels, it shows the mean width,
            and a miss if any channel is missed. Pass a list if the images differ in size.
        target: The true labels or values.
        max_images: How many images to show, at most 16.
        ignore_index: A target value that marks unlabelled pixels, which are drawn grey.
        ignore_nan: Treat targets of NaN as unlabelled too.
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
    class_names: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Show the first few images, the size of each pixel's set, and the missed pixels.

    With several classes, two more panels colour the true classes and the classes in the sets. For a
    volume, it shows the slice with the most foreground, or the middle slice if there is no target.

    Args:
        images: As for :func:`plot_image_sets`, or None to leave the inputs out.
        sets: Bool ``(N, K, H, W)``, ``(N, K, depth, H, W)`` for volumes, or ``(N, H, W)`` for one
            binary mask. Pass a list if the images differ in size.
        target: The true masks, if they are known.
        multilabel: Whether each channel is a separate binary mask. By default that is assumed if
            there is only one channel, or if the target has the same shape as the sets.
        max_images: How many images to show, at most 16.
        ignore_index: A target value that marks unlabelled pixels, which are grey.
        class_names: For the legend. By default the classes' numbers.
        ax: Where to draw; each picture gets one of its ``child_axes``.
    """
    maps = []
    for index in range(_count_shown(images, sets, target, max_images)):
        truth = None if target is None else target[index]
        maps.append(_set_maps(_image_sets(sets[index]), truth, multilabel, ignore_index))
    return _draw_maps(ax, images, maps, "set size", check_names(class_names))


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
    """Check one image's sets, and give them as ``(K, H, W)``, or a volume's as ``(K, D, H, W)``."""
    values = as_sets(as_tensor(sets, "sets").cpu()[None])[0]
    if values.ndim not in (2, 3, 4):
        raise ValueError(
            f"An image's sets have shape {tuple(values.shape)}; expected (K, H, W), (K, D, H, W) "
            "or (H, W). For one set of classes for each image, use plot_image_sets."
        )
    return values[None] if values.ndim == 2 else values


def _set_maps(
    sets: Tensor, target: ArrayLike | None, multilabel: bool | None, ignore_index: int | None
) -> _Maps:
    """Give the maps of one image's or one volume's sets, whose first axis has the classes."""
    depth = sets.shape[1] // 2 if sets.ndim == 4 else None
    outcomes = None
    classes = {}
    if target is not None:
        truth = as_tensor(target, "target").cpu()
        if multilabel is None:
            multilabel = truth.numel() == sets.numel()
        truth = truth.reshape(sets.shape if multilabel else truth.shape[1 - sets.ndim :])
        covered, counted = hits(sets[None], truth[None], ignore_index, multilabel)
        if depth is not None:
            is_foreground = counted & (truth != 0)
            areas = is_foreground.reshape(-1, *sets.shape[1:]).sum(dim=(0, 2, 3))
            depth = int(areas.argmax()) if areas.any() else depth
            covered, counted, truth = (t.select(-3, depth) for t in (covered, counted, truth))
        outcomes = _pixel_outcomes(covered, counted)
        if multilabel:
            classes["true classes"] = _sole_classes(counted[0])
        else:
            classes["true classes"] = truth.long().masked_fill(~counted[0], _UNLABELLED)
    if depth is not None:
        sets = sets[:, depth]
    classes["classes in set"] = _sole_classes(sets)
    return _Maps(sets.sum(dim=0), outcomes, classes if len(sets) > 1 else {}, depth)


def _sole_classes(members: Tensor) -> Tensor:
    """Give each pixel of ``(K, H, W)`` sets its one class, or else ``_NONE`` or ``_SEVERAL``."""
    sizes = members.sum(dim=0)
    classes = members.byte().argmax(dim=0)
    return classes.masked_fill(sizes == 0, _NONE).masked_fill(sizes > 1, _SEVERAL)


def _pixel_outcomes(covered: Tensor, counted: Tensor) -> Tensor:
    """Give ``(H, W)`` outcomes from ``(..., H, W)`` masks. A miss in any channel is a miss."""
    covered = covered.reshape(-1, *covered.shape[-2:])
    counted = counted.reshape(-1, *counted.shape[-2:])
    outcomes = torch.where(counted.any(dim=0), _COVERED, _HOLE)
    is_missed = (counted & ~covered).any(dim=0)
    return outcomes.masked_fill(is_missed, _MISSED)


def _draw_maps(
    ax: "Axes | None",
    images: Any,
    maps: Sequence[_Maps],
    size_name: str,
    class_names: Sequence[str] | None = None,
) -> "Axes":
    """Draw a column for each image: its input and classes, its regions' sizes, and its misses."""
    has_outcomes = maps[0].outcomes is not None
    row_names = [*maps[0].classes, size_name]
    if images is not None:
        row_names.insert(0, "input")
    if has_outcomes:
        row_names.append("misses (red)")
    ax = new_axes(ax, (1.2 + 2 * len(maps), 0.3 + 2 * len(row_names)))
    ax.set_axis_off()
    largest = _largest_finite_size(maps)
    are_counts = not maps[0].sizes.is_floating_point()
    scale = _scale_of_counts(int(largest)) if are_counts else {"vmin": 0, "vmax": largest}
    colours = _class_colours(maps)

    for column, (sizes, outcomes, classes, depth) in enumerate(maps):
        panels = _add_column(ax, column, len(maps), row_names)
        if depth is not None:
            panels[row_names[0]].set_title(f"slice {depth}", fontsize="small")
        if images is not None:
            panels["input"].imshow(_input_picture(images[column], depth).numpy(), cmap="gray")
        for name, class_map in classes.items():
            present, places = class_map.unique(return_inverse=True)
            palette = torch.tensor([colours[label] for label in present.tolist()])
            panels[name].imshow(palette[places].numpy(), interpolation="nearest")
        size_image = panels[size_name].imshow(sizes.float().clamp(max=largest).numpy(), **scale)
        if outcomes is not None:
            _draw_outcomes(panels["misses (red)"], outcomes)

    # All columns share one scale, whose colour bar stands beside the row of sizes.
    row_height = 1 / len(row_names)
    rows_below = int(has_outcomes)  # only the row of misses can lie below the sizes
    bar_ax = ax.inset_axes((0.91, (rows_below + 0.05) * row_height, 0.02, 0.9 * row_height))
    ax.figure.colorbar(size_image, cax=bar_ax)
    if are_counts:
        bar_ax.set_yticks(range(0, int(largest) + 1, 1 + int(largest) // 6))
    if colours:
        _add_class_legend(ax, colours, class_names)
    return ax


def _input_picture(image: Any, depth: int | None) -> Tensor:
    """Prepare an input for ``imshow``: an image, or the slice ``depth`` of a volume."""
    if depth is None:
        return as_picture(image)
    volume = as_tensor(image[0] if isinstance(image, tuple) else image, "A volume")
    layer = volume.select(-3, depth)
    if layer.ndim == 3 and len(layer) != 3:  # several modalities, of which the first is shown
        layer = layer[0]
    return as_picture(layer)


def _scale_of_counts(largest: int) -> dict[str, Any]:
    """Give the arguments of ``imshow`` for a colour of its own for each whole number."""
    from matplotlib import colormaps

    return {
        "cmap": colormaps["viridis"].resampled(largest + 1),
        "vmin": -0.5,
        "vmax": largest + 0.5,
    }


def _class_colours(maps: Sequence[_Maps]) -> dict[int, tuple[float, float, float]]:
    """Choose a colour for each class and each mark in the maps, the most frequent first."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgb

    pixels = [class_map.flatten() for one in maps for class_map in one.classes.values()]
    if not pixels:
        return {}
    labels, counts = torch.cat(pixels).unique(return_counts=True)
    palette = itertools.cycle(colormaps["tab20"]([*range(0, 14, 2), 16, 18, *range(1, 14, 2)]))
    colours = {}
    for label in labels[counts.argsort(descending=True, stable=True)].tolist():
        colours[label] = to_rgb(_MARKS[label][1] if label in _MARKS else next(palette))
    return colours


def _add_class_legend(ax: "Axes", colours: dict[int, Any], names: Sequence[str] | None) -> None:
    from matplotlib.patches import Patch

    entries: list[LegendEntry] = []
    for label in sorted(list(colours)[:_MOST_LEGEND_ENTRIES], key=lambda k: (k < 0, abs(k))):
        name = f"class {label}"
        if label in _MARKS:
            name = _MARKS[label][0]
        elif names is not None and label < len(names):
            name = names[label]
        entries.append((Patch(facecolor=colours[label], edgecolor="0.4"), name))
    plain_legend(ax, entries, n_columns=4, gap=14)


def _largest_finite_size(maps: Sequence[_Maps]) -> float:
    finite = torch.cat([one.sizes[one.sizes.isfinite()] for one in maps])
    if not finite.any():  # a colour scale cannot be empty
        return 1.0
    return float(finite.max())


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
