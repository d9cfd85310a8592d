"""Which order statistic makes the guarantee true, and how many rows that takes."""

import bisect
import math
from fractions import Fraction

from .._inputs.arguments import check_rate

_MOST_ROWS = 10**12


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


def fewest_rows(alpha: float | Fraction, delta: float | None = None) -> int:
    """The smallest ``n`` for which :func:`conformal_rank` is at most ``n``."""
    if delta is None:
        return math.ceil(1 / exact(alpha)) - 1
    return math.ceil(math.log(delta) / math.log1p(-float(alpha)) - 1e-9)


def level_in_words(alpha: float, delta: float | None) -> str:
    """For a message about too few rows."""
    return f"alpha={alpha}" + ("" if delta is None else f" and delta={delta}")


def rows_needed(
    alpha: float = 0.1, *, delta: float | None = None, tolerance: float | None = None
) -> int:
    """How many calibration samples do I need?

    Args:
        alpha: The miss rate.
        delta: The chance, over the draw of the calibration samples, of falling short.
        tolerance: Without it, the result is the fewest samples for which
            ``SplitConformal(score, alpha, delta=delta)`` has a finite threshold. With it, the
            result is enough samples for plain split conformal's coverage to lie within
            ``1 - alpha ± tolerance`` with probability ``1 - delta`` (0.9 if not given).

    With ``by_class`` or ``groups``, each class or group needs that many.

    Example:
        >>> rows_needed(0.1), rows_needed(0.1, delta=0.05)
        (9, 29)
    """
    alpha = check_rate(alpha, "alpha")
    delta = None if delta is None else check_rate(delta, "delta")
    if tolerance is None:
        return fewest_rows(alpha, delta)
    from scipy.special import betainc

    margin = check_rate(tolerance, "tolerance")
    low, high = max(0.0, 1 - alpha - margin), min(1.0, 1 - alpha + margin)

    def enough(n: int) -> bool:
        k = conformal_rank(n, alpha)
        inside = betainc(k, n + 1 - k, high) - betainc(k, n + 1 - k, low)
        return bool(inside >= 1 - (0.1 if delta is None else delta))

    least = most = fewest_rows(alpha)
    while most <= _MOST_ROWS and not enough(most):
        most *= 2
    if most > _MOST_ROWS:
        raise ValueError(
            f"alpha={alpha} and tolerance={margin} need about {_MOST_ROWS:,} samples or more, "
            "which is the limit. Use a larger tolerance or alpha; 0.01 is a usual tolerance."
        )
    return least + bisect.bisect_left(range(least, most), True, key=enough)
