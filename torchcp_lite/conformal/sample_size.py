"""How many calibration samples a guarantee needs."""

import bisect

from .._inputs.arguments import check_rate
from .._math.rank import conformal_rank, fewest_samples

_MOST_ROWS = 10**12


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
        return fewest_samples(alpha, delta)
    from scipy.special import betainc

    margin = check_rate(tolerance, "tolerance")
    low, high = max(0.0, 1 - alpha - margin), min(1.0, 1 - alpha + margin)

    def enough(n: int) -> bool:
        k = conformal_rank(n, alpha)
        inside = betainc(k, n + 1 - k, high) - betainc(k, n + 1 - k, low)
        return bool(inside >= 1 - (0.1 if delta is None else delta))

    least = most = fewest_samples(alpha)
    while most <= _MOST_ROWS and not enough(most):
        most *= 2
    if most > _MOST_ROWS:
        raise ValueError(
            f"alpha={alpha} and tolerance={margin} need about {_MOST_ROWS:,} samples or more, "
            "which is the limit. Use a larger tolerance or alpha; 0.01 is a usual tolerance."
        )
    return least + bisect.bisect_left(range(least, most), True, key=enough)
