"""How much loss the calibration samples may have, for risk control to keep its guarantee."""

import math

from ..._math.rank import as_typed_decimal, fewest_samples
from ..._torch.private import constant_when_compiled

#: A total loss is a rounded sum, so the budget has this much to spare for each sample.
_ROUNDING_TOLERANCE = 1e-12
#: So many steps of a bisection exhaust the digits of float64.
_BISECTION_STEPS = 60


@constant_when_compiled
def loss_budget(n: int, least_loss: float, alpha: float, delta: float | None) -> float:
    """Give the largest total loss over ``n`` samples that still gives the guarantee.

    It raises if the samples are too few, or if ``least_loss``, their total loss with full
    regions, is over the budget.
    """
    needed = fewest_samples(alpha, delta)
    if n < needed:
        raise ValueError(
            f"A risk of alpha={alpha} cannot be reached with {n} samples: {needed} samples are "
            "needed. Give more calibration samples, or raise alpha."
        )
    if delta is None:  # solve (total + 1) / (n + 1) ≤ α, where the 1 is the new sample's worst loss
        budget = float(as_typed_decimal(alpha) * (n + 1) - 1)
    else:
        budget = _hoeffding_bentkus_budget(n, alpha, delta)
    budget += _ROUNDING_TOLERANCE * n
    if least_loss > budget:
        raise ValueError(
            f"A risk of alpha={alpha} cannot be reached: even the full region has a mean loss of "
            f"{least_loss / n:.4g}, and {n} samples allow {budget / n:.4g}. Raise alpha, or use a "
            "loss that is 0 for the full region."
        )
    return budget


def _hoeffding_bentkus_budget(n: int, alpha: float, delta: float) -> float:
    """Find the largest total loss that shows, at level ``delta``, a risk of at most ``alpha``."""
    from scipy.special import bdtr, rel_entr

    def p_value(total: float) -> float:
        risk = total / n
        hoeffding = math.exp(-n * (rel_entr(risk, alpha) + rel_entr(1 - risk, 1 - alpha)))
        bentkus = math.e * float(bdtr(math.ceil(total), n, alpha))
        return min(hoeffding, bentkus)

    low = 0.0
    high = n * alpha
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if p_value(middle) <= delta:
            low = middle
        else:
            high = middle
    return low
