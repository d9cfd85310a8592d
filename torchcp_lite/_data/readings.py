"""Which entries of a loader's batch are the model's inputs, and which is the target."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._inputs.boxes import holds_boxes
from .._inputs.containers import entries_of, is_image_list, name_of, named_tensors, outline
from .batches import TARGET_KEYS, Batch, is_id, is_numeric
from .signature import Inputs

#: Beside an image, and for want of any of those, a mask is the target.
_IMAGE_KEYS, _MASK_KEYS = {"image", "images", "img", "pixel_values"}, ("mask", "masks")
#: The ways to unpack a batch, in groups of equal standing. A later group is a last resort.
BatchCandidates = list[list[Batch]]
_RULE_KEYS = ("groups", "weights")


def may_hide_labels(batch: Batch) -> bool:
    """Tell whether numbers other than IDs are left aside, or reach the model in a whole batch."""
    aside = {re.findall(r"\w+", name)[-1]: value for name, value in batch.unused_fields.items()}
    if _count_data(aside) > 0:
        return True
    is_whole = batch.input_names == ("batch",) and isinstance(batch.args[0], Mapping)
    return is_whole and _count_data(batch.args[0]) > 1


def _count_data(entries: Mapping[Any, Any]) -> int:
    return sum(is_numeric(value) and not is_id(key, value) for key, value in entries.items())


def counts_rows(value: Any) -> bool:
    """Whether it is 16 or more integers, each one above the last."""
    is_vector = isinstance(value, Tensor) and value.ndim == 1 and len(value) >= 16
    return is_vector and value.dtype == torch.long and bool((value.diff() == 1).all())


class UnreadableError(ValueError):
    """Why a batch has no reading."""


class NoTargetError(UnreadableError):
    """A batch without labels: no use for fitting, and left out of metrics."""


def readings(
    given: Any, inputs: Inputs, *, labelled: bool, from_batch_fn: bool, first: bool = True
) -> BatchCandidates:
    """All that fit the signature, of a loader's batch or of what ``batch_fn`` made of it."""
    fields = getattr(given, "_fields", ())
    if isinstance(given, Tensor | np.ndarray | PackedSequence):
        groups = [[Batch((given,), {}, input_names=("batch",))]]
    elif isinstance(given, list | tuple) and (
        len(fields) < 3 or not set(fields) & set(TARGET_KEYS)
    ):
        groups = _by_position(given, inputs, labelled)
    elif (entries := given._asdict() if fields else entries_of(given)) is not None:
        groups = _by_name(given, entries, inputs, from_batch_fn, labelled)
    else:
        source = f"batch_fn gave {outline(given)}, which is" if from_batch_fn else "it is"
        raise UnreadableError(f"{source} neither (inputs, target) nor a mapping")
    everything = [batch for group in groups for batch in group]
    if labelled and everything and all(batch.target is None for batch in everything):
        raise NoTargetError("it has no target, and calibration needs labelled samples")
    fitting = [[b for b in group if inputs.accept(b.args, b.kwargs)] for group in groups]
    named = isinstance(given, Mapping) and "labels" in given and not from_batch_fn
    if named or (from_batch_fn and not any(fitting)):
        _refuse_required_labels(inputs)
    if not any(fitting):
        raise UnreadableError(f"its entries do not fit the model's {inputs.signature}")
    for batch in everything if labelled else ():
        if first:  # a look at the values waits for the device
            _refuse_row_numbers(batch)
        _check_target(batch)
    return list(filter(None, fitting))


def _refuse_required_labels(inputs: Inputs) -> None:
    """No ``batch_fn`` is the remedy: logits that the labels steer would void the guarantee."""
    if "labels" in inputs.required:
        names = ", ".join(name for name in inputs.required if name != "labels")
        raise ValueError(
            f"The model's {inputs.signature} requires labels, which new samples will not have. "
            "Give that argument the default None, or pass an output_fn that gets the logits "
            f"without them, as output_fn(model, {names})."
        )


def _is_mask(value: Any) -> bool:
    """Whether each row is ones with zeros at one end, as an attention mask is."""
    if not isinstance(value, Tensor) or value.ndim != 2 or ((value != 0) & (value != 1)).any():
        return False
    return bool((value.any(dim=1) & (value.long().diff().abs().sum(dim=1) <= 1)).all())


def _refuse_row_numbers(batch: Batch) -> None:
    if counts_rows(batch.target) and any(
        is_numeric(v) and not counts_rows(v) for v in batch.unused_fields.values()
    ):
        raise UnreadableError(
            f"{batch.target_name} counts up, as sample numbers do and targets do not"
        )


def _check_target(batch: Batch) -> None:
    target = batch.target
    rows = [
        len(tensor) for _, tensor in named_tensors((batch.args, batch.kwargs), "") if tensor.ndim
    ]
    several = isinstance(target, Mapping)
    if several and "boxes" in target:
        raise UnreadableError(
            "its boxes were stacked into one dict; for object detection, keep a dict for each "
            "image, with collate_fn=lambda samples: tuple(zip(*samples))"
        )
    if isinstance(target, list | tuple) and target:
        columns = getattr(target[0], "ndim", 0) > 0 and bool(rows) and len(target) not in rows
        several = columns or (target[-1] is None and getattr(target[0], "ndim", 0) > 0)
    if several:
        raise UnreadableError(f"its target {outline(target)} is several things")


def _calls(value: Any, name: str) -> Iterator[Batch]:
    """One entry as all the inputs: spread out if it is a container, and then whole."""
    if isinstance(value, Mapping):
        yield Batch((), dict(value), input_names=tuple(f"{name}[{key!r}]" for key in value))
    elif isinstance(value, list | tuple) and not any(isinstance(item, str) for item in value):
        yield Batch(tuple(value), {}, input_names=tuple(f"{name}[{i}]" for i in range(len(value))))
    yield Batch((value,), {}, input_names=(name,))


