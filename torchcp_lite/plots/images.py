"""Images with their prediction sets."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._inputs.arguments import check_integer
from .._inputs.class_names import check_names, from_names, holds_text, to_names
from .._inputs.targets import class_labels
from .._inputs.values import check_not_empty
from .._tasks.regions import as_sets
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics.drawing import LITERAL_TEXT, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS = 8
_MOST_IMAGES = 200
_MOST_CAPTION_CHARACTERS = 26
#: The numbers of channels that an image can have: grey, RGB and RGBA.
_CHANNEL_COUNTS = (1, 3, 4)


def plot_image_sets(
    images: Any,
    sets: ArrayLike,
    target: ArrayLike | None = None,
    *,
    class_names: Sequence[str] | None = None,
    max_images: int = 24,
    ax: "Axes | None" = None,
) -> "Axes":
    """Show a grid of images, each titled with its set. They range from small sets to large ones.

    Args:
        images: A tensor or array, or a data set of images or of ``(image, label)`` pairs. Each
            image is ``(H, W)``, or has 1, 3 or 4 channels first or last. Its values may have any
            range.
        sets: Bool ``(N, K)``.
        target: The true classes, or their names. A set that misses its true class is red. If there
            are any misses, at least one is shown.
        class_names: A name for each class. By default classes are shown by number.
        max_images: How many images to show, at most 200.
        ax: Where to draw; each image gets one of its ``child_axes``.
    """
    sets = as_sets(sets).cpu()
    if sets.ndim != 2:
        raise ValueError(
            f"sets has shape {tuple(sets.shape)}; expected (N, K). For the sets of a "
            "segmentation, use plot_mask_sets."
        )
    check_not_empty(len(sets))
    if len(images) != len(sets):
        raise ValueError(
            f"images has {len(images)} samples but sets has {len(sets)}; pass one set for each."
        )
    names = _names_or_numbers(class_names, sets)
    if holds_text(target):
        target = from_names(target, names, multilabel=False)
    labels = None
    title = "Prediction sets"
    if target is not None:
        if sets.shape[1:] == (1,):
            raise ValueError(
                "Got sets with one column, and a target; expected a column for each of at least "
                "two classes. For a single label, leave the target out."
            )
        labels = class_labels(target, sets).long()
    max_images = check_integer(max_images, "max_images", 1, _MOST_IMAGES)
    is_missed = torch.zeros(len(sets), dtype=torch.bool)
    if labels is not None:
        is_missed = ~sets.gather(1, labels[:, None])[:, 0]
    shown = _choose_across_sizes(sets.sum(dim=1), max_images)
    if is_missed.any():
        shown = _with_a_miss(shown, is_missed, sets.sum(dim=1))
        title += " (red: the set misses the true class)"
    shown_sets = to_names(sets[shown], names)

    n_columns = min(_MOST_COLUMNS, len(shown))
    n_rows = math.ceil(len(shown) / _MOST_COLUMNS)
    ax = new_axes(ax, (max(5, 1.5 * n_columns), 0.4 + 2.1 * n_rows))
    ax.set_axis_off()
    ax.set_title(title)
    for position, (sample, members) in enumerate(zip(shown, shown_sets, strict=True)):
        panel = _add_panel(ax, position, n_rows, n_columns)
        panel.imshow(as_picture(images[sample]).numpy(), cmap="gray")
        _title_with_set(panel, members, colour="red" if is_missed[sample] else "black")
        if labels is not None:
            caption = f"true: {names[labels[sample]]}"
            panel.set_xlabel(caption[:_MOST_CAPTION_CHARACTERS], fontsize=9, **LITERAL_TEXT)
    return ax


def _names_or_numbers(class_names: Sequence[str] | None, sets: Tensor) -> list[str]:
    names = check_names(range(sets.shape[1]) if class_names is None else class_names)
    assert names is not None
    return names


def _choose_across_sizes(sizes: Tensor, max_images: int) -> list[int]:
    """Choose samples of each set size in turn, so that the rare large sets are shown too.

    Give their indices, from the smallest set to the largest.
    """
    order = sizes.argsort(stable=True)
    sorted_sizes = sizes[order]
    # 0 for the first sample of each size, 1 for the second, and so on.
    turn = torch.arange(len(order)) - torch.searchsorted(sorted_sizes, sorted_sizes)
    one_of_each_size = order[turn == 0]
    if len(one_of_each_size) > max_images:
        evenly_spaced = torch.linspace(0, len(one_of_each_size) - 1, max_images).round().long()
        return one_of_each_size[evenly_spaced].tolist()
    # Take the first sample of every size, then the second of every size, until there are enough.
    chosen = turn.argsort(stable=True)[:max_images]
    return order[chosen.sort().values].tolist()


def _with_a_miss(shown: list[int], is_missed: Tensor, sizes: Tensor) -> list[int]:
    """Unless a miss is shown, put the first in place of the last sample with a set as small."""
    if is_missed[shown].any():
        return shown
    miss = int(is_missed.nonzero()[0])
    place = max(0, int((sizes[shown] <= sizes[miss]).sum()) - 1)
    return [*shown[:place], miss, *shown[place + 1 :]]


def _add_panel(ax: "Axes", position: int, n_rows: int, n_columns: int) -> "Axes":
    """Add the axes for one image of the grid, with space for text above and below."""
    row, column = divmod(position, n_columns)
    left = (column + 0.05) / n_columns
    bottom = 1 - (row + 0.88) / n_rows
    return ax.inset_axes((left, bottom, 0.9 / n_columns, 0.6 / n_rows), xticks=[], yticks=[])


def _title_with_set(panel: "Axes", members: Sequence[str], colour: str) -> None:
    text = "{" + ", ".join(members) + "}"
    wrapped = textwrap.fill(text, width=20, max_lines=3, placeholder=" ...}")
    panel.set_title(wrapped, fontsize=9, color=colour, **LITERAL_TEXT)


def as_picture(item: Any) -> Tensor:
    """Prepare an image for ``imshow``: with its channels last, and scaled to [0, 1].

    ``item`` is the image, or a data set's item that begins with it.
    """
    if _begins_with_image(item):
        item = item[0]
    image = as_tensor(item, "An image").detach().cpu().float()
    if image.ndim == 3 and len(image) in _CHANNEL_COUNTS:
        image = image.movedim(0, -1)
    has_channels_last = image.ndim == 3 and image.shape[-1] in _CHANNEL_COUNTS
    if image.ndim != 2 and not has_channels_last:
        raise ValueError(
            f"An image has shape {tuple(image.shape)}; expected (H, W), or 1, 3 or 4 channels "
            "first or last. Reshape flat samples, or pick the channels to show."
        )
    # Cut off the rim of NaN with which a batch fills up its smaller images.
    is_known = ~image.reshape(*image.shape[:2], -1).isnan().all(dim=2)
    image = image[is_known.any(dim=1)][:, is_known.any(dim=0)].nan_to_num()
    return (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)


def _begins_with_image(item: Any) -> bool:
    """Tell an item such as ``(image, label)`` from an image itself."""
    if isinstance(item, list):
        # An image may be a nested list too. Its entries are alike in shape, while in
        # ``[image, label]`` the first and the last differ.
        return np.shape(item[0]) != np.shape(item[-1])
    return isinstance(item, tuple)
