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
from .._inputs.values import check_not_empty, check_same_length
from .._tasks.regions import as_sets
from .._torch.tensors import ArrayLike, as_tensor
from ..metrics.drawing import PLAIN, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _MOST_IMAGES = 8, 200


def plot_image_sets(
    images: Any,
    sets: ArrayLike,
    target: ArrayLike | None = None,
    *,
    class_names: Sequence[str] | None = None,
    max_images: int = 24,
    ax: "Axes | None" = None,
) -> "Axes":
    """A grid of images under their sets, chosen from the smallest sets to the largest.

    Args:
        images: A tensor or array, or a data set whose items are or begin with an image. Each is
            ``(H, W)``, or has 1, 3 or 4 channels first or last, on any scale.
        sets: Bool ``(N, K)``.
        target: The true classes, or their names. A set that misses one is red.
        class_names: By default the classes' numbers.
        max_images: At most 200.
        ax: Where to draw; each image gets one of its ``child_axes``.
    """
    members = as_sets(sets).cpu()
    if members.ndim > 2:
        raise ValueError(
            f"sets has shape {tuple(members.shape)}; expected (N, K). For the sets of a "
            "segmentation, use plot_mask_sets."
        )
    check_not_empty(len(members))
    check_same_length(torch.empty(len(images)), members, "images")
    names = check_names(range(members.shape[1]) if class_names is None else class_names) or []
    target = from_names(target, names, multilabel=False) if holds_text(target) else target
    labels = None if target is None else class_labels(target, members).long()
    shown = _across_sizes(
        members.sum(dim=1), check_integer(max_images, "max_images", 1, _MOST_IMAGES)
    )
    titles = to_names(members[shown], names)
    columns, lines = min(_COLUMNS, len(shown)), math.ceil(len(shown) / _COLUMNS)
    ax = new_axes(ax, (max(5, 1.5 * columns), 0.4 + 2.1 * lines))
    ax.set_axis_off()
    ax.set_title("Prediction sets" + " (red: the set misses the true class)" * (labels is not None))
    for place, (row, inside) in enumerate(zip(shown, titles, strict=True)):
        line, column = divmod(place, columns)
        box = (column + 0.05) / columns, 1 - (line + 0.88) / lines, 0.9 / columns, 0.6 / lines
        cell = ax.inset_axes(box, xticks=[], yticks=[])
        cell.imshow(as_picture(images[row]).numpy(), cmap="gray")
        text = textwrap.fill("{" + ", ".join(inside) + "}", 20, max_lines=3, placeholder=" ...}")
        missed = labels is not None and not members[row, labels[row]]
        cell.set_title(text, fontsize=9, color="red" if missed else "black", **PLAIN)
        if labels is not None:
            cell.set_xlabel(f"true: {names[labels[row]]}"[:26], fontsize=9, **PLAIN)
    return ax


def _across_sizes(sizes: Tensor, most: int) -> list[int]:
    """Samples of each size in turn, so that the rare large sets are shown too."""
    order = sizes.argsort(stable=True)
    turn = torch.arange(len(order)) - torch.searchsorted(sizes[order], sizes[order])
    if (firsts := order[turn == 0]).numel() > most:
        return firsts[torch.linspace(0, len(firsts) - 1, most).round().long()].tolist()
    return order[turn.argsort(stable=True)[:most].sort().values].tolist()


def as_picture(item: Any) -> Tensor:
    """An image, or the one that a data set's item begins with: channels last, in [0, 1]."""
    # A list may also be the image itself, whose lines are then lists or vectors.
    paired = isinstance(item, tuple) or (
        isinstance(item, list) and np.shape(item[0]) != np.shape(item[-1])
    )
    image = as_tensor(item[0] if paired else item, "An image").detach().cpu().float()
    if image.ndim == 3 and len(image) in (1, 3, 4):
        image = image.movedim(0, -1)
    if image.ndim != 2 and not (image.ndim == 3 and image.shape[-1] in (1, 3, 4)):
        raise ValueError(
            f"An image has shape {tuple(image.shape)}; expected (H, W), or 1, 3 or 4 channels "
            "first or last. Reshape flat samples, or pick the channels to show."
        )
    known = ~image.reshape(*image.shape[:2], -1).isnan().all(dim=2)
    image = image[known.any(dim=1)][:, known.any(dim=0)].nan_to_num()  # a batch's rim of NaN
    return (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)
