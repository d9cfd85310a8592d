"""What it takes for a rule to have a threshold, and so a guarantee, for each group.

A group's *slot* is its position among the groups of the fit, in sorted order. The groups that the
fit has not seen share the slot after the last.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._inputs.groups import as_groups, distinct_with_indices, list_in_words
from .._inputs.samples import SampleStatistics
from .._inputs.values import one_per_sample
from .._math.arrays import search_sorted
from .._torch.tensors import ArrayLike, is_readable
from .base import Rule, RuleMetadata

_MOST_THRESHOLDS = 10_000_000
#: At most so many distinct warnings name the unseen groups, and later ones say "many more". Python
#: remembers the text of each warning for ever, so a server's memory would grow without a limit.
_MOST_REPORTS = 20
FULL_REGIONS = "Their samples get the full set or an infinite interval"


class GroupPlaces(NamedTuple):
    """Each sample's group as its position in the rule's ``groups``.

    An exported model takes named groups in this form, since its graph can take no text.
    """

    places: Tensor


class SlotFinder:
    """Finds the slots of new samples, and warns of unseen groups.

    Args:
        names: The groups of the fit.
        outcome: What becomes of the samples of other groups, as a sentence without a stop.
    """

    def __init__(self, names: Sequence[Any], outcome: str) -> None:
        self._unseen_slot = len(names)
        self._slot_of = {name: slot for slot, name in enumerate(names)}
        self._outcome = outcome
        self._reported: set[str] = set()

    def slots(self, groups: ArrayLike, like: Tensor, ids: Tensor | None) -> Tensor:
        """Give the ``(N,)`` slots of ``groups``. ``like`` is the output, for N and the device.

        If the fit's groups are integers, ``ids`` has them as a tensor, to look up on its device.
        """
        unseen_slot = self._unseen_slot
        if isinstance(groups, GroupPlaces):
            slots = one_per_sample(groups.places, "groups", like).long()
            return slots.where((slots >= 0) & (slots < unseen_slot), unseen_slot)

        if isinstance(groups, Tensor) and ids is not None:
            new_ids = one_per_sample(groups, "groups", like)
            seen_ids = ids.to(like.device)
            slots = search_sorted(seen_ids, new_ids.long()).clamp(max=unseen_slot - 1)
            slots = slots.masked_fill(seen_ids[slots] != new_ids, unseen_slot)
            if is_readable(slots):
                self._warn_of_unseen(new_ids[slots == unseen_slot].unique().tolist())
            return slots

        names = as_groups(groups, like.shape[0]).tolist()
        slot_of = self._slot_of
        self._warn_of_unseen(sorted({name for name in names if name not in slot_of}))
        slots = torch.tensor([slot_of.get(name, unseen_slot) for name in names], dtype=torch.long)
        return slots.to(like.device, non_blocking=True)

    def _warn_of_unseen(self, unseen_groups: list[Any]) -> None:
        if not unseen_groups:
            return
        listing = list_in_words([repr(group) for group in unseen_groups])
        if len(self._reported) < _MOST_REPORTS:
            self._reported.add(listing)
        if listing not in self._reported:
            listing = "many more"
        warn(
            f"These groups were not seen in calibration: {listing}. {self._outcome}; fit again "
            "with samples of them."
        )


class GroupedMetadata(RuleMetadata, total=False):
    """The plain values of a :class:`GroupedRule`'s fit."""

    #: If the fit had groups, the distinct ones in sorted order: all integers, or all strings.
    groups: list[Any]


