"""What a fit notes about its tokenised texts, so that ``hf/`` can tokenise new ones alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._torch.processes import Processes


class TextRecord(TypedDict):
    """The lengths of the calibration texts in tokens, and which of their tokens had labels."""

    longest: int
    #: How many texts have that length, and how many have one token less. Far more of the former
    #: show that the texts were truncated.
    n_longest: int
    n_one_shorter: int
    #: Whether tokens between labelled ones had no label, as later word pieces often have none.
    has_unlabelled_pieces: bool


@dataclass
class TextTally:
    """Collects the lengths of texts batch by batch, without waiting for the device."""

    #: For each batch, its samples' numbers and their lengths.
    numbers: list[Tensor] = field(default_factory=list)
    lengths: list[Tensor] = field(default_factory=list)
    #: For each batch with token labels, whether any text had a gap between its labels.
    has_gaps: list[Tensor] = field(default_factory=list)

    def add(self, inputs: Mapping[str, Any], index: Tensor, is_labelled: Tensor) -> None:
        """Note a batch: its inputs by name, its samples' numbers, and its tokens with labels."""
        tokens = inputs.get("input_ids")
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or len(tokens) != len(index):
            return
        mask = inputs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
            mask = torch.ones_like(tokens)
        self.numbers.append(index)
        self.lengths.append((mask != 0).sum(dim=1))
        if is_labelled.shape == tokens.shape:
            starts_a_run = is_labelled[:, 1:] & ~is_labelled[:, :-1]
            n_runs = starts_a_run.sum(dim=1) + is_labelled[:, 0]
            self.has_gaps.append((n_runs > 1).any())

    def record(self, processes: Processes) -> TextRecord | None:
        """Sum up the tallies of all processes. None means that the inputs were no texts."""
        with processes.failing_together():
            on_cpu = self._on_cpu()
        tallies = processes.gather(on_cpu)
        if not any(tally.numbers for tally in tallies):
            return None
        index = torch.cat([batch for tally in tallies for batch in tally.numbers])
        lengths = torch.cat([batch for tally in tallies for batch in tally.lengths])
        longest = int(lengths.max())
        return {  # a fit may read each text twice, so distinct sample numbers are counted
            "longest": longest,
            "n_longest": len(index[lengths == longest].unique()),
            "n_one_shorter": len(index[lengths == longest - 1].unique()),
            "has_unlabelled_pieces": any(gap for tally in tallies for gap in tally.has_gaps),
        }

    def _on_cpu(self) -> "TextTally":
        on_cpu = TextTally()
        if self.numbers:
            on_cpu.numbers = [torch.cat(self.numbers).cpu()]
            on_cpu.lengths = [torch.cat(self.lengths).cpu()]
        if self.has_gaps:
            on_cpu.has_gaps = [torch.stack(self.has_gaps).any().cpu()]
        return on_cpu
