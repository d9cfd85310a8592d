"""A conformal test martingale: betting against the exchangeability of one number of each row.

While rows are exchangeable, their smoothed conformal p-values are independent and uniform (Vovk,
Nouretdinov and Gammerman, 2003). Any fair bet on them is then a martingale, which by Ville's
inequality ever reaches 1 / ε with probability at most ε.
"""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

#: Values are only told apart by their cell, which bounds the memory and leaves p-values exact.
CELLS = 1024
#: How many values of the evidence are kept for its figure.
POINTS = 256
_CHUNK = 256  # rows that are compared with each other at once
_EARLIER = np.tri(_CHUNK, k=-1, dtype=bool)
_STAKES, _POWER = np.array([0.1, 0.3, 0.6, 0.9]), 0.3
_EACH = len(_STAKES) + 1
#: What each bet wins on.
BETS = ["higher"] * _EACH + ["lower"] * _EACH + ["more spread out"] * _EACH
BETS += ["less spread out"] * len(_STAKES)


def cell_edges(pilot: Array, room: float) -> Array:
    """Between the quantiles of rows that are never tested. Values within ``room`` stay together."""
    ordered = np.sort(pilot)
    gaps = np.flatnonzero(np.diff(ordered) > 2 * room)
    if len(gaps) > CELLS - 3:
        gaps = gaps[np.linspace(0, len(gaps) - 1, CELLS - 3).astype(int)]
    edges = np.r_[ordered[0] - room, (ordered[gaps] + ordered[gaps + 1]) / 2, ordered[-1] + room]
    return np.pad(edges, (0, CELLS - 1 - len(edges)), constant_values=np.inf)


def edges_around_zero() -> Array:
    """For errors of an unknown size, from 1e-6 to 1e9. No round number lies on one."""
    sizes = np.geomspace(1.1e-6, 1.1e9, CELLS // 2 - 1)
    return np.concatenate([-sizes[::-1], sizes, [np.inf]])


def p_values(counts: Array, cells: Array, draws: Array) -> Array:
    """Give each new sample's rank among those up to it, from the lowest, and add it to ``counts``.

    ``counts`` is ``(statistics, CELLS)``, and the others are ``(statistics, samples)``.
    """
    found, statistics = [], np.arange(len(cells))[:, None]
    for start in range(0, cells.shape[1], _CHUNK):
        own, draw = cells[:, start : start + _CHUNK], draws[:, start : start + _CHUNK]
        size, totals = own.shape[1], counts.cumsum(axis=1)
        tied = counts[statistics, own]
        below = totals[statistics, own] - tied
        if size > 1:
            earlier, short = _EARLIER[:size, :size], own.astype(np.int16)
            below += ((short[:, None] < short[..., None]) & earlier).sum(axis=2)
            tied += ((short[:, None] == short[..., None]) & earlier).sum(axis=2)
        found.append((below + draw * (tied + 1)) / (totals[:, -1:] + np.arange(1, size + 1)))
        np.add.at(counts, (statistics, own), 1)
    return np.concatenate(found, axis=1)


def log_returns(p: Array) -> Array:
    """Give the log of what each bet multiplies its capital by, along a new last axis.

    Each factor has a mean of 1.
    """
    p = np.minimum(np.maximum(p, 1e-15), 1 - 1e-15)[..., None]
    outer = 2 * np.minimum(np.abs(p - 0.5), 0.5 - 1e-15)
    high = np.concatenate([p, 1 - p, outer], axis=-1)[..., None]
    linear, steep = 1 + _STAKES * (2 * high - 1), _POWER * (1 - high) ** (_POWER - 1)
    on_high = np.concatenate([linear, steep], axis=-1).reshape(*p.shape[:-1], 3 * _EACH)
    returns: Array = np.log(np.concatenate([on_high, 1 - _STAKES * (2 * outer - 1)], axis=-1))
    return returns


def log_capital(before: Array, returns: Array, seen: int) -> Array:
    """After each row, what each bet holds. A share 1 / (t (t + 1)) of it joins at row t.

    So a change is found however long the stream was calm before it.
    """
    times = seen + np.arange(1.0, returns.shape[-2] + 1)
    growth = returns.cumsum(axis=-2)
    joining = -np.log(times * (times + 1))[:, None] - (growth - returns)
    joined = np.logaddexp.accumulate(np.concatenate([before[..., None, :], joining], -2), axis=-2)
    capital: Array = growth + joined[..., 1:, :]
    return capital


def log_martingale(capital: Array, seen: int) -> Array:
    """The mean of the bets after each row, with the share that has not joined yet."""
    waiting = -np.log(seen + np.arange(2.0, capital.shape[-2] + 2))
    value: Array = np.logaddexp(np.logaddexp.reduce(capital, axis=-1) - np.log(len(BETS)), waiting)
    return value


def stretch(seen: int) -> int:
    """How many rows share one of the POINTS: it doubles whenever they are all in use."""
    return 1 << (max(0, seen - 1) // POINTS).bit_length()


def with_peaks(peaks: Array, seen: int, values: Array) -> Array:
    """Give each statistic's highest value in each stretch, once ``values`` follow ``seen`` ones."""
    length = stretch(seen + values.shape[1])
    merged = peaks.copy()
    if length > stretch(seen):
        merged[:] = -np.inf
        np.maximum.at(merged.T, np.arange(POINTS) * stretch(seen) // length, peaks.T)
    np.maximum.at(merged.T, (seen + np.arange(values.shape[1])) // length, values.T)
    return merged
