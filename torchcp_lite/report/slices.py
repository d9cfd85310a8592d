"""The search for *weak slices*: sets of test samples, by a column's value, that are missed more.

Each column is cut into *bins*: its categories, the stretches between some quantiles, and its
missing values. A slice is one bin, or a run of neighbouring stretches. It is scored by the binomial
likelihood ratio of its losses against those of all other samples. Its p-value is the share of
random permutations of the losses in which *any* slice of any column scores as high, so it allows
for the whole search (Westfall and Young).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._fit.loss_tally import Array
from .columns import MISSING, Column

#: A slice is listed if its p-value is at most this.
LEVEL = 0.05
#: A slice, and all that is left beside it, must have so many samples.
FEWEST_SAMPLES = 20
_N_PERMUTATIONS = 499
#: So many permuted losses are in memory at once.
_VALUES_AT_ONCE = 1 << 22
_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
#: Sums in single precision that should tie may differ by this share.
_ROUNDING_TOLERANCE = 1e-5


class WeakSlice(NamedTuple):
    """A subset of the test samples on which the model does worse, as found by ``model_report``.

    Args:
        description: Which samples these are, such as "site is B" or "age is 71 or more".
        column: The name of the column that defines the subset.
        n_samples: The number of samples in it.
        coverage: Its coverage or, for ``RiskControl``, 1 − its mean loss. This tends to be a little
            pessimistic, since the subset was picked for looking bad.
        p_value: The chance of finding so weak a subset if no column were related to the misses. It
            comes from 499 random permutations, so its lowest value is 0.002.
    """

    description: str
    column: Any
    n_samples: int
    coverage: float
    p_value: float


class _Binning(NamedTuple):
    """One way to cut a column into bins, and the slices that those make."""

    column: Column
    #: Each sample's bin, or -1 for none.
    bins: Array
    #: For each bin, the first and the last code of its values.
    first_codes: Array
    last_codes: Array
    #: For each slice, its first and its last bin.
    runs: list[tuple[int, int]]


def find_weak_slices(losses: Array, columns: Sequence[Column]) -> list[WeakSlice]:
    """List the slices with clearly higher ``losses``, the weakest first. NaN marks no loss."""
    has_loss = ~np.isnan(losses)
    losses = losses[has_loss].astype(np.float32)
    columns = [column._replace(codes=column.codes[has_loss]) for column in columns]
    binnings = [binning for column in columns for binning in _binnings(column)]
    if not binnings or losses.min() == losses.max():
        return []
    search = _Search(binnings, losses)
    scores = search.scores(losses[:, None])[:, 0]
    best_by_chance = np.sort(np.concatenate(list(search.best_of_permutations())))
    n_lower = np.searchsorted(best_by_chance, scores * (1 - _ROUNDING_TOLERANCE))
    p_values = (1 + _N_PERMUTATIONS - n_lower) / (1 + _N_PERMUTATIONS)

    slices = [(binning, run) for binning in binnings for run in binning.runs]
    found = []
    taken: dict[int, list[tuple[int, int]]] = {}  # by a column's id, the codes that are listed
    for number in sorted(np.flatnonzero(p_values <= LEVEL), key=lambda number: -scores[number]):
        binning, (first_bin, last_bin) = slices[number]
        first, last = binning.first_codes[first_bin], binning.last_codes[last_bin]
        listed = taken.setdefault(id(binning.column), [])
        if any(first <= other_last and other_first <= last for other_first, other_last in listed):
            continue  # a clearer slice has some of its samples
        listed.append((first, last))
        members = losses[(binning.bins >= first_bin) & (binning.bins <= last_bin)]
        found.append(
            WeakSlice(
                _description(binning.column, first, last),
                binning.column.name,
                n_samples=len(members),
                coverage=1 - float(members.mean(dtype=np.float64)),
                p_value=float(p_values[number]),
            )
        )
    return sorted(found, key=lambda weak: weak.coverage)


class _Search:
    """Scores all the slices at once, by two products of sparse matrices."""

    def __init__(self, binnings: list[_Binning], losses: Array) -> None:
        from scipy import sparse

        self._losses = losses
        self._total = float(losses.sum(dtype=np.float64))
        # The first matrix sums samples into bins, and the second bins into slices.
        self._to_bins = sparse.vstack(list(map(_samples_to_bins, binnings)), format="csc")
        self._to_slices = sparse.block_diag(list(map(_bins_to_slices, binnings)), format="csr")
        self._sizes = self._to_slices @ (self._to_bins @ np.ones((len(losses), 1)))

    def scores(self, losses: Array) -> Array:
        """Give ``(slices, M)`` scores for ``(N, M)`` losses; 0 where a slice is no worse."""
        n_samples = len(losses)
        inside = self._to_slices @ (self._to_bins @ losses).astype(np.float64)
        ratio = (
            _log_likelihood(inside, self._sizes)
            + _log_likelihood(self._total - inside, n_samples - self._sizes)
            - _log_likelihood(np.array(self._total), np.array(n_samples))
        )
        return np.where(inside / self._sizes > self._total / n_samples, ratio, 0)

    def best_of_permutations(self) -> Iterator[Array]:
        """Yield the highest score under each permutation, some permutations at a time."""
        random = np.random.default_rng(0)
        at_once = max(1, _VALUES_AT_ONCE // max(len(self._losses), len(self._sizes)))
        for start in range(0, _N_PERMUTATIONS, at_once):
            count = min(at_once, _N_PERMUTATIONS - start)
            permuted = np.stack([random.permutation(self._losses) for _ in range(count)], axis=1)
            yield self.scores(permuted).max(axis=0)


def _log_likelihood(total: Array, count: Array) -> Array:
    from scipy.special import xlogy

    rate = np.clip(total / count, 0, 1)
    return np.asarray(count * (xlogy(rate, rate) + xlogy(1 - rate, 1 - rate)))


def _samples_to_bins(binning: _Binning) -> Any:
    from scipy import sparse

    samples = np.flatnonzero(binning.bins >= 0)
    ones = np.ones(len(samples), np.float32)
    shape = len(binning.first_codes), len(binning.bins)
    return sparse.csr_matrix((ones, (binning.bins[samples], samples)), shape)


def _bins_to_slices(binning: _Binning) -> Any:
    from scipy import sparse

    runs = enumerate(binning.runs)
    pairs = [(number, one) for number, (first, last) in runs for one in range(first, last + 1)]
    shape = len(binning.runs), len(binning.first_codes)
    return sparse.csr_matrix((np.ones(len(pairs)), tuple(np.transpose(pairs))), shape)


def _binnings(column: Column) -> list[_Binning]:
    """Cut a column by its frequent values and, if it has an order, by its quantiles too."""
    binnings = [_by_value(column)]
    if column.is_ordered and (column.codes != MISSING).any():
        binnings.append(_by_quantile(column))
    return [binning for binning in binnings if binning.runs]


def can_be_searched(column: Column) -> bool:
    """Tell whether a column has an order, or a value with enough samples for a slice."""
    return column.is_ordered or bool(np.bincount(column.codes - MISSING).max() >= FEWEST_SAMPLES)


def _is_large_enough(sizes: Any, n_samples: int) -> Any:
    return (sizes >= FEWEST_SAMPLES) & (n_samples - sizes >= FEWEST_SAMPLES)


def _by_value(column: Column) -> _Binning:
    """Make a bin and a slice of each value that is frequent enough, the missing ones included."""
    places = column.codes - MISSING
    is_frequent = _is_large_enough(np.bincount(places), len(places))
    bins = np.where(is_frequent, np.cumsum(is_frequent) - 1, -1)[places]
    codes = np.flatnonzero(is_frequent) + MISSING
    return _Binning(column, bins, codes, codes, [(one, one) for one in range(len(codes))])


def _by_quantile(column: Column) -> _Binning:
    codes = column.codes
    present = codes[codes != MISSING]
    cuts = np.quantile(present, _QUANTILES, method="higher")
    first_codes = np.unique(np.append(cuts, present.min()))
    last_codes = np.append(first_codes[1:] - 1, present.max())
    bins = np.searchsorted(first_codes, codes, side="right") - 1
    sizes = np.bincount(bins[bins >= 0])
    runs = [
        (first, last)
        for first, last in itertools.combinations_with_replacement(range(len(sizes)), 2)
        if _is_large_enough(sizes[first : last + 1].sum(), len(codes))
    ]
    return _Binning(column, bins, first_codes, last_codes, runs)


def _description(column: Column, first: int, last: int) -> str:
    """Say in words that a column's code is from ``first`` to ``last``."""
    if first == MISSING:
        return f"{column.name} is missing"
    low, high = column.word_for(first), column.word_for(last)
    is_time = column.values.dtype.kind == "M"
    if first == last:
        return f"{column.name} is {low}"
    if first == column.codes[column.codes != MISSING].min():
        return f"{column.name} is {high} or {'earlier' if is_time else 'less'}"
    if last == column.codes.max():
        return f"{column.name} is {low} or {'later' if is_time else 'more'}"
    return f"{column.name} is from {low} to {high}"
