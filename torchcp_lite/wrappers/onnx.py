"""An ONNX file that a runtime can serve on its own: named outputs, dynamic sizes, metadata."""

import functools
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._errors import inform
from .._inputs.containers import map_movable, named_tensors
from .._storage.files import Path, write_file
from .._torch.modes import eval_mode
from ..conformal.split.grouping import GroupPlaces

#: An axis of the inputs, by its place and its size in the example. Inputs that share both, such as
#: tokens and their mask, change together.
_Axis = tuple[int, int]
#: Inputs of another size, and the wrapper's first output for them.
_Trial = tuple[tuple[Tensor, ...], Tensor]
_TOLERANCE = 5e-3  # of the largest output; TF32 and float16 stay within it


class _TensorsOnly(nn.Module):
    """Takes the tensors of one call in a row, and keeps the rest of it as constants."""

    def __init__(self, wrapper: nn.Module, call: Any, named_groups: bool) -> None:
        super().__init__()
        self.wrapper, self._call, self._named_groups = wrapper, call, named_groups

    def result(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """Call the wrapper with these in place of the example's tensors."""
        remaining = iter(tensors)
        args, kwargs = _map_tensors(self._call, lambda _: next(remaining))
        if self._named_groups:
            kwargs["groups"] = GroupPlaces(kwargs["groups"])
        return _named(self.wrapper(*args, **kwargs))

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(self.result(tensors).values())


def _map_tensors(call: Any, function: Any) -> Any:
    def convert(value: Any) -> Any:  # a BatchEncoding has .to of its own
        if isinstance(value, Mapping):
            return cast("Any", type(value))(_map_tensors(dict(value), function))
        return function(value) if isinstance(value, Tensor) else value

    return map_movable(call, convert)


def _named(answer: Any) -> dict[str, Tensor]:
    return answer if isinstance(answer, dict) else {"logits": answer}


def _input_names(names: list[str], args: Any, kwargs: Any, taken: set[str]) -> list[str]:
    """The model's own names; a tensor within a container is called by its key."""
    names = [*names, *(f"input_{place}" for place in range(len(names), len(args)))]
    found = []
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        for path, _ in named_tensors(value, name):
            path = path.replace("[", ".").translate(dict.fromkeys(map(ord, "]'")))
            found.append(f"{path}_in" if path in taken else path)
    return found


def _other_sizes(
    module: _TensorsOnly, tensors: tuple[Tensor, ...], batch: int, known: set[_Axis]
) -> dict[_Axis, list[_Trial]]:
    """Find the axes along which the model takes other sizes, and what it then gives."""
    few = [t[:2] if t.shape[:1] == (batch,) else t for t in tensors]
    batched = [t for t in tensors if t.shape[:1] == (batch,)]
    axes = {(i, n) for t in batched for i, n in enumerate(t.shape) if i and n > 1} - known
    trials: dict[_Axis, list[_Trial]] = {}
    for place, size in sorted(axes):
        # On a GPU, a position past the end of an embedding table would end the process.
        for other in {size - 1, size // 2} | ({2 * size} if batched[0].is_cpu else set()):
            inputs = tuple(
                t.index_select(place, torch.arange(other, device=t.device) % size)
                if whole.shape[:1] == (batch,) and t.shape[place : place + 1] == (size,)
                else t
                for t, whole in zip(few, tensors, strict=True)
            )
            with suppress(Exception):  # the model's own way to refuse that size
                output = module(tuple(map(torch.clone, inputs)))[0]
                trials.setdefault((place, size), []).append((inputs, output))
    if trials and importlib.util.find_spec("onnxruntime") is None:
        inform("Without onnxruntime no other size can be checked, so only the batch is dynamic.")
        return {}
    return trials


def _agrees(program: Any, inputs: tuple[Tensor, ...], output: Tensor) -> bool:
    """Run the graph at another size. It may hold what was true only of the example's, unchecked."""
    with suppress(Exception):
        found = program(*(t.cpu() for t in inputs))[0].double()
        expected = output.cpu().double()
        spread = float(expected.nan_to_num(0, 0, 0).abs().max())
        close = torch.isclose(found, expected, rtol=0, atol=_TOLERANCE * spread, equal_nan=True)
        return found.shape == expected.shape and bool(close.all())
    return False


def write_onnx(
    wrapper: nn.Module,
    path: Path,
    call: tuple[tuple[Any, ...], dict[str, Any]],
    positional: list[str],
    metadata: dict[str, Any],
    any_length: bool,
) -> None:
    """Export one ``call`` of a wrapper. ``positional`` has the names of the model's arguments."""
    call = map_movable(call, lambda value: value)  # NumPy arrays become tensors
    rows = next((len(t) for _, t in named_tensors(call, "") if t.ndim), 0)
    if not rows:
        raise ValueError(
            "to_onnx got no samples; pass an example of the model's inputs after the path."
        )
    if rows == 1:  # torch would take that size for a constant
        call = _map_tensors(call, lambda t: torch.cat([t, t]) if t.shape[:1] == (1,) else t)
    call = _map_tensors(call, torch.clone)  # and one tensor that is passed twice for one input
    tensors = tuple(tensor for _, tensor in named_tensors(call, ""))
    module, batch = _TensorsOnly(wrapper, call, "groups" in metadata), max(rows, 2)

    def export(axes: Container[_Axis]) -> Any:
        shapes = [
            {0: "batch"}
            | {i: torch.export.Dim.AUTO for i, n in enumerate(t.shape) if (i, n) in axes}
            if t.shape[:1] == (batch,)
            else None
            for t in tensors
        ]
        return torch.onnx.export(
            module,
            (tensors,),
            input_names=names,
            output_names=outputs,
            dynamic_shapes=(tuple(shapes),),
            dynamo=True,
            verbose=False,
        )

    with eval_mode(module), torch.no_grad():
        outputs = list(module.result(tensors))
        names = _input_names(positional, call[0], call[1], set(outputs))
        lengths = {(1, t.shape[1]) for t in tensors if any_length and t.ndim > 1}
        trials = _other_sizes(module, tensors, batch, lengths)
        try:
            program = export({*lengths, *trials})
            right = {axis for axis, own in trials.items() if all(_agrees(program, *t) for t in own)}
        except torch.onnx.OnnxExporterError:
            if not trials:
                raise
            right = set()
        if wrong := sorted(trials.keys() - right):
            inform(
                f"The input's axes {[place for place, _ in wrong]} keep the example's size: at "
                "another the graph would not follow the model, as with adaptive pooling or a "
                "branch on a size. To choose the axes yourself, call torch.onnx.export."
            )
            program = export(lengths | right)
    for value, name in zip(program.model.graph.inputs, names, strict=True):
        value.name = name  # torch 2.9 renames an input that is an output too
    known = {key: json.dumps(value) for key, value in metadata.items() if value is not None}
    program.model.metadata_props.update(known)
    name = os.path.basename(path)
    with tempfile.TemporaryDirectory() as folder:
        program.save(os.path.join(folder, name))  # past 2 GB the weights go into a second file
        for part in sorted(os.listdir(folder), reverse=True):
            with open(os.path.join(folder, part), "rb") as made:
                target = os.fspath(path).removesuffix(name) + part
                write_file(target, functools.partial(shutil.copyfileobj, made))
