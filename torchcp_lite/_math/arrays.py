"""Array routines with a fast form for the CPU and a plain one for compilers and GPUs."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.tensors import is_readable, is_tracing, viewed

#: How many numbers a piece of work holds, wherever memory would otherwise grow with the data.
CHUNK_VALUES = 1 << 20
#: The default limit on the numbers that are kept for a calibrator or a head to learn from.
MAX_VALUES = 10_000_000
_CPU_CHUNK = 1 << 18  # values; a chunk and its temporaries stay in cache
_DEVICE_CHUNK = 1 << 25  # values; large enough to hide kernel launches
FEW_COLUMNS = 32
_RADIX_VALUES = 1 << 18
_HAS_RADIX_SORT = torch.backends.cpu.get_cpu_capability().startswith("AVX")  # only on x86
LOG2_E = math.log2(math.e)  # exp2 takes half the time of exp


def chunk_values(device: torch.device) -> int:
    """How many values to work on at once."""
    return _CPU_CHUNK * torch.get_num_threads() if device.type == "cpu" else _DEVICE_CHUNK


def piece_values(device: torch.device) -> int:
    """How many values to take through several steps at once."""
    return 8 * (CHUNK_VALUES if device.type == "cpu" else _DEVICE_CHUNK)


def row_slices(rows: int, values_per_sample: int, budget: int) -> Iterator[slice]:
    """Consecutive slices of about ``budget`` values each, and of one row at least."""
    step = max(1, budget // max(1, values_per_sample))
    return (slice(start, start + step) for start in range(0, rows, step))


def assemble(pieces: Iterable[tuple[slice, Tensor]], rows: int) -> Tensor:
    """One tensor from its slices. Unlike ``cat`` it keeps no piece, so memory stays flat."""
    result = None
    for part, piece in pieces:
        if result is None:
            result = piece.new_empty((rows, *piece.shape[1:]))
        result[part] = piece
    assert result is not None
    return result


def map_rows(
    function: Callable[..., Tensor], first: Tensor, *others: Tensor, chunks_at_once: int = 1
) -> Tensor:
    """``function(first, *others)`` for a function that treats rows apart, chunk by chunk."""
    if is_tracing() or first.numel() <= (budget := chunks_at_once * chunk_values(first.device)):
        return function(first, *others)
    rows = first.shape[0]
    parts = row_slices(rows, first.numel() // rows, budget)
    return assemble(((p, function(first[p], *(o[p] for o in others))) for p in parts), rows)


def for_reducing(values: Tensor) -> Tensor:
    """``(M, K)`` values, laid out by column if that makes sums and maxima along K faster."""
    if is_readable(values) and 1 < values.shape[1] <= FEW_COLUMNS and values.shape[0] >= 256:
        if values.requires_grad or values.dtype == torch.bfloat16 or values.stride(0) == 1:
            return values.T.contiguous().T
        return torch.from_numpy(np.array(viewed(values), order="F"))  # twice as fast
    return values


def top_gaps(logits: Tensor) -> Tensor:
    """Each logit less the largest of its row, in a new tensor."""
    logits = for_reducing(logits)
    return logits - logits.amax(dim=1, keepdim=True)


def top_two(values: Tensor) -> tuple[Tensor, Tensor]:
    """The largest and the next value in each row of ``(M, K)``, which are equal in a tie."""
    if not is_readable(values) or values.numel() == 0:
        top = values.topk(2, dim=1).values
        return top[:, :1], top[:, 1:]
    array = viewed(values.detach())  # the CPU's topk takes several times as long as either way here
    if array.shape[1] <= FEW_COLUMNS:
        first, second = array[:, 0].copy(), np.full(len(array), -np.inf, array.dtype)
        for column in np.ascontiguousarray(array.T[1:]):
            np.maximum(second, np.minimum(first, column), out=second)
            np.maximum(first, column, out=first)
    else:
        others, place = array.copy(), (np.arange(len(array)), array.argmax(axis=1))
        first, others[place] = array[place], -np.inf
        second = others.max(axis=1)
    return torch.from_numpy(first[:, None]), torch.from_numpy(second[:, None])


def not_below(values: Tensor, bound: Tensor) -> Tensor:
    """``~(values < bound)``, which is true beside a NaN. NumPy compares faster on the CPU."""
    if is_readable(values):
        below = values.numpy() < bound.numpy()
        return torch.from_numpy(np.logical_not(below, out=below))
    return ~(values < bound)


def indices_between(values: Tensor, low: float, high: float) -> Tensor:
    """Where flat ``values`` lie in [low, high]."""
    if is_readable(values):
        array = np.ascontiguousarray(viewed(values))
        return torch.from_numpy(np.flatnonzero((array >= low) & (array <= high)))
    return ((values >= low) & (values <= high)).nonzero()[:, 0]


def sort_rows(values: Tensor) -> Tensor:
    """Each row in ascending order. NumPy's vectorised sort is the faster one on the CPU."""
    if is_readable(values):
        return torch.from_numpy(np.sort(values.detach().numpy(), axis=-1))
    return values.sort(dim=-1).values