def _by_position(given: Any, inputs: Inputs, labelled: bool) -> BatchCandidates:
    """The inputs come first, the target next, and the rest is left aside."""
    names = [f"batch[{place}]" for place in range(len(given))]

    def with_rest(batch: Batch, count: int) -> Batch:
        if count == len(given):
            return batch
        unused = dict(zip(names[count + 1 :], given[count + 1 :], strict=True))
        return batch._replace(target=given[count], target_name=names[count], unused_fields=unused)

    if not given:
        return []
    calls = list(_calls(given[0], names[0]))
    if is_image_list(given[0]) and any(map(holds_boxes, given)):  # one input, however many images
        calls = calls[-1:]
    first = [with_rest(call, 1) for call in calls if inputs.accept(call.args, call.kwargs)]
    counts = range(2, int(min(inputs.most, len(given) - labelled)) + 1)
    flat = [
        with_rest(Batch(tuple(given[:count]), {}, input_names=tuple(names[:count])), count)
        for count in counts
        if not (first and first[0].input_names != (names[0],))  # it was spread already
    ]
    usual = [*first[:1], *flat]
    if labelled and len(given) > 2:
        usual = [batch for batch in usual if inputs.may_be_target(batch.target)] or usual
    if labelled and len(usual) == 2 and inputs.positional[1:2] == ["attention_mask"]:
        # A mask would also pass for the labels of tokens.
        usual = usual[1:] if _is_mask(given[1]) and not _is_mask(usual[1].target) else usual
    whole = with_rest(Batch((given,), {}, input_names=("batch",)), 1)._replace(unused_fields={})
    return [usual, first[1:], [whole]]


def _node_selection(entries: dict[Any, Any], target: Any) -> str | None:
    """Name the entry by which a graph's training nodes, or a sampler's seed nodes, are known."""
    nodes = getattr(target, "shape", ())[:1]
    if nodes and getattr(entries.get("train_mask"), "shape", ())[:1] == nodes:
        return "train_mask"
    seeds = entries.get("batch_size") if "edge_index" in entries else None
    return "batch_size" if nodes and isinstance(seeds, int) and seeds < nodes[0] else None


def _by_name(
    given: Any, entries: dict[Any, Any], inputs: Inputs, from_batch_fn: bool, labelled: bool
) -> BatchCandidates:
    """Entries go to the arguments of their name, and one left over to one that is missing."""
    names = {key: name_of(key, given, "batch") for key in entries}
    targets = [key for key in TARGET_KEYS if key in entries]
    if labelled and not targets and len(inputs.required) < 2 and entries.keys() & _IMAGE_KEYS:
        targets = [key for key in _MASK_KEYS if key in entries and key not in inputs.names]
    if len(targets) > 1:
        raise UnreadableError(f"both {targets[0]!r} and {targets[1]!r} may be the target")
    if not from_batch_fn and "inputs" not in entries:
        if "weights" in entries:
            raise UnreadableError("its 'weights' may be for the loss, or for covariate shift")
        if "groups" in entries and "groups" in inputs.names:
            raise UnreadableError("its 'groups' may be for the model, or for a guarantee in each")
    if targets and not from_batch_fn and (key := _node_selection(entries, entries[targets[0]])):
        raise UnreadableError(
            f"its {key!r} says that only some of its nodes count. Pick their targets in a "
            "batch_fn, and their outputs in an output_fn"
        )
    parts = {key: entries.pop(key) for key in _RULE_KEYS if key in entries}
    if targets:
        parts |= {"target": entries.pop(targets[0]), "target_name": names[targets[0]]}
    if list(entries) == ["inputs"]:
        return [[call._replace(**parts)] for call in _calls(entries["inputs"], names["inputs"])]
    if from_batch_fn and "inputs" in entries:  # a misspelt "groups" must not pass
        raise UnreadableError(f"batch_fn gave the unknown keys {sorted(set(entries) - {'inputs'})}")

    def reading(keys: list[Any], first: Any = None) -> Batch:
        """With ``keys`` by name, and the entry ``first`` for the argument that has none."""
        args: tuple[Any, ...] = ()
        kwargs = {key: entries[key] for key in keys}
        used = keys if first is None else [first, *keys]
        if first is not None and missing[0] not in (*inputs.positional[:1], ""):
            kwargs[missing[0]] = entries[first]
        elif first is not None:
            args = (entries[first],)
        unused = {names[key]: value for key, value in entries.items() if key not in used}
        return Batch(
            args, kwargs, input_names=tuple(names[k] for k in used), unused_fields=unused, **parts
        )

    data = [key for key, value in entries.items() if not is_id(key, value)]
    numeric = [key for key in data if is_numeric(entries[key])]
    named = [key for key in entries if key in inputs.names]
    missing = [name for name in inputs.required if name not in entries]
    missing = missing or ([] if named else [*inputs.names, ""][:1])
    left = [key for key in (numeric or data or entries) if key not in named]
    whole = [Batch((entries if from_batch_fn else given,), {}, input_names=("batch",), **parts)]
    one_missing = [reading(named, key) for key in left] if len(missing) == 1 else []
    by_name = [key for key in entries if key in named or (inputs.any_keyword and key in numeric)]
    groups = [[reading(list(entries))], [reading(by_name)] if by_name else []]
    prefers_whole = from_batch_fn or not isinstance(given, Mapping)
    return [*groups, *([whole, one_missing] if prefers_whole else [one_missing, whole])]
