"""Finding the cell of a new row's group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.groups import as_groups, distinct_places, name_some
from ..._inputs.values import one_per_sample
from ..._math.arrays import search_sorted
from ..._storage.fitted_module import FittedModule
from ..._torch.tensors import ArrayLike, is_readable

_MOST_REPORTS = 20


class GroupPlaces(NamedTuple):
    """Named groups by their places in the rule's ``groups``, since a graph takes no text."""

    places: Tensor


class GroupIndex(FittedModule):
    """The groups seen at ``fit``, in sorted order. One more place stands for all unseen groups."""

    ids: Tensor

    def learn(self, groups: np.ndarray[Any, Any], device: torch.device) -> Tensor:
        """Remember the distinct groups, and return each row's place among them."""
        names, places = distinct_places(groups)
        self._forget()
        self.fit_metadata = {"names": names, "numbered": groups.dtype.kind == "i"}
        if self.fit_metadata["numbered"]:
            self.store(ids=torch.tensor(names, device=device))
        self._derive()
        return torch.from_numpy(places).to(device)

    def _derive(self) -> None:
        self._store_derived(
            places={name: place for place, name in enumerate(self.fit_metadata["names"])},
            reported=set(),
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
        if isinstance(groups, GroupPlaces):
            places = one_per_sample(groups.places, "groups", like).long()
            return places.where((places >= 0) & (places < known), known)
        if isinstance(groups, Tensor) and self.fit_metadata["numbered"]:
            given, ids = one_per_sample(groups, "groups", like), self.ids.to(like.device)
            places = search_sorted(ids, given.long()).clamp(max=known - 1)
            places = places.masked_fill(ids[places] != given, known)
            if is_readable(places):
                self._warn_unseen(given[places == known].unique().tolist())
            return places
        labels = as_groups(groups, like.shape[0]).tolist()
        place_of = self._derived["places"]
        self._warn_unseen(sorted({label for label in labels if label not in place_of}))
        places = torch.tensor([place_of.get(label, known) for label in labels], dtype=torch.long)
        return places.to(like.device, non_blocking=True)

    def _warn_unseen(self, unseen: list[Any]) -> None:
        if not unseen:
            return
        # Python remembers each distinct warning for ever, so only the first few name their groups.
        names, reported = name_some([repr(group) for group in unseen]), self._derived["reported"]
        if len(reported) < _MOST_REPORTS:
            reported.add(names)
        warn(
            "These groups were not seen in calibration: "
            f"{names if names in reported else 'many more'}. Their samples get the full set or an "
            "infinite interval; fit again with samples of them."
        )