class GroupedRule(Rule):
    """A rule whose thresholds get a first axis for the groups, if its fit has any.

    ``SplitConformal`` keeps its groups in a part of its own, and so is no such rule.
    """

    fit_metadata: GroupedMetadata
    #: For groups that are integers, ``groups`` as a tensor.
    group_ids: Tensor
    _accepts_groups = True

    @property
    def groups(self) -> list[int] | list[str]:
        """The groups seen at ``fit``. The i-th group has the threshold ``threshold[i]``."""
        return list(self.fit_metadata.get("groups", ()))

    @property
    def _takes_groups(self) -> bool:
        return "groups" in self.fit_metadata

    @property
    def _group_axis(self) -> tuple[int, ...]:
        """The first axis of the thresholds: ``(groups,)``, or none for a fit without groups."""
        if not self._takes_groups:
            return ()
        return (len(self.fit_metadata["groups"]),)

    @property
    def _within_groups(self) -> list[str]:
        """For the guarantee's sentence, ``["group"]`` if it holds within each group."""
        if self._takes_groups:
            return ["group"]
        return []

    @property
    def _outcome_for_unseen(self) -> str:
        """What becomes of the samples of unseen groups, as a sentence without a stop."""
        return FULL_REGIONS

    def _learn_groups(self, statistics: SampleStatistics, n_per_group: int = 1) -> Tensor:
        """Remember any groups, of ``n_per_group`` thresholds each; give each sample's slot."""
        if statistics.groups is None:
            return torch.zeros(len(statistics), dtype=torch.long, device="cpu")
        names, slots = distinct_with_indices(statistics.groups)
        check_threshold_count(len(names), n_per_group)
        self.fit_metadata["groups"] = names
        return torch.from_numpy(slots)

    def _each_group(
        self, statistics: SampleStatistics, n_per_group: int = 1
    ) -> Iterator[SampleStatistics]:
        """Do what :meth:`_learn_groups` does, and yield the samples of each group, or else all."""
        if statistics.groups is None:
            yield statistics
            return
        slots = self._learn_groups(statistics, n_per_group)
        for positions in slots.argsort(stable=True).split(slots.bincount().tolist()):
            yield statistics.take(positions)

    def _group_lookup(self, device: torch.device) -> dict[str, Any]:
        """Give what :meth:`_for_samples` needs, for a subclass's ``_derive`` to store."""
        names = self.groups
        lookup: dict[str, Any] = {"slot_finder": SlotFinder(names, self._outcome_for_unseen)}
        if names and isinstance(names[0], int):
            lookup["group_ids"] = torch.tensor(names, device=device)
        return lookup

    def _for_samples(
        self, thresholds: Tensor, groups: ArrayLike | None, output: Tensor, if_unseen: float
    ) -> Tensor:
        """Give the thresholds of each sample's group; after a fit without groups, all of them."""
        if (groups is not None) != self._takes_groups:
            raise unlike_fit_error("groups", self._takes_groups)
        thresholds = thresholds.to(output.device)
        if groups is None:
            return thresholds
        slots = self._derived["slot_finder"].slots(groups, output, getattr(self, "group_ids", None))
        n_groups = thresholds.shape[0]
        is_unseen = (slots == n_groups).reshape(-1, *[1] * (thresholds.ndim - 1))
        return thresholds[slots.clamp(max=n_groups - 1)].masked_fill(is_unseen, if_unseen)


def check_threshold_count(n_groups: int, n_per_group: int) -> None:
    """Refuse groups that would need more thresholds than is reasonable to store."""
    n_thresholds = n_groups * n_per_group
    if n_groups > 1 and n_thresholds > _MOST_THRESHOLDS:
        raise ValueError(
            f"{n_groups:,} groups with {n_per_group:,} classes or targets each need "
            f"{n_thresholds:,} thresholds, past the limit of {_MOST_THRESHOLDS:,}. Join small "
            "groups, or leave out by_class and class_weights."
        )


def unlike_fit_error(argument: str, fit_had_it: bool) -> ValueError:
    """Make the error for an argument that only one of the fit and the call has."""
    preposition = "with" if fit_had_it else "without"
    return ValueError(
        f"This rule was fitted {preposition} {argument}, so its "
        f"guarantee holds only when predicting {preposition} "
        f"them. Pass {argument}= to both fit and the call, or to neither. A wrapper or a "
        f"callback fits on batches: give it a batch_fn that returns {argument!r}."
    )
