"""Words with which the rules state their guarantees."""

from .._math.rank import as_typed_decimal


def percent(share: float) -> str:
    """Write a share as a percentage, with the digits that were typed: 0.999 gives ``99.9%``."""
    return f"{float(100 * as_typed_decimal(share)):.10g}%"


def percent_of_rest(share: float) -> str:
    """Write 1 − ``share`` as a percentage."""
    return percent(float(1 - as_typed_decimal(share)))


def sentence(claim: str, *, within: list[str], delta: float | None) -> str:
    """Complete a claim by saying for what it holds separately, and how surely it holds.

    ``within`` names kinds of subsets, such as ``["class", "group"]``.
    """
    if within:
        claim += f", for each {' and '.join(within)} separately"
    if delta is None:
        return f"{claim}, on average over calibration sets."
    return f"{claim}, for {percent_of_rest(delta)} of all calibration sets."
