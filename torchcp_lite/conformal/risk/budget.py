"""How much loss the calibration rows may have, for risk control to keep its guarantee."""

import math

from ..._math.rank import exact, fewest_samples
from ..._torch.private import constant_when_compiled


@constant_when_compiled
def loss_budget(n: int, least_loss: float, alpha: float, delta: float | None) -> float:
    """The largest total loss over ``n`` rows that still gives the guarantee."""
    needed = fewest_samples(alpha, delta)
    if n < needed:
        raise ValueError(
            f"A risk of alpha={alpha} cannot be reached with {n} samples: {needed} samples are "
            "needed. Give more calibration samples, or raise alpha."
        )
    budget = (
        float(exact(alpha) * (n + 1) - 1) if delta is None else _bounded_budget(n, alpha, delta)
    )
    budget += 1e-12 * n  # the total is a rounded sum
    if least_loss > budget:
        raise ValueError(
            f"A risk of alpha={alpha} cannot be reached: even the full region has a mean loss of "
            f"{least_loss / n:.4g}, and {n} samples allow {budget / n:.4g}. Raise alpha, or use a "
            "loss that is 0 for the full region."
        )
    return budget


def _bounded_budget(n: int, alpha: float, delta: float) -> float:
    from scipy.special import bdtr, rel_entr

    def p_value(total: float) -> float:
        risk = total / n
        hoeffding = math.exp(-n * (rel_entr(risk, alpha) + rel_entr(1 - risk, 1 - alpha)))
        return min(hoeffding, math.e * float(bdtr(math.ceil(total), n, alpha)))

    low, high = 0.0, n * alpha
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(middle) <= delta else (low, middle)
    return low
