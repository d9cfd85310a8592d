"""Letting torch's exporters take a wrapper's dynamic shapes as they would the bare model's.

The exporters match the shapes to the signature of ``forward``. For ``forward(*inputs)`` they would
expect the shapes of all the inputs in one tuple, while users give one entry for each input. So
during an export the signature has one parameter for each input of that export's example.
"""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any, TypeVar

from .._running.calls import RULE_ARGUMENTS

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def exportable(forward: _Forward) -> _Forward:
    """Give a wrapper's ``forward`` a signature that follows an export. Calls are not affected."""
    signature = inspect.signature(forward)
    vars(forward)["__signature__"] = _ExportSignature(
        list(signature.parameters.values()), return_annotation=signature.return_annotation
    )
    return forward


class _ExportSignature(Signature):
    def replace(self, **changes: Any) -> Any:
        """Give the signature for the export in progress, or else the ordinary one.

        ``inspect.signature`` calls this method to drop ``self`` from a bound method's signature.
        """
        export = _export_arguments()
        # torch.onnx.export calls its first argument "model", and torch.export.export "mod".
        wrapper = export.get("model", export.get("mod"))
        is_wrapper = hasattr(wrapper, "_input_names")
        if is_wrapper and _needs_each_input(export):
            return _signature_of_example(wrapper, export)
        parameters = changes.get("parameters", list(self.parameters.values()))
        return Signature(parameters, return_annotation=self.return_annotation)


def _export_arguments() -> Mapping[str, Any]:
    """Give the arguments of the outermost ``torch.onnx.export`` or ``torch.export.export``.

    They are read from the call stack. Outside an export, the mapping is empty.
    """
    arguments: Mapping[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "export" and module in ("torch.onnx", "torch.export"):
            arguments = frame.f_locals
        frame = frame.f_back
    return arguments


def _needs_each_input(export: Mapping[str, Any]) -> bool:
    """Tell whether an export matches its shapes or its keywords to the signature's parameters."""
    shapes = export.get("dynamic_shapes")
    has_shapes = isinstance(shapes, dict | tuple | list) and len(shapes) > 0
    return has_shapes or _passes_keywords_by_position(export)


def _passes_keywords_by_position(export: Mapping[str, Any]) -> bool:
    return bool(export.get("dynamic_axes")) or not export.get("dynamo", True)


def _signature_of_example(wrapper: Any, export: Mapping[str, Any]) -> Signature:
    args = export.get("args", ())
    if not isinstance(args, tuple):
        args = (args,)
    kwargs = export.get("kwargs") or {}
    model_names = wrapper._input_names()
    for_the_rule = sorted((set(kwargs) & set(RULE_ARGUMENTS)) - set(model_names))
    if for_the_rule and _passes_keywords_by_position(export):
        raise ValueError(
            f"With dynamic_axes or dynamo=False torch passes {for_the_rule[0]} by position, so to "
            "the model and not to the rule. "
            "Use wrapped.to_onnx(path, x, ...), or dynamic_shapes."
        )
    keywords = [name for name in dict.fromkeys([*model_names, *kwargs]) if name in kwargs]
    names = positional_names(model_names, len(args)) + keywords
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def positional_names(model_names: list[str], n_inputs: int) -> list[str]:
    """Name ``n_inputs`` positional inputs, as in ``["x", "input_1"]`` if the model names only x."""
    numbered = [f"input_{position}" for position in range(len(model_names), n_inputs)]
    return [*model_names, *numbered][:n_inputs]
