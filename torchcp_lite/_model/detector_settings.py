"""The settings by which a torchvision detector drops detections before the rule sees them."""

from collections.abc import Sequence

from torch import nn

#: By name, the settings of one module that filters detections or region proposals.
DetectorSettings = dict[str, float]

_NAMES = ("score_thresh", "nms_thresh", "detections_per_img")


def detector_settings(model: nn.Module) -> list[DetectorSettings]:
    """List the settings of each module that has any, in the model's order."""
    all_settings = []
    for module in model.modules():
        attributes = vars(module)
        names = [name for name in _NAMES if attributes.get(name) is not None]
        if names:
            all_settings.append({name: float(attributes[name]) for name in names})
    return all_settings


def harmful_change(
    fitted: Sequence[DetectorSettings], present: Sequence[DetectorSettings], lowest_kept: float
) -> str | None:
    """Describe a changed setting that may drop a detection which the rule would keep, or give None.

    ``lowest_kept`` is the lowest confidence score that the rule keeps.
    """
    for before, now in zip(fitted, present, strict=False):
        for name in before.keys() & now.keys():
            if not _is_harmless(name, before, now[name], lowest_kept):
                return (
                    f"The detector's {name} was {before[name]:g} at the fit and is {now[name]:g} "
                    "now, which may drop detections that the rule would keep"
                )
    return None


def _is_harmless(name: str, before: DetectorSettings, value: float, lowest_kept: float) -> bool:
    if value == before[name]:
        return True
    # Unlike the modules that give detections, a proposal network has no detections_per_img.
    filters_proposals = "nms_thresh" in before and "detections_per_img" not in before
    # Other proposals, or another suppression, give other detections at every score.
    if filters_proposals or name == "nms_thresh":
        return False
    if name == "detections_per_img":
        return value > before[name]
    # The score_thresh may fall, or rise as long as it stays below what the rule keeps.
    return value < max(before[name], lowest_kept)
