"""Which order statistic makes the guarantee true, and how many samples that takes."""

import bisect
import math
from fractions import Fraction

#: Keeps a quotient that is a whole number but for rounding from being rounded up to the next.
_ROUNDING_TOLERANCE = 1e-9


def conformal_rank(n: int, alpha: float | Fraction, delta: float | None = None) -> int:
    """Give the rank of the threshold among ``n`` scores, where ``n + 1`` stands for infinity.

    Without ``delta``, the rank is ⌈(n + 1)(1 − α)⌉. With it, the rank is the smallest k whose
    coverage falls below 1 − α with probability ≤ δ. The coverage of the k-th smallest score is
    distributed as Beta(k, n + 1 − k).
    """
    if delta is None:
        return math.ceil((n + 1) * (1 - as_typed_decimal(alpha)))
    from scipy.special import betainc

    coverage = float(1 - as_typed_decimal(alpha))

    def is_high_enough(rank: int) -> bool:
        return bool(betainc(rank, n + 1 - rank, coverage) <= delta)

    n_too_low = bisect.bisect_left(range(1, n + 1), True, key=is_high_enough)
    return n_too_low + 1


def fewest_samples(alpha: float | Fraction, delta: float | None = None) -> int:
    """Give the smallest ``n`` for which :func:`conformal_rank` is at most ``n``."""
    if delta is None:
        return math.ceil(1 / as_typed_decimal(alpha)) - 1
    # The largest of n scores covers less than 1 − α with probability (1 − α)^n, which must be ≤ δ.
    return math.ceil(math.log(delta) / math.log1p(-float(alpha)) - _ROUNDING_TOLERANCE)


def as_typed_decimal(rate: float | Fraction) -> Fraction:
    """Give the decimal that was typed: 7/10 for 0.7, and not the nearest binary fraction."""
    if isinstance(rate, Fraction):
        return rate
    return Fraction(repr(rate))


def level_in_words(alpha: float, delta: float | None) -> str:
    """Spell out ``alpha`` and any ``delta``, for a message about too few samples."""
    if delta is None:
        return f"alpha={alpha}"
    return f"alpha={alpha} and delta={delta}"
