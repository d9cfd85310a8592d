"""How many calibration samples a guarantee needs."""

import bisect

from .._inputs.arguments import check_rate
from .._math.rank import conformal_rank, fewest_samples

#: The search for enough samples gives up here.
_MOST_SAMPLES = 10**12
#: The chance of a coverage outside the tolerance, where no ``delta`` is given.
_DEFAULT_DELTA = 0.1


def rows_needed(
    alpha: float = 0.1, *, delta: float | None = None, tolerance: float | None = None
) -> int:
    """Return how many calibration samples you need.

    For a guarantee in each class or group, each needs that many.

    Args:
        alpha: The miss rate.
        delta: The allowed chance of an unlucky calibration set. With a ``tolerance``, the default
            is 0.1.
        tolerance: If given, the result is enough samples for the coverage to lie within ``1 - alpha
            ± tolerance``, with probability ``1 - delta``. If not, the result is the bare minimum:
            with fewer samples, ``SplitConformal(score, alpha, delta=delta)`` puts everything in
            every set.

    Example:
        >>> rows_needed(0.1), rows_needed(0.1, delta=0.05)
        (9, 29)
    """
    alpha = check_rate(alpha, "alpha")
    if delta is not None:
        delta = check_rate(delta, "delta")
    if tolerance is None:
        return fewest_samples(alpha, delta)
    if delta is None:
        delta = _DEFAULT_DELTA
    return _samples_for_tolerance(alpha, delta, check_rate(tolerance, "tolerance"))


def _samples_for_tolerance(alpha: float, delta: float, tolerance: float) -> int:
    """Search for a number of samples that keeps coverage within tolerance with chance 1 − delta.

    Over the draw of n calibration samples, the coverage of the score of rank k follows the
    distribution Beta(k, n + 1 − k). The search doubles n until it is enough, and then bisects.
    """
    from scipy.special import betainc

    lowest = max(0.0, 1 - alpha - tolerance)
    highest = min(1.0, 1 - alpha + tolerance)

    def is_enough(n: int) -> bool:
        k = conformal_rank(n, alpha)
        chance_within = betainc(k, n + 1 - k, highest) - betainc(k, n + 1 - k, lowest)
        return bool(chance_within >= 1 - delta)

    least = fewest_samples(alpha)
    most = least
    while most <= _MOST_SAMPLES and not is_enough(most):
        most *= 2
    if most > _MOST_SAMPLES:
        raise ValueError(
            f"alpha={alpha} and tolerance={tolerance} need about {_MOST_SAMPLES:,} samples or "
            "more, which is the limit. Use a larger tolerance or alpha; 0.01 is a usual tolerance."
        )
    return least + bisect.bisect_left(range(least, most), True, key=is_enough)
