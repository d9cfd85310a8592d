"""Array routines that the methods share: working in chunks, sorting, searching and reshaping.

Many have two forms with the same result. NumPy's is the faster where the values are on the CPU and
nothing traces, which ``is_readable`` tells. The plain torch form serves compilers and GPUs.
Callers pass float32 or float64 values that need no gradient, since NumPy has neither bfloat16 nor
autograd.

A *chunk* is a run of consecutive rows that is worked on at once. Its size is counted in values, and
not in rows. In shapes, M counts the rows, which are samples, pixels or tokens, and K the classes.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch.tensors import is_readable, is_tracing, numpy_view

#: The values in a chunk, wherever memory would otherwise grow with the data. It is the same on all
#: devices, unlike :func:`values_per_operation`, which is chosen for speed.
CHUNK_VALUES = 1 << 20
#: The default limit on the numbers that are kept for a calibrator or a head to learn from.
MAX_VALUES = 10_000_000
#: Up to this many columns, the CPU is faster going column by column than row by row.
FEW_COLUMNS = 32
#: For writing exp(x) as exp2(x * LOG2_E), which takes half the time.
LOG2_E = math.log2(math.e)

#: The values in a chunk for one CPU thread, so that it and its temporaries stay in cache.
_CPU_CHUNK = 1 << 18
#: The values in a chunk on a device, which are enough to hide the launches of kernels.
_DEVICE_CHUNK = 1 << 25
#: A *piece* is a few chunks, which go through several operations together.
_CHUNKS_IN_A_PIECE = 8
#: From this many rows on, a copy in column order saves more than it costs.
_MANY_ROWS = 256
#: From this many values on, torch's radix sort beats NumPy's argsort. Only x86 has it.
_RADIX_VALUES = 1 << 18
_HAS_RADIX_SORT = torch.backends.cpu.get_cpu_capability().startswith("AVX")


# Working in chunks


def map_in_chunks(
    function: Callable[..., Tensor], first: Tensor, *others: Tensor, chunks_at_once: int = 1
) -> Tensor:
    """Compute ``function(first, *others)`` in chunks of rows, to bound the size of temporaries.

    The function must treat each row on its own. ``chunks_at_once`` multiplies a chunk's size.
    """
    if is_tracing():
        return function(first, *others)
    budget = chunks_at_once * values_per_operation(first.device)
    if first.numel() <= budget:
        return function(first, *others)
    n_rows = first.shape[0]

    def results() -> Iterator[tuple[slice, Tensor]]:
        for rows in chunk_slices(n_rows, first.numel() // n_rows, budget):
            yield rows, function(first[rows], *(other[rows] for other in others))

    return assemble(results(), n_rows)


def values_per_operation(device: torch.device) -> int:
    """Give the number of values that one tensor operation should work on at a time."""
    if device.type == "cpu":
        return _CPU_CHUNK * torch.get_num_threads()
    return _DEVICE_CHUNK


def piece_values(device: torch.device) -> int:
    """Give the number of values to take through several operations at a time: a few chunks."""
    if device.type == "cpu":
        return _CHUNKS_IN_A_PIECE * CHUNK_VALUES
    return _CHUNKS_IN_A_PIECE * _DEVICE_CHUNK


def chunk_slices(n_rows: int, values_per_row: int, budget: int) -> Iterator[slice]:
    """Give consecutive slices of about ``budget`` values each, and of one row at least."""
    step = max(1, budget // max(1, values_per_row))
    return (slice(start, start + step) for start in range(0, n_rows, step))


def assemble(results: Iterable[tuple[slice, Tensor]], n_rows: int) -> Tensor:
    """Build one tensor from results that each come with their slice of its rows.

    Unlike ``torch.cat`` it keeps none of them alive, so memory stays flat.
    """
    result = None
    for rows, of_rows in results:
        if result is None:
            result = of_rows.new_empty((n_rows, *of_rows.shape[1:]))
        result[rows] = of_rows
    assert result is not None
    return result


# The largest values of each row


def in_column_order(values: Tensor) -> Tensor:
    """Give ``(M, K)`` values in column order, if that makes sums and maxima along K faster."""
    if not is_readable(values):
        return values
    is_tall_and_narrow = 1 < values.shape[1] <= FEW_COLUMNS and values.shape[0] >= _MANY_ROWS
    if not is_tall_and_narrow:
        return values
    if values.requires_grad or values.dtype == torch.bfloat16 or values.stride(0) == 1:
        # NumPy takes neither gradients nor bfloat16. And values with a stride of 1 between rows
        # may be in column order already, in which case torch makes no copy.
        return values.T.contiguous().T
    return torch.from_numpy(np.array(numpy_view(values), order="F"))  # twice as fast as torch's


def minus_top_logit(logits: Tensor) -> Tensor:
    """Subtract from ``(M, K)`` logits the largest of each row, into a new tensor."""
    logits = in_column_order(logits)
    return logits - logits.amax(dim=1, keepdim=True)


def top_two(values: Tensor) -> tuple[Tensor, Tensor]:
    """Give the largest and the second largest of each row of ``(M, K)``, as ``(M, 1)`` columns.

    The two are equal in a tie.
    """
    if not is_readable(values) or values.numel() == 0:
        top = values.topk(2, dim=1).values
        return top[:, :1], top[:, 1:]
    # The CPU's topk takes several times as long as either way below.
    array = numpy_view(values.detach())
    if array.shape[1] <= FEW_COLUMNS:
        first = array[:, 0].copy()
        second = np.full(len(array), -np.inf, array.dtype)
        for column in np.ascontiguousarray(array.T[1:]):
            np.maximum(second, np.minimum(first, column), out=second)
            np.maximum(first, column, out=first)
    else:
        top_entries = (np.arange(len(array)), array.argmax(axis=1))
        first = array[top_entries]
        others = array.copy()
        others[top_entries] = -np.inf
        second = others.max(axis=1)
    return torch.from_numpy(first[:, None]), torch.from_numpy(second[:, None])


def argmax_rows(values: Tensor) -> Tensor:
    """Give the first column that holds the maximum, for each row of ``(M, K)``."""
    if is_readable(values):
        return torch.from_numpy(values.detach().numpy().argmax(axis=1))
    return values.argmax(dim=1)


# Comparing, sorting and searching


def not_below(values: Tensor, bound: Tensor) -> Tensor:
    """Give ``~(values < bound)``, which unlike ``>=`` is true where either side is NaN."""
    if is_readable(values):
        below = values.numpy() < bound.numpy()
        return torch.from_numpy(np.logical_not(below, out=below))
    return ~(values < bound)


def indices_between(values: Tensor, low: float, high: float) -> Tensor:
    """Give the indices at which ``(M,)`` values lie in [low, high]."""
    if is_readable(values):
        array = np.ascontiguousarray(numpy_view(values))
        return torch.from_numpy(np.flatnonzero((array >= low) & (array <= high)))
    return ((values >= low) & (values <= high)).nonzero()[:, 0]


def sort_rows(values: Tensor) -> Tensor:
    """Sort the values along the last axis, in ascending order."""
    if is_readable(values):
        return torch.from_numpy(np.sort(values.detach().numpy(), axis=-1))
    return values.sort(dim=-1).values


def argsort_floats(values: NDArray[Any]) -> NDArray[np.intp]:
    """Give the indices that sort ``(M,)`` values, none of which may be NaN.

    Many float32 values are sorted by their bits, since torch has a fast radix sort for integers.
    """
    if not _HAS_RADIX_SORT or len(values) < _RADIX_VALUES or values.dtype != np.float32:
        return np.argsort(values)
    bits = values.view(np.int32)
    # The bits of negative floats run backwards, so flip all but their sign.
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return torch.from_numpy(keys).argsort().numpy()


def kth_smallest(values: Tensor, k: int) -> Tensor:
    """Give the ``k``-th smallest value along the last axis, counted from 1."""
    if is_readable(values):
        partitioned = np.partition(values.detach().numpy(), k - 1, axis=-1)
        return torch.from_numpy(partitioned[..., k - 1].copy())
    return sort_rows(values)[..., k - 1]  # on CUDA, torch 2.9 has no deterministic kthvalue


def search_sorted(ordered: Tensor, queries: Tensor, *, right: bool = False) -> Tensor:
    """Count the ``ordered`` values below each query, as ``torch.searchsorted`` does.

    With ``right``, equal values count too. ONNX has no such operation, so while tracing this is a
    binary search, which sets the bits of the count from the highest to the lowest.
    """
    if not is_tracing():
        return torch.searchsorted(ordered.contiguous(), queries.contiguous(), right=right)
    length = int(ordered.shape[-1])
    count = torch.zeros_like(queries, dtype=torch.long)
    for bit in reversed(range(length.bit_length())):
        trial = count + (1 << bit)
        index = trial.clamp(max=length) - 1
        value = ordered[index] if ordered.ndim == 1 else ordered.gather(-1, index)
        is_below = (value <= queries) if right else (value < queries)
        count = torch.where(is_below & (trial <= length), trial, count)
    return count


# Formulas


def log_sigmoid(values: Tensor) -> Tensor:
    """Compute log σ(x), in a form that does not underflow in ONNX runtimes."""
    return values.clamp(max=0) - values.abs().neg().exp().log1p()


def pinball(shortfall: Tensor, levels: Tensor) -> Tensor:
    """Give the pinball loss of quantiles at ``levels`` that lie ``shortfall`` below the truth."""
    return torch.maximum(levels * shortfall, (levels - 1) * shortfall)


def midpoint_levels(count: int, axes: int, device: torch.device) -> Tensor:
    """Give the midpoints of ``count`` equal intervals of [0, 1], in float64.

    Their shape is ``(count, 1, ..., 1)``, with ``axes`` ones, to broadcast against a batch.
    """
    midpoints = (torch.arange(count, device=device).double() + 0.5) / count
    return midpoints.reshape(-1, *[1] * axes)


# The class axis


def classes_last(values: Tensor) -> Tensor:
    """Reshape ``(N, K, ...)`` values to ``(M, K)``, with a row for each pixel or token."""
    if values.ndim == 2:
        return values
    return values.movedim(1, values.ndim - 1).flatten(0, -2)


def classes_second(values: Tensor, like: Tensor) -> Tensor:
    """Undo :func:`classes_last`, for samples and positions that are laid out as in ``like``."""
    if like.ndim == 2:
        return values
    unflattened = values.reshape(like.shape[0], *like.shape[2:], values.shape[-1])
    return unflattened.movedim(like.ndim - 1, 1)
