"""Finding the cell of a new row's group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.checks import one_per_row
from .._core.errors import warn
from .._core.groups import as_groups, name_some
from .._core.kernels import search_sorted
from .._core.state import FittedModule
from .._core.tensors import ArrayLike, is_readable


class GroupIndex(FittedModule):
    """The groups seen at ``fit``, in sorted order. One more place stands for all unseen groups."""

    ids: Tensor

    def learn(self, groups: np.ndarray[Any, Any], device: torch.device) -> Tensor:
        """Remember the distinct groups, and return each row's place among them."""
        names, places = np.unique(groups, return_inverse=True)
        self._forget()
        self.fit_metadata = {"names": names.tolist(), "numbered": names.dtype.kind == "i"}
        if self.fit_metadata["numbered"]:
            self.store(ids=torch.from_numpy(names).to(device))
        self._derive()
        return torch.from_numpy(places).to(device)

    def _derive(self) -> None:
        self._store_derived(
            places={name: place for place, name in enumerate(self.fit_metadata["names"])}
        )

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        return {"ids": (len(self.fit_metadata["names"]),)} if self.fit_metadata["numbered"] else {}

    @property
    def names(self) -> list[int] | list[str]:
        """The groups, or nothing if ``fit`` had none."""
        return list(self.fit_metadata.get("names", []))

    def forward(self, groups: ArrayLike, like: Tensor) -> Tensor:
        """``(N,)`` places, on the device of ``like``."""
        known = len(self.fit_metadata["names"])
        if isinstance(groups, Tensor) and self.fit_metadata["numbered"]:
            given, ids = one_per_row(groups, "groups", like), self.ids.to(like.device)
            places = search_sorted(ids, given.long()).clamp(max=known - 1)
            places = places.masked_fill(ids[places] != given, known)
            if is_readable(places):
                _warn_unseen(given[places == known].unique().tolist())
            return places
        labels = as_groups(groups, like.shape[0]).tolist()
        place_of = self._derived["places"]
        _warn_unseen(sorted({label for label in labels if label not in place_of}))
        places = torch.tensor([place_of.get(label, known) for label in labels], dtype=torch.long)
        return places.to(like.device, non_blocking=True)


def _warn_unseen(unseen: list[Any]) -> None:
    if unseen:
        warn(
            f"These groups were not seen in calibration: {name_some([repr(g) for g in unseen])}. "
            "Their samples get the full set or an infinite interval; fit again with samples of "
            "them."
        )