def argsort_floats(values: NDArray[Any]) -> NDArray[np.intp]:
    """The order of flat values without NaN. Of many, torch sorts the bits faster, by radix."""
    if not _HAS_RADIX_SORT or len(values) < _RADIX_VALUES or values.dtype != np.float32:
        return np.argsort(values)
    bits = values.view(np.int32)
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # negative numbers' bits run backwards
    return torch.from_numpy(keys).argsort().numpy()


def kth_smallest(values: Tensor, k: int) -> Tensor:
    """The ``k``-th smallest value along the last axis, counted from 1."""
    if is_readable(values):
        parted = np.partition(values.detach().numpy(), k - 1, axis=-1)
        return torch.from_numpy(parted[..., k - 1].copy())
    return sort_rows(values)[..., k - 1]  # on CUDA, torch 2.9 has no deterministic kthvalue


def argmax_rows(values: Tensor) -> Tensor:
    """The first column that holds each row's maximum."""
    if is_readable(values):
        return torch.from_numpy(values.detach().numpy().argmax(axis=1))
    return values.argmax(dim=1)


def search_sorted(ordered: Tensor, queries: Tensor, *, right: bool = False) -> Tensor:
    """``torch.searchsorted``, spelled as a bisection while tracing since ONNX has no such op."""
    if not is_tracing():
        return torch.searchsorted(ordered.contiguous(), queries.contiguous(), right=right)
    length = int(ordered.shape[-1])
    count = torch.zeros_like(queries, dtype=torch.long)
    for bit in reversed(range(length.bit_length())):
        trial = count + (1 << bit)
        index = trial.clamp(max=length) - 1
        value = ordered[index] if ordered.ndim == 1 else ordered.gather(-1, index)
        passed = (value <= queries) if right else (value < queries)
        count = torch.where(passed & (trial <= length), trial, count)
    return count


def log_sigmoid(values: Tensor) -> Tensor:
    """log σ(x), in a form that ONNX runtimes do not underflow."""
    return values.clamp(max=0) - values.abs().neg().exp().log1p()


def pinball(shortfall: Tensor, levels: Tensor) -> Tensor:
    """The loss of quantiles at ``levels`` that lie ``shortfall`` below the truth."""
    return torch.maximum(levels * shortfall, (levels - 1) * shortfall)


def middle_levels(count: int, axes: int, device: torch.device) -> Tensor:
    """The middles of ``count`` equal parts of [0, 1], ahead of so many ``axes`` of size 1."""
    return ((torch.arange(count, device=device).double() + 0.5) / count).reshape(-1, *[1] * axes)


def classes_last(values: Tensor) -> Tensor:
    """``(N, K, ...)`` as ``(positions, K)``."""
    return values if values.ndim == 2 else values.movedim(1, values.ndim - 1).flatten(0, -2)


def classes_second(values: Tensor, like: Tensor) -> Tensor:
    """Undo :func:`classes_last`, for positions laid out as in ``like``."""
    if like.ndim == 2:
        return values
    return values.reshape(like.shape[0], *like.shape[2:], values.shape[-1]).movedim(
        like.ndim - 1, 1
    )
