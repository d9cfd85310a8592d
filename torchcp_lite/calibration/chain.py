"""One calibrator after another."""

from collections.abc import Iterator, Sequence
from typing import cast

from torch import Tensor

from .._tasks.labelled import Labelled
from .base import Calibrator


class Chain(Calibrator):
    """Apply several calibrators in order. Each is fitted on the logits of the one before it.

    Args:
        calibrators: The calibrators, from first to last.
        multilabel: True for independent yes-or-no labels, which need not sum to 1.
        ignore_index: A target value to leave out.

    Example:
        >>> from torchcp_lite import PlattScaling, UndersamplingCorrection
        >>> chain = Chain([UndersamplingCorrection(0.1), PlattScaling()])
    """

    def __init__(
        self,
        calibrators: Sequence[Calibrator],
        *,
        multilabel: bool = False,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(multilabel=multilabel, ignore_index=ignore_index)
        self.calibrators = self._members(calibrators, "calibrators")

    def _links(self) -> Iterator[Calibrator]:
        """Iterate over the links of the chain, which are its calibrators from first to last."""
        return cast("Iterator[Calibrator]", iter(self.calibrators))

    @property
    def learn_share(self) -> float:  # type: ignore[override]
        """The largest ``learn_share`` among the calibrators that learn."""
        links = [link for link in self.calibrators if isinstance(link, Calibrator) and link.learns]
        return max((link.learn_share for link in links), default=0.0)

    @property
    def _takes_any_scale(self) -> bool:  # type: ignore[override]
        return any(link._takes_any_scale for link in self._links())

    @property
    def learns(self) -> bool:
        return any(link.learns for link in self._links())

    def learn(self, data: Labelled) -> None:
        *earlier, last = self._links()
        for link in earlier:
            link._fit_checked(data)
            # Probabilities of 0 are raised to a floor only after the last link. Otherwise the next
            # link would take that floor for a probability that the model gave.
            data = data.mapped(link._before_floor)
        last._fit_checked(data)

    def transform(self, logits: Tensor) -> Tensor:
        for link in self._links():
            logits = link._before_floor(logits)
        return logits
