"""Timing, simulated logits and Markdown tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def timed(work: Callable[[], Any], repeats: int = 5, calls: int = 1) -> tuple[float, Any]:
    """The best time of a call over ``repeats`` runs of ``calls`` calls, and the last result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        best = min(best, (time.perf_counter() - start) / calls)
    return best, result


def overconfident_logits(rows: int, classes: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Float32 logits that a temperature of 1.5 calibrates; one class means a single logit."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3.5 * torch.randn(rows, classes, generator=generator)
    if classes == 1:
        return 1.5 * logits[:, 0], torch.bernoulli(
            logits[:, 0].sigmoid(), generator=generator
        ).long()
    draws = torch.rand(rows, 1, generator=generator)
    labels = (logits.softmax(1).cumsum(1) < draws).sum(1).clamp(max=classes - 1)
    return 1.5 * logits, labels


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header))
    for row in rows:
        cells = (f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)


def duration(seconds: float) -> str:
    """Three digits, in a unit that suits."""
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
