"""Memory and time as data grows, and what the wrapper and the callback add. Needs Linux.

python -m benchmarks.scale
"""

import logging
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp

from .common import duration, overconfident_logits, print_table, timed


class Repeated:
    """A stream that makes its batches on the fly, from a small pool of rows."""

    def __init__(self, rows: int, classes: int, batch: int = 250) -> None:
        self.pool, self.rows, self.batch = overconfident_logits(4 * batch, classes), rows, batch

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for start in range(0, self.rows, self.batch):
            yield [column[start % (4 * self.batch) :][: self.batch].clone() for column in self.pool]


def stream_fit(rows: int, classes: int, calibrate: bool) -> Callable[[], object]:
    calibrator = cp.TemperatureScaling() if calibrate else None
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(cp.APS()), calibrator=calibrator)
    stream = Repeated(rows, classes, batch=250 if classes <= 1000 else 32)
    return lambda: wrapped.fit(stream, progress=False)(next(iter(stream))[0])


def ridge_data(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    x, new = generator.normal(size=(2, rows, 64))
    return x, x.sum(1) + generator.normal(size=rows), new


def refit_free(name: str) -> Callable[[], object]:
    x, y, new = ridge_data(20_000)
    method = (
        cp.FullConformal(cp.Ridge(), cp.Residual(), progress=False)
        if name == "FullConformal"
        else getattr(cp, name)(cp.Ridge(), progress=False)
    )
    return lambda: method.fit(x, y)(new)


def dense_fit(make: Callable[[], cp.Calibrator]) -> Callable[[], object]:
    logits, labels = (
        torch.randn(40, 21, 256, 256),
        torch.randint(21, (40, 256, 256), dtype=torch.uint8),
    )
    logits.scatter_(1, labels[:, None].long(), 3.0)
    labels[:, :20] = 255
    return lambda: make(ignore_index=255).fit(logits, labels)


def mask_stream() -> Callable[[], object]:
    logits = torch.randn(8, 1, 256, 256)
    masks = logits + torch.randn_like(logits) > 1
    wrapped = cp.ConformalModel(
        nn.Identity(), cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate)
    )
    return lambda: wrapped.fit(
        ((logits.clone(), masks.clone()) for _ in range(500)), progress=False
    )


def token_stream(calibrate: bool) -> Callable[[], object]:
    """The model makes each batch's logits anew, 205 MB of them."""
    model, ids = nn.Embedding(64, 50_000), torch.randint(64, (16, 64))
    labels = torch.distributions.Categorical(logits=model(ids) / 2).sample()
    rule = cp.RiskControl(cp.LAC(), cp.miscoverage_rate)
    calibrator = cp.TemperatureScaling() if calibrate else None
    wrapped = cp.ConformalModel(model, rule, calibrator=calibrator, class_axis=-1)
    return lambda: wrapped.fit([(ids, labels)] * 125, progress=False)


def short_sequences() -> Callable[[], object]:
    logits, labels = (part.unflatten(0, (1000, 8)) for part in overconfident_logits(8000, 9))
    wrapped = cp.ConformalModel(
        nn.Identity(), cp.RiskControl(cp.LAC(), cp.miscoverage_rate), class_axis=-1
    )
    return lambda: wrapped.fit([(logits, labels)] * 200, progress=False)


def pass_rows() -> Iterator[list[str]]:
    """The logits are made beforehand, so that the fit alone is set beside a softmax of them."""
    tokens = [part.unflatten(0, (16, 64)) for part in overconfident_logits(1024, 50_000)]
    logits, labels = overconfident_logits(2 * 512 * 512, 19)
    masks = logits.reshape(2, 512, 512, 19).movedim(-1, 1).contiguous(), labels.reshape(2, 512, 512)
    for name, batch, axis, calibrator in (
        ("RiskControl(LAC()), 320 × 64 tokens of 50,000 classes", tokens, -1, None),
        ("the same with a temperature", tokens, -1, cp.TemperatureScaling()),
        ("RiskControl(LAC()), 40 masks of 19 × 512 × 512", masks, 1, None),
    ):
        rule, loader = cp.RiskControl(cp.LAC(), cp.miscoverage_rate), [tuple(batch)] * 20
        wrapped = cp.ConformalModel(nn.Identity(), rule, calibrator=calibrator, class_axis=axis)
        rows = batch[0].flatten(0, 1).split(5) if axis == -1 else batch[0].split(32, dim=2)

        def softmax(chunks: tuple[torch.Tensor, ...] = rows) -> None:
            for chunk in chunks:
                chunk.softmax(dim=1)

        floor = len(loader) * timed(softmax)[0]
        ours = timed(partial(wrapped.fit, loader, progress=False), 3)[0]
        yield [name, duration(ours), f"{ours / floor:.1f}"]


def tracker_rows() -> Iterator[list[str]]:
    y = torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    for name, batches in (("at once", [y[10_000:]]), ("one by one", y[10_000:10_500].split(1))):

        def update(rule: cp.QuantileTracker, batches: list[torch.Tensor] = batches) -> None:
            for truth in batches:
                rule.update(0 * truth, truth, region=rule(0 * truth))

        rules = [cp.QuantileTracker(cp.Residual(), window=size) for size in (1000, 10_000)]
        fitted = (rule.fit(0 * y[:10_000], y[:10_000]) for rule in rules)
        short, long = (timed(partial(update, rule))[0] / sum(map(len, batches)) for rule in fitted)
        yield [
            f"QuantileTracker, labels {name}, a window of 1,000 and of 10,000",
            f"{duration(short)} and {duration(long)} for each ({long / short:.1f}×)",
        ]


