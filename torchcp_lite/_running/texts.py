"""What a fit notes about its tokenised texts, so that a pipeline can read new ones alike."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor


class TextRecord(TypedDict):
    """The lengths of the calibration texts in tokens, and which of their tokens had labels."""

    longest: int
    #: How many texts have that length, and how many have one token less.
    n_longest: int
    n_one_shorter: int
    #: Whether tokens between labelled ones had no label, as later word pieces often have none.
    has_unlabelled_pieces: bool


class TextTally:
    """Collects the lengths of texts batch by batch, without waiting for the device."""

    def __init__(self) -> None:
        self._numbers: list[Tensor] = []
        self._lengths: list[Tensor] = []
        self._gaps: list[Tensor] = []

    def add(self, inputs: Mapping[str, Any], numbers: Tensor, labelled: Tensor) -> None:
        """Note a batch: its inputs by name, its samples' numbers, and its tokens with labels."""
        tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or len(tokens) != len(numbers):
            return
        if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
            mask = torch.ones_like(tokens)
        self._numbers.append(numbers)
        self._lengths.append((mask != 0).sum(dim=1))
        if labelled.shape == tokens.shape:
            starts = labelled[:, 1:] & ~labelled[:, :-1]
            runs = starts.sum(dim=1) + labelled[:, 0]
            self._gaps.append((runs > 1).any())

    def on_cpu(self) -> "TextTally":
        """Give what was noted in a form that can be sent to another process."""
        copy = TextTally()
        if self._numbers:
            copy._numbers = [torch.cat(self._numbers).cpu()]
            copy._lengths = [torch.cat(self._lengths).cpu()]
        if self._gaps:
            copy._gaps = [torch.stack(self._gaps).any().cpu()]
        return copy

    @staticmethod
    def record(tallies: Sequence["TextTally"]) -> TextRecord | None:
        """Sum up the tallies of all processes. None means that the inputs were no texts."""
        if not any(tally._numbers for tally in tallies):
            return None
        numbers = torch.cat([own for tally in tallies for own in tally._numbers])
        lengths = torch.cat([own for tally in tallies for own in tally._lengths])
        longest = int(lengths.max())
        return {  # a fit may read each text twice
            "longest": longest,
            "n_longest": len(numbers[lengths == longest].unique()),
            "n_one_shorter": len(numbers[lengths == longest - 1].unique()),
            "has_unlabelled_pieces": any(gap for tally in tallies for gap in tally._gaps),
        }
