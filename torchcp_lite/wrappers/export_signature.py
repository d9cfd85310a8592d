"""Letting torch's exporters take a wrapper's dynamic shapes as they would the bare network's.

They match shapes to ``forward``'s signature. For ``forward(*inputs)`` they expect those of all the
inputs in one tuple, which existing programs pass, while ``dynamic_axes`` and every example give one
entry for each input. No fixed signature takes both, so it follows the export call in progress.
"""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any, TypeVar

from .._running.reader import RULE_ARGUMENTS

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def exportable(forward: _Forward) -> _Forward:
    """For a wrapper's ``forward``. Calls of it are not affected."""
    own = inspect.signature(forward)
    vars(forward)["__signature__"] = _ExportSignature(
        list(own.parameters.values()), return_annotation=own.return_annotation
    )
    return forward


class _ExportSignature(Signature):
    def replace(self, **changes: Any) -> Any:
        """``inspect`` calls this to drop ``self``."""
        call = _export_call()
        model: Any = call.get("model", call.get("mod"))
        args, kwargs = call.get("args", ()), call.get("kwargs") or {}
        args = args if isinstance(args, tuple) else (args,)
        if not hasattr(model, "_input_names") or not _is_flat(call, args):
            return Signature(
                changes.get("parameters", list(self.parameters.values())),
                return_annotation=self.return_annotation,
            )
        names = model._input_names()
        if (call.get("dynamic_axes") or not call.get("dynamo", True)) and (
            own := sorted(set(kwargs) & set(RULE_ARGUMENTS) - set(names))
        ):
            raise ValueError(
                f"With dynamic_axes or dynamo=False torch passes {own[0]} by position, so to the "
                "model and not to the rule. "
                "Use wrapped.to_onnx(path, x, ...), or dynamic_shapes."
            )
        places = [*names, *(f"input_{place}" for place in range(len(names), len(args)))][
            : len(args)
        ]
        later = [name for name in dict.fromkeys([*names, *kwargs]) if name in kwargs]
        return Signature([Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in places + later])


def _export_call() -> Mapping[str, Any]:
    """The arguments of the outermost ``torch.onnx.export`` or ``torch.export.export`` above."""
    found: Mapping[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "export" and module in ("torch.onnx", "torch.export"):
            found = frame.f_locals
        frame = frame.f_back
    return found


def _is_flat(call: Mapping[str, Any], args: tuple[Any, ...]) -> bool:
    """Whether the shapes have an entry for each input, and not one for all of them."""
    if not call.get("dynamo", True):  # the older exporter would pass our keywords by position
        return True
    shapes = call.get("dynamic_shapes")
    if isinstance(shapes, dict):
        if "inputs" not in shapes:
            return bool(shapes) and "model_kwargs" not in shapes
        shapes = [shapes["inputs"]]
    if not isinstance(shapes, tuple | list):
        return bool(call.get("dynamic_axes"))
    if not (args and shapes):
        return False
    if shapes[0] is None:
        return len(args) > 1 and len(shapes) == len(args) + len(call.get("kwargs") or {})
    one_each = isinstance(shapes[0], tuple | list) and len(shapes[0]) == len(args)
    return not (one_each and all(isinstance(s, dict | tuple | list | None) for s in shapes[0]))
