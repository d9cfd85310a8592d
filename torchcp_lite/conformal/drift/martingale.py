"""A conformal test martingale: betting against the exchangeability of one number of each sample.

While samples are exchangeable, their smoothed conformal p-values are independent and uniform (Vovk,
Nouretdinov and Gammerman, 2003). Any fair bet on them is then a martingale, which by Ville's
inequality ever reaches 1 / ε with probability at most ε.

That number is called a *statistic*, and the functions here take several statistics at once. Its
range is cut into *cells*, as for a histogram. A sample's cell gives its p-value, and the p-value
gives the *return* of each of several bets: the factor by which that bet's *capital* is multiplied.
The mean capital of the bets is the martingale.
"""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

#: Values are only told apart by their cell, which bounds the memory and leaves p-values exact.
CELLS = 1024
#: For a figure of the evidence, the stream is cut into at most so many stretches of samples. The
#: highest value in a stretch is one *point* of the figure.
POINTS = 256

#: How many new samples are compared with each other at once.
_CHUNK_SAMPLES = 256
#: Entry (i, j) says whether sample j of a chunk came before sample i.
_IS_EARLIER = np.tri(_CHUNK_SAMPLES, k=-1, dtype=bool)

#: The shares of their capital that the linear bets put at stake.
_STAKES = np.array([0.1, 0.3, 0.6, 0.9])
#: The exponent of the power bet, which wins most on extreme p-values.
_POWER = 0.3
_N_LINEAR_BETS = len(_STAKES)
#: The change that each bet wins on, in the order of :func:`log_returns`.
BETS = (
    ["higher"] * (_N_LINEAR_BETS + 1)
    + ["lower"] * (_N_LINEAR_BETS + 1)
    + ["more spread out"] * (_N_LINEAR_BETS + 1)
    + ["less spread out"] * _N_LINEAR_BETS
)
#: P-values are kept this far from 0 and 1, where a power bet would win without bound.
_LEAST_P_VALUE = 1e-15


def cell_edges(pilot: Array, tolerance: float) -> Array:
    """Give the ``CELLS - 1`` edges of the cells, from the values of samples that are never tested.

    The edges lie between the quantiles of those values, and values that tie within ``tolerance``
    stay together. Edges that are left over are infinite.
    """
    ordered = np.sort(pilot)
    # The indices of the values after which there is space for an edge.
    gaps = np.flatnonzero(np.diff(ordered) > 2 * tolerance)
    most_gaps = CELLS - 3  # two more edges enclose all the values
    if len(gaps) > most_gaps:
        gaps = gaps[np.linspace(0, len(gaps) - 1, most_gaps).astype(int)]
    midpoints = (ordered[gaps] + ordered[gaps + 1]) / 2
    edges = np.r_[ordered[0] - tolerance, midpoints, ordered[-1] + tolerance]
    return np.pad(edges, (0, CELLS - 1 - len(edges)), constant_values=np.inf)


