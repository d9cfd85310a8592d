"""The task of regressors."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .._inputs.samples import Samples
from .._inputs.targets import real_targets, refuse_nan_targets
from .._math.positions import by_position, is_feature_map
from .base import SMALLEST_IMAGE, Task


@dataclass(frozen=True)
class Regression(Task):
    """One or more real targets, which with ``joint`` are to be covered at once."""

    joint: bool = False
    regression = True
    region_key = "intervals"
    output_metrics = ()
    region_metrics = ("coverage", "interval_width", "interval_score")

    @property
    def whole_samples(self) -> bool:
        return self.joint

    def in_layout(self, rows: Samples, *, own_loss: bool = False) -> Samples:
        """Drop an axis of size 1 that the output has after the target's, as in ``(N, H, 1)``."""
        output, axes = rows.output, rows.target.ndim
        if axes > 1 and output.shape[: axes + 1] == (*rows.target.shape, 1):
            return replace(rows, output=output.squeeze(axes))
        return rows

    def from_names(self, target: Any, names: list[str] | None, output: Tensor) -> Any:
        return target

    def check_names(self, names: list[str] | None, output: Tensor | None = None) -> None:
        if names is not None:
            raise ValueError(
                "class_names is for classifiers, and this is regression. Leave it out."
            )

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        pairs = output.ndim > 1 and output.shape[-1] == 2 and output.numel() == 2 * target.numel()
        real_targets(
            target, tuple(output.shape[:-1] if pairs else output.shape), output, self.ignore_nan
        )

    def has_pictures(self, region: Tensor) -> bool:
        return region.ndim in (4, 5) and min(region.shape[-3:-1]) >= SMALLEST_IMAGE

    def refuse_nan_targets(self, target: Tensor) -> None:
        if not self.ignore_nan:
            refuse_nan_targets(target)

    def extent(self, rows: Samples) -> tuple[int, int] | None:
        output, target, features = rows.output, rows.target, rows.features
        each, rest = divmod(output.shape[1:].numel(), target.shape[1:].numel())
        if self.joint or target.ndim < 3 or rest or each not in (1, 2):
            return None
        if features is None:
            return target.shape[1:].numel(), each
        if each != 1 or not is_feature_map(features, output):
            return None
        positions = output.shape[2 - features.ndim :].numel()
        return positions, features.shape[1] + output.shape[1:].numel() // positions

    def by_position(self, rows: Samples) -> Samples:
        if rows.features is None:  # a pair of outputs stays on the last axis
            target = rows.target.reshape(len(rows), 1, -1)
            output = rows.output.reshape(*target.shape, -1).squeeze(-1)
            return replace(rows, output=output, target=target)
        features, output = by_position(rows.features, rows.output)
        target = rows.target.reshape(output.shape)
        return replace(rows, output=output, target=target, features=features)