def memory(field: str) -> float:
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6


def cost(prepare: Callable[[], Callable[[], object]]) -> list[str]:
    torch.set_num_threads(1)
    work = prepare()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
    before, seconds = memory("VmRSS"), timed(work, 1)[0]
    return [duration(seconds), f"{memory('VmHWM') - before:.0f} MB"]


def memory_rows() -> Iterator[list[str]]:
    jobs = {
        f"APS{' and temperature' * calibrate}, {rows:,} × {classes:,} streamed": partial(
            stream_fit, rows, classes, calibrate
        )
        for calibrate in (False, True)
        for rows, classes in ((25_000, 1000), (250_000, 1000), (2000, 50_000))
    }
    jobs["temperature, 40 × 21 × 256 × 256 (220 MB)"] = partial(dense_fit, cp.TemperatureScaling)
    jobs["vector scaling, the same"] = partial(dense_fit, cp.VectorScaling)
    jobs["RiskControl, 4,000 masks of 256 × 256 streamed"] = mask_stream
    jobs["RiskControl, 2,000 × 64 × 50,000 streamed"] = partial(token_stream, False)
    jobs["the same with a temperature"] = partial(token_stream, True)
    jobs["RiskControl, 200,000 sequences of 8 tokens"] = short_sequences
    for name in ("JackknifePlus", "CVPlus", "FullConformal"):
        jobs[f"{name} with Ridge, 20,000 × 64 and 20,000 new samples"] = partial(refit_free, name)
    for name, prepare in jobs.items():  # each in a new process, so that none inherits a heap
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield [name, *pool.submit(cost, prepare).result()]


def jackknife_row() -> list[str]:
    from mapie.regression import CrossConformalRegressor
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import LeaveOneOut

    x, y, new = ridge_data(2000)
    peer = CrossConformalRegressor(Ridge(), confidence_level=0.9, method="plus", cv=LeaveOneOut())
    theirs, expected = timed(
        lambda: peer.fit_conformalize(x, y).predict_interval(new)[1][..., 0], 1
    )
    ours, found = timed(lambda: cp.JackknifePlus(cp.Ridge()).fit(x, y)(new))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    return [
        "jackknife+ with Ridge, 2,000 × 64 and 2,000 new samples",
        f"{duration(ours)}; MAPIE {duration(theirs)} ({theirs / ours:.0f}×)",
    ]


@torch.no_grad()
def wrapper_row(net: nn.Module) -> list[str]:
    """The network's own time is taken inside each call, since its jitter exceeds what is added."""
    images, inside = torch.randn(32, 3, 224, 224), []

    def output_fn(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        seconds, output = timed(lambda: model(x), 1)
        inside.append(seconds)
        return output

    rule, calibrator = cp.SplitConformal(cp.APS()), cp.TemperatureScaling()
    wrapped = cp.ConformalModel(net, rule, calibrator=calibrator, output_fn=output_fn)
    wrapped.fit(
        [(images, net(images).topk(3).indices[torch.arange(32), torch.arange(32) % 3])],
        progress=False,
    )
    added = statistics.median(timed(lambda: wrapped(images), 1)[0] - inside[-1] for _ in range(9))
    forward = statistics.median(inside)
    return [
        "APS and temperature around ResNet-18, batch 32",
        f"{duration(added)} on {duration(forward)} ({added / forward:.2%})",
    ]


def callback_row(net: nn.Module) -> list[str]:
    import lightning as L

    from torchcp_lite.callbacks import ConformalCallback

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.net(x)

        def test_step(self, batch: list[torch.Tensor], index: int) -> None:
            self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    rows, calibration = (
        DataLoader(TensorDataset(torch.randn(n, 3, 224, 224), torch.randint(1000, (n,))), 32)
        for n in (256, 32)
    )
    model, callback = (
        Module(),
        ConformalCallback(cp.SplitConformal(cp.APS()), dataloader=calibration),
    )
    trainers = [
        L.Trainer(callbacks=callbacks, accelerator="cpu", logger=False, enable_progress_bar=False)
        for callbacks in ([], [callback])
    ]
    # In turns, so that a busy machine slows both alike. The first round also calibrates.
    rounds = [
        [timed(partial(trainer.test, model, rows, verbose=False), 1)[0] for trainer in trainers]
        for _ in range(3)
    ]
    seconds = [min(column) for column in zip(*rounds, strict=True)]
    return [
        "trainer.test of ResNet-18 on 256 images, calibrated already",
        f"{duration(seconds[0])} without the callback, {duration(seconds[1])} with it "
        f"({seconds[1] / seconds[0]:.2f}×)",
    ]


def main() -> None:
    from threadpoolctl import threadpool_limits
    from torchvision.models import resnet18

    warnings.filterwarnings("ignore", module="lightning")
    print_table(["job", "time", "extra peak memory"], memory_rows())
    with threadpool_limits(1):
        torch.set_num_threads(1)
        net = resnet18().eval()
        print_table(["job", "time", "softmax passes"], pass_rows())
        others = [*tracker_rows(), jackknife_row(), wrapper_row(net), callback_row(net)]
        print_table(["job", "time"], others)


if __name__ == "__main__":
    main()