def edges_around_zero() -> Array:
    """Give edges for errors of either sign and of an unknown size, from about 1e-6 to 1e9.

    The factor 1.1 keeps round numbers off the edges.
    """
    sizes = np.geomspace(1.1e-6, 1.1e9, CELLS // 2 - 1)
    return np.concatenate([-sizes[::-1], sizes, [np.inf]])


def p_values(counts: Array, cells: Array, draws: Array) -> Array:
    """Give each new sample's smoothed p-value, and add the sample to ``counts`` in place.

    The p-value is the sample's rank from the lowest, as a share of all the samples up to it. Its
    uniform draw places it among those in the same cell. ``counts`` is ``(statistics, CELLS)``;
    the other arguments and the result are ``(statistics, samples)``.
    """
    statistic_index = np.arange(len(cells))[:, None]
    results = []
    for start in range(0, cells.shape[1], _CHUNK_SAMPLES):
        chunk = cells[:, start : start + _CHUNK_SAMPLES]
        chunk_draws = draws[:, start : start + _CHUNK_SAMPLES]
        size = chunk.shape[1]

        # Compare each sample with all those before the chunk, then with the chunk's earlier ones.
        running_counts = counts.cumsum(axis=1)
        n_tied = counts[statistic_index, chunk]
        n_below = running_counts[statistic_index, chunk] - n_tied
        if size > 1:
            is_earlier = _IS_EARLIER[:size, :size]
            compact = chunk.astype(np.int16)  # faster to compare
            n_below += ((compact[:, None] < compact[..., None]) & is_earlier).sum(axis=2)
            n_tied += ((compact[:, None] == compact[..., None]) & is_earlier).sum(axis=2)

        n_so_far = running_counts[:, -1:] + np.arange(1, size + 1)
        # A sample also ties with itself.
        results.append((n_below + chunk_draws * (n_tied + 1)) / n_so_far)
        np.add.at(counts, (statistic_index, chunk), 1)
    return np.concatenate(results, axis=1)


def log_returns(p: Array) -> Array:
    """Give the log of what each of ``BETS`` multiplies its capital by, along a new last axis.

    A p-value gives three uniform signals, which are near 1 if the value is high, if it is low,
    and if it is far from the middle. Each signal has the linear bets and one power bet on it, and
    the third signal also has the linear bets against it. For a uniform p-value each factor has a
    mean of 1, so the bets are fair.
    """
    p = np.minimum(np.maximum(p, _LEAST_P_VALUE), 1 - _LEAST_P_VALUE)[..., None]
    from_middle = 2 * np.minimum(np.abs(p - 0.5), 0.5 - _LEAST_P_VALUE)
    signals = np.concatenate([p, 1 - p, from_middle], axis=-1)[..., None]
    linear = 1 + _STAKES * (2 * signals - 1)
    power = _POWER * (1 - signals) ** (_POWER - 1)
    on_signals = np.concatenate([linear, power], axis=-1)
    on_signals = on_signals.reshape(*p.shape[:-1], len(BETS) - _N_LINEAR_BETS)
    on_the_middle = 1 - _STAKES * (2 * from_middle - 1)
    returns: Array = np.log(np.concatenate([on_signals, on_the_middle], axis=-1))
    return returns


def log_capital(before: Array, returns: Array, n_seen: int) -> Array:
    """Give the log of what each bet holds after each sample, as ``(..., samples, bets)``.

    A share 1 / (t (t + 1)) of a bet's starting capital joins the game at sample t. So a change is
    found however long the stream was calm before it. ``before`` is the ``(..., bets)`` log capital
    after the ``n_seen`` earlier samples, and ``returns`` is what :func:`log_returns` gave.
    """
    times = n_seen + np.arange(1.0, returns.shape[-2] + 1)
    growth = returns.cumsum(axis=-2)
    # Discount each share by the growth before it joins. Then all can be summed, and grown alike.
    joining = -np.log(times * (times + 1))[:, None] - (growth - returns)
    shares = np.concatenate([before[..., None, :], joining], axis=-2)
    joined = np.logaddexp.accumulate(shares, axis=-2)
    capital: Array = growth + joined[..., 1:, :]
    return capital


def log_martingale(capital: Array, n_seen: int) -> Array:
    """Give the log of the martingale after each sample, from what :func:`log_capital` gave.

    It is the mean capital of the bets, plus the share 1 / (t + 1) that has not joined yet.
    """
    not_joined = -np.log(n_seen + np.arange(2.0, capital.shape[-2] + 2))
    mean_capital = np.logaddexp.reduce(capital, axis=-1) - np.log(len(BETS))
    martingale: Array = np.logaddexp(mean_capital, not_joined)
    return martingale


def samples_per_point(n_seen: int) -> int:
    """Give how many samples share one of the POINTS. It doubles whenever those are all in use."""
    return 1 << (max(0, n_seen - 1) // POINTS).bit_length()


def updated_peaks(peaks: Array, n_seen: int, values: Array) -> Array:
    """Give each statistic's highest value in each stretch of samples, with the new ``values``.

    ``peaks`` holds the same for the ``n_seen`` earlier samples, with -inf for an unused stretch.
    It and the result are ``(statistics, POINTS)``; ``values`` is ``(statistics, samples)``.
    """
    n_new = values.shape[1]
    old_length = samples_per_point(n_seen)
    new_length = samples_per_point(n_seen + n_new)
    updated = peaks.copy()
    if new_length > old_length:  # merge neighbouring points, to free some
        updated[:] = -np.inf
        np.maximum.at(updated.T, np.arange(POINTS) * old_length // new_length, peaks.T)
    np.maximum.at(updated.T, (n_seen + np.arange(n_new)) // new_length, values.T)
    return updated
