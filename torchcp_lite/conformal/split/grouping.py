"""Numbering the groups of the calibration samples, and finding those of new samples.

A group's number is its *slot*, under which ``SplitConformal`` keeps the group's thresholds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._errors import warn
from ..._inputs.groups import as_groups, distinct_with_indices, list_in_words
from ..._inputs.values import one_per_sample
from ..._math.arrays import search_sorted
from ..._storage.fitted_module import FitMetadata, FittedModule
from ..._torch.tensors import ArrayLike, is_readable

#: At most so many distinct warnings name the unseen groups, and later ones say "many more". Python
#: remembers the text of each warning for ever, so a server's memory would grow without a limit.
_MOST_REPORTS = 20


class GroupPlaces(NamedTuple):
    """Each sample's group as its position in the rule's ``groups``.

    An exported model takes named groups in this form, since its graph can take no text.
    """

    places: Tensor


class GroupsMetadata(FitMetadata, total=False):
    """The plain values of a :class:`GroupIndex`."""

    #: The distinct groups in sorted order: all integers, or all strings.
    names: list[Any]
    #: Whether they are integers, so that a tensor of them can be looked up on its device.
    numbered: bool


class GroupIndex(FittedModule):
    """Gives each group seen at ``fit`` a slot, in sorted order. Unseen groups share the last."""

    fit_metadata: GroupsMetadata
    #: For groups that are integers, ``names`` as a tensor.
    ids: Tensor

    def learn(self, groups: np.ndarray[Any, Any], device: torch.device) -> Tensor:
        """Remember the distinct groups, and give the ``(N,)`` slot of each sample."""
        names, slots = distinct_with_indices(groups)
        self._forget()
        self.fit_metadata = {"names": names, "numbered": groups.dtype.kind == "i"}
        if self.fit_metadata["numbered"]:
            self.store(ids=torch.tensor(names, device=device))
        self._derive()
        return torch.from_numpy(slots).to(device)

    def _derive(self) -> None:
        slot_of = {name: slot for slot, name in enumerate(self.fit_metadata["names"])}
        self._store_derived(slot_of=slot_of, reported=set())

    def _expected_shapes(self) -> dict[str, Sequence[int]]:
        if not self.fit_metadata["numbered"]:
            return {}
        return {"ids": (len(self.fit_metadata["names"]),)}

    @property
    def names(self) -> Sequence[Any]:
        """The groups, or nothing if ``fit`` had none."""
        return self.fit_metadata.get("names", ())

    def forward(self, groups: ArrayLike, like: Tensor) -> Tensor:
        """Give the ``(N,)`` slots of ``groups``. ``like`` is the output, for N and the device."""
        unseen_slot = len(self.fit_metadata["names"])
        if isinstance(groups, GroupPlaces):
            slots = one_per_sample(groups.places, "groups", like).long()
            return slots.where((slots >= 0) & (slots < unseen_slot), unseen_slot)

        if isinstance(groups, Tensor) and self.fit_metadata["numbered"]:
            new_ids = one_per_sample(groups, "groups", like)
            seen_ids = self.ids.to(like.device)
            slots = search_sorted(seen_ids, new_ids.long()).clamp(max=unseen_slot - 1)
            slots = slots.masked_fill(seen_ids[slots] != new_ids, unseen_slot)
            if is_readable(slots):
                self._warn_of_unseen(new_ids[slots == unseen_slot].unique().tolist())
            return slots

        names = as_groups(groups, like.shape[0]).tolist()
        slot_of = self._derived["slot_of"]
        self._warn_of_unseen(sorted({name for name in names if name not in slot_of}))
        slots = torch.tensor([slot_of.get(name, unseen_slot) for name in names], dtype=torch.long)
        return slots.to(like.device, non_blocking=True)

    def _warn_of_unseen(self, unseen_groups: list[Any]) -> None:
        if not unseen_groups:
            return
        listing = list_in_words([repr(group) for group in unseen_groups])
        reported = self._derived["reported"]
        if len(reported) < _MOST_REPORTS:
            reported.add(listing)
        if listing not in reported:
            listing = "many more"
        warn(
            f"These groups were not seen in calibration: {listing}. Their samples get the full set "
            "or an infinite interval; fit again with samples of them."
        )
