"""Choosing among the readings of a batch, and keeping to that choice."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._inputs.containers import is_image_list, outline
from .batches import BATCH_FN_ADVICE, Batch, BatchFn, is_id, is_numeric
from .readings import BatchCandidates, UnreadableError, readings
from .signature import Inputs

#: Gives the model's output for a reading, and raises if that or the target is of no use.
Trial = Callable[[Batch], Tensor]


class Unpacker:
    """Reads batches for a model whose call has ``signature``, all in the way that the first was."""

    def __init__(
        self,
        signature: inspect.Signature | None,
        batch_fn: BatchFn | None,
        class_names: list[str] | None = None,
    ) -> None:
        if batch_fn is not None and not callable(batch_fn):
            raise TypeError(f"batch_fn must be a function of one batch, got {batch_fn!r}.")
        self.inputs, self.batch_fn = Inputs(signature, class_names), batch_fn
        #: The ``input_names`` of the reading in use.
        self.choice: tuple[str, ...] = ()
        #: Which of those inputs it passes by keyword, since two readings may differ only in that.
        self._keywords: set[str] | None = None

    def readings(self, raw: Any, *, labelled: bool) -> BatchCandidates:
        """The readings still in question: one, once a batch of this form has been read."""
        given = raw if self.batch_fn is None else self.batch_fn(raw)
        try:
            own = self.batch_fn is not None
            found = readings(
                given, self.inputs, labelled=labelled, from_batch_fn=own, first=not self.choice
            )
        except UnreadableError as reason:
            raise type(reason)(_cannot_read(raw, str(reason))) from None
        known = [batch for group in found for batch in group if batch.input_names == self.choice]
        known = [batch for batch in known if set(batch.kwargs) == self._keywords] or known
        if not labelled and not known and len(found[0]) > 1:
            # Without labels the target's place may hold an input, so take as many as at the fit.
            count = len(self.choice) or 1
            alike = [batch for batch in found[0] if len(batch.input_names) == count]
            found[0] = alike or found[0]
        images_alone = found[-1:] if is_image_list(given) and not labelled else []
        if self._keywords is not None:
            known = known[:1]
        return [*([batch] for batch in known), *images_alone] if known else found

    def choose(self, raw: Any, found: BatchCandidates, trial: Trial, check: Trial) -> Batch:
        """The one reading that works. ``check`` is a stricter ``trial``, to decide among equals."""
        failures: list[Exception] = []
        for group in found:
            working = []
            for batch in group:
                try:
                    working.append((batch, (trial if len(group) == 1 else check)(batch)))
                except Exception as error:  # the model's own, which may be of any kind
                    failures.append(error)
            if len(working) > 1:
                both = " and ".join(f"({batch.in_words()})" for batch, _ in working[:2])
                raise ValueError(_cannot_read(raw, f"the readings {both} both fit"))
            if working:
                if working[0][0].input_names != self.choice:
                    self._refuse_dropped_input(raw, *working[0], trial)
                self.choice, self._keywords = working[0][0].input_names, set(working[0][0].kwargs)
                return working[0][0]
        if len(found[0]) == 1:
            raise failures[0]
        reason = f"no reading of it works (the first gave: {failures[0]})"
        raise ValueError(_cannot_read(raw, reason)) from failures[0]

    def _refuse_dropped_input(self, raw: Any, batch: Batch, output: Tensor, trial: Trial) -> None:
        """Offer the model what was left aside, for an optional input that it did not get."""
        free = self.inputs.unfilled(batch.args, batch.kwargs)[:1] if self.batch_fn is None else []
        for name, value in batch.unused_fields.items() if free else ():
            key = name.removeprefix("batch").strip("[]'.")
            if is_numeric(value) and not is_id(key, value):
                other = output
                with suppress(Exception):  # then it is no such input
                    other = trial(batch._replace(kwargs={**batch.kwargs, free[0]: value}))
                if other.shape != output.shape or not torch.equal(other, output):
                    reason = f"{name} may be the model's {free[0]}, since it changes the output"
                    raise ValueError(_cannot_read(raw, reason))


def _cannot_read(raw: Any, reason: str) -> str:
    return f"Cannot read the batch {outline(raw)}: {reason}. {BATCH_FN_ADVICE}"
