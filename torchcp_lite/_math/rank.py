"""Which order statistic makes the guarantee true, and how many rows that takes."""

import bisect
import math
from fractions import Fraction


def exact(rate: float | Fraction) -> Fraction:
    """The decimal that was typed: 7/10 for 0.7, not the nearest binary fraction."""
    return rate if isinstance(rate, Fraction) else Fraction(repr(rate))


def conformal_rank(n: int, alpha: float | Fraction, delta: float | None = None) -> int:
    """The rank of the threshold among ``n`` scores; ``n + 1`` stands for infinity.

    It is ⌈(n + 1)(1 − α)⌉. The k-th smallest score covers a Beta(k, n + 1 − k) share of new rows,
    so with ``delta`` it is the first k whose share falls below 1 − α with probability ≤ δ.
    """
    if delta is None:
        return math.ceil((n + 1) * (1 - exact(alpha)))
    from scipy.special import betainc

    coverage = float(1 - exact(alpha))
    return 1 + bisect.bisect_left(
        range(1, n + 1), True, key=lambda k: bool(betainc(k, n + 1 - k, coverage) <= delta)
    )


def fewest_samples(alpha: float | Fraction, delta: float | None = None) -> int:
    """The smallest ``n`` for which :func:`conformal_rank` is at most ``n``."""
    if delta is None:
        return math.ceil(1 / exact(alpha)) - 1
    return math.ceil(math.log(delta) / math.log1p(-float(alpha)) - 1e-9)


def level_in_words(alpha: float, delta: float | None) -> str:
    """For a message about too few rows."""
    return f"alpha={alpha}" + ("" if delta is None else f" and delta={delta}")
