"""What the callback's checks add to training, and what the check of the weights adds to a call.

python -m benchmarks.checks
"""

import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision import models

import torchcp_lite as cp
from torchcp_lite._model.checksums import Checksums
from torchcp_lite.callbacks import ConformalCallback

from .common import duration, print_table

EPOCHS, BATCH = 10, 64


class Stopwatch:
    """Adds up the time spent in some functions. A difference of two runs would drown in noise."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - start

        return call


class Module(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: torch.Tensor) -> Any:
        return self.net(x)

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: Any, index: int) -> None:
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


def training_row(name: str, net: nn.Module, shape: tuple[int, ...], by_index: bool) -> list[str]:
    """All the callback's hooks before ``on_fit_end``, which is the calibration itself."""
    parts: Any = random_split(
        TensorDataset(torch.randn(12_000, *shape), torch.randint(10, (12_000,))),
        [10_000, 1000, 1000],
    )
    parts = parts if by_index else [TensorDataset(*part[:]) for part in parts]
    train, validation, held_out = (DataLoader(p, BATCH, shuffle=p is parts[0]) for p in parts)
    callback = ConformalCallback(cp.SplitConformal(cp.LAC()), dataloader=held_out)
    checks, whole = Stopwatch(), Stopwatch()
    for hook in vars(L.Callback):
        if hook == "setup" or (hook.startswith("on_") and hook != "on_fit_end"):
            setattr(callback, hook, checks.timed(getattr(callback, hook)))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        callbacks=[callback], max_epochs=EPOCHS, enable_checkpointing=False, **quiet
    )
    whole.timed(trainer.fit)(Module(net), train, validation)
    share = checks.seconds / (whole.seconds - checks.seconds)
    compared = "indices" if by_index else "digests"
    return [name, compared, duration(whole.seconds), duration(checks.seconds), f"{share:.2%}"]


@torch.no_grad()
def serving_row(name: str, net: nn.Module, x: torch.Tensor) -> list[str]:
    """After the first call, which reads everything. A round ends when a late write is found."""
    wrapped = cp.ConformalModel(net.eval(), cp.SplitConformal(cp.LAC()))
    wrapped.fit([(x[:1].repeat(10, *[1] * (x.ndim - 1)), torch.arange(10))], progress=False)(x)
    reading, whole, read = Stopwatch(), Stopwatch(), Checksums.next_unchanged
    Checksums.next_unchanged = reading.timed(read)  # type: ignore[method-assign]
    list(net.parameters())[-1].data.add_(1)  # the last that a round reads
    calls = 0
    try:
        while True:
            whole.timed(wrapped)(x)
            calls, seconds, spent = calls + 1, whole.seconds, reading.seconds
    except cp.StaleCalibrationError:
        return [name, duration(seconds / calls), f"{spent / seconds:.1%}", str(calls)]
    finally:
        Checksums.next_unchanged = read  # type: ignore[method-assign]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("torchcp_lite", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.ERROR)

    def mlp(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 10)
        )

    def cnn() -> nn.Module:
        return nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.ReLU(), mlp(16 * 13 * 13, 64))

    jobs = {"MLP, 20 inputs": (lambda: mlp(20, 64), (20,)), "CNN, 28 × 28": (cnn, (1, 28, 28))}
    training_row("", mlp(20, 64), (20,), False)  # the first run also pays for imports
    print_table(
        ["model", "compared by", "ten epochs", "checks", "added"],
        [
            training_row(name, make(), shape, by_index)
            for name, (make, shape) in jobs.items()
            for by_index in (True, False)
        ],
    )
    rows = [
        serving_row("ResNet-50, 1 image", models.resnet50(), torch.randn(1, 3, 224, 224)),
        serving_row("ResNet-50, 8 images", models.resnet50(), torch.randn(8, 3, 224, 224)),
        serving_row("MLP of 3 MB, 1 sample", mlp(784, 1024), torch.randn(1, 784)),
    ]
    print_table(["call", "time", "share for reading weights", "calls in a round"], rows)


if __name__ == "__main__":
    main()
