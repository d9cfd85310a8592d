"""What one wide sample, one crowded image or one long name adds to a fit. Needs Linux.

python -m benchmarks.outliers
"""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import Tensor, nn

import torchcp_lite as cp

from .common import overconfident_logits, print_table
from .scale import cost


def candidates(samples: int, widest: int) -> Callable[[], object]:
    logits, labels = overconfident_logits(samples, 10)
    loader = list(zip(logits.split(64), labels.split(64), strict=True))
    if widest:
        loader.insert(len(loader) // 2, overconfident_logits(1, widest))
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.LAC(), padded=True))
    return lambda: wrapped.fit(loader, progress=False)


def scene(objects: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    corners = 1000 * torch.rand(objects, 2)
    target = {"boxes": torch.cat([corners, corners + 50], dim=1)}
    target["labels"] = torch.randint(1200, (objects,))
    return {**target, "scores": torch.rand(objects)}, target


def detections(images: int, most_objects: int) -> Callable[[], object]:
    import torchvision.ops  # noqa: F401  # its import is no part of the fit

    torch.manual_seed(0)
    warnings.simplefilter("ignore", cp.CalibrationWarning)  # some classes are too rare
    scenes = [scene(10) for _ in range(images)]
    if most_objects:
        scenes[images // 2] = scene(most_objects)
    found, targets = map(list, zip(*scenes, strict=True))
    return lambda: cp.DetectionControl(by_class=True).fit(found, targets)


def names(samples: int, longest: int) -> Callable[[], object]:
    warnings.simplefilter("ignore", cp.CalibrationWarning)  # the long name has one sample
    logits, labels = overconfident_logits(samples, 10)
    groups = [f"shop {sample % 100}" for sample in range(samples)]
    if longest:
        groups[samples // 2] = "x" * longest
    return lambda: cp.SplitConformal(cp.LAC()).fit(logits, labels, groups=groups)


JOBS = (
    (candidates, 19_200, 5000, "{:,} samples of 10 candidates", "one of {:,}"),
    (detections, 5000, 800, "{:,} images of 10 objects, by 1,200 classes", "one of {:,}"),
    (names, 120_000, 5000, "{:,} samples in 100 named groups", "a name of {:,} characters"),
)


def cost_in_new_process(prepare: Callable[[], Callable[[], object]]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return ", ".join(pool.submit(cost, prepare).result())


def rows() -> Iterator[list[str]]:
    for job, count, size, data, outlier in JOBS:
        for scale in (1, 10):
            costs = [cost_in_new_process(partial(job, scale * count, s)) for s in (0, scale * size)]
            yield [data.format(scale * count), outlier.format(scale * size), *costs]


if __name__ == "__main__":
    print_table(["data", "outlier", "without it", "with it"], rows())
