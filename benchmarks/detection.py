"""Object detection: recall on a real detector's output, and the time of a fit.

python -m benchmarks.detection FOLDER        (with indoor_detections.json)
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision  # noqa: F401  # so that its import is not timed

import torchcp_lite as cp


def read(path: Path) -> tuple[list[dict], list[dict]]:
    images = json.loads(path.read_text(encoding="utf-8"))
    names = sorted({box["label"] for image in images for own in image.values() for box in own})

    def columns(boxes: list[dict]) -> dict:
        return {
            "boxes": torch.tensor([box["box"] for box in boxes]).float().reshape(-1, 4),
            "labels": torch.tensor([names.index(box["label"]) for box in boxes]).long(),
            "scores": torch.tensor([box.get("score", 1.0) for box in boxes]),
        }

    return [columns(i["detections"]) for i in images], [columns(i["objects"]) for i in images]


def real(folder: Path) -> None:
    """Images are drawn with replacement, so that the whole file gives the true rates."""
    found, truth = read(folder / "indoor_detections.json")
    print(
        f"With all detections kept, recall is {cp.metrics.DetectionRecall()(found, truth):.3f}.\n"
    )
    print("| target recall | refused | recall | found objects in their outer box (target 0.8) |")
    print("| --- | --- | --- | --- |")
    batch, rng = [([torch.zeros(1, 1, 1)] * len(truth), truth)], np.random.default_rng(0)
    for target in (0.2, 0.3, 0.35):
        rates = []
        for drawn in rng.integers(len(truth), size=(300, len(truth))):
            rule = cp.DetectionControl(round(1 - target, 2), box_alpha=0.2)
            try:
                rule.fit([found[k] for k in drawn], [truth[k] for k in drawn])
            except ValueError:
                continue
            wrapped = cp.ConformalModel(torch.nn.Identity(), rule, output_fn=lambda _, x: found)
            logged = wrapped.evaluate(batch, progress=False)
            rates.append([logged["recall"], logged["box_coverage"]])
        recall, held = np.mean(rates, axis=0)
        print(f"| {target} | {1 - len(rates) / 300:.0%} | {recall:.3f} | {held:.3f} |")


def simulated(images: int) -> tuple[list[dict], list[dict]]:
    """Ten objects in each image, and ten detections around each object."""
    start = 600 * torch.rand(images, 10, 2)
    true = torch.cat([start, start + 30 + 100 * torch.rand(images, 10, 2)], dim=2)
    labels, scores = torch.randint(80, (images, 10)), torch.rand(images, 100)
    near = true.repeat(1, 10, 1) + 4 * torch.randn(images, 100, 4).clamp(-3, 3)
    columns = zip(near, labels.repeat(1, 10), scores, strict=True)
    return (
        [{"boxes": b, "labels": k, "scores": s} for b, k, s in columns],
        [{"boxes": b, "labels": k} for b, k in zip(true, labels, strict=True)],
    )


def timed() -> None:
    print("\n| images of 100 detections | the rule's fit | a wrapper's, with Platt scaling |")
    print("| --- | --- | --- |")
    for images in (5000, 50_000):
        found, truth = simulated(images)
        loader = [(torch.arange(k, k + 8), truth[k : k + 8]) for k in range(0, images, 8)]
        wrapped = cp.ConformalModel(
            torch.nn.Identity(),
            cp.DetectionControl(box_alpha=0.1),
            calibrator=cp.PlattScaling(),
            output_fn=lambda _, places, found=found: [found[k] for k in places.tolist()],
        )
        times = [time.perf_counter()]
        cp.DetectionControl(box_alpha=0.1).fit(found, truth)
        times.append(time.perf_counter())
        wrapped.fit(loader, progress=False)
        alone, through = np.diff([*times, time.perf_counter()])
        print(f"| {images:,} | {alone:.2f} s | {through:.2f} s |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", cp.CalibrationWarning)
    real(Path(sys.argv[1]))
    timed()
