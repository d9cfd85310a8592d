"""A wrapper's files: Lightning checkpoints, calibration files and ONNX."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._binding.calibration import CONVERT_HINT, Calibration
from .._binding.checkpoints import change_after_load, pick_record, restore_model
from .._binding.files import file_facts, read_record, write_record
from .._binding.records import ANY_MODEL, Record, has_rule, rebuild_parts, uses_output_fn
from .._errors import StaleCalibrationError, inform
from .._fit.pipeline import Pipeline
from .._inputs.arguments import check_rate
from .._inputs.containers import moved_to
from .._inputs.groups import as_groups
from .._model.loading import submodule_weights
from .._model.network import Model, Network, OutputFn
from .._model.watch import Look
from .._running.calls import call_record
from .._storage.checkpoints import read_checkpoint
from .._torch.modules import device_of
from .._torch.tensors import as_tensor
from ..calibration import Calibrator
from ..conformal import Rule
from ..heads import QuantileHead
from .onnx import write_onnx
from .wrapper import Wrapper

_Self = TypeVar("_Self", bound="WrapperWithFiles")
INPUT_HOOKS = (
    "A batch-transfer hook changed the inputs that the model was calibrated on. A wrapper takes "
    "what forward takes, so apply the hook's work to its inputs when serving, or move that work "
    "into forward."
)


class WrapperWithFiles(Wrapper):
    """Adds the methods that read and write files."""

    @classmethod
    def from_checkpoint(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: nn.Module | None = None,
        *,
        name: str | None = None,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        weights_only: bool = True,
        check_weights: bool = True,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> _Self:
        """Load a wrapper from a Lightning checkpoint, without a Trainer or data.

        Args:
            path: A checkpoint of a run with the callback: a file, a folder of shards, or a URL.
            model: A new module of the trained class. The checkpoint's weights are loaded into it.
                If its ``forward`` only calls one inner network, you may pass a new instance of that
                network instead. None loads the calibration alone, as in ``load_calibration``.
            name: The ``name`` of the callback, if the run had several.
            rule: Needed only if the saved rule uses your own code, such as a loss. Build it again
                and pass it.
            calibrator: Needed only if the saved calibrator is a class of your own.
            head: Needed only if the saved head is a class of your own.
            output_fn: The callback's ``output_fn``, if it had one.
            weights_only: Passed to ``torch.load``. False can run code from the file, so use it only
                if you trust the file.
            check_weights: Whether later calls check the weights, as in the constructor. Loading
                always checks them.
            inverse_transform: Needed only if the saved ``inverse_transform`` was a function of your
                own.
        """
        checkpoint = read_checkpoint(path, weights_only)
        wrapper = cls._from_record(
            pick_record(checkpoint, name, with_rule=cls._has_rule),
            model,
            output_fn,
            check_weights,
            rule=rule,
            calibrator=calibrator,
            head=head,
            inverse_transform=inverse_transform,
        )
        if not isinstance(model, nn.Module):
            return wrapper._ready_for_function_or_none()
        calibration = wrapper._calibration
        if calibration.inner_submodule:  # one submodule made all the trained module's predictions
            saved = checkpoint.get("state_dict", {})
            weights = submodule_weights(saved, calibration.inner_submodule, model)
            if weights:  # the user has passed that submodule alone as the model
                checkpoint = {"state_dict": weights}
                calibration.narrow_to_submodule()
        if calibration.run_record.get("input_hooks"):
            inform(INPUT_HOOKS)
        restore_model(model, checkpoint, calibration)
        return wrapper._ready_to_serve(
            "Pass the trained class in float32 (cast the wrapper afterwards), and with the base "
            "model's weights where the file holds only some."
        )

    def save_calibration(self, path: str | os.PathLike[str], notes: Any = None) -> None:
        """Save the calibration to a small file, with a hash of the weights but not the weights.

        Args:
            path: A file, or a folder in which to write "calibration.pt". A path that does not exist
                becomes a folder, unless it ends in an extension such as ".pt". Any URL that fsspec
                can write also works. An existing file is overwritten only if it is a calibration.
            notes: Any JSON value, such as where the samples came from. It appears as
                ``info["notes"]`` after loading. If you leave it out, a loaded calibration keeps its
                old notes, unless you have refitted it.
        """
        self._require_fitted_parts()
        loaded = self._calibration.record.get("file")
        if notes is None and loaded is not None:
            notes = json.loads(loaded["notes"])
        facts = file_facts(notes)
        record = self._calibration.to_file_record(self.model, check_weights=self.check_weights)
        write_record(path, {**record, "file": facts})

    @classmethod
    def load_calibration(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: Model = None,
        *,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        check_weights: bool = True,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> _Self:
        """Load a saved calibration, and return a wrapper around ``model``.

        - If the calibration was fitted on a module, ``model`` must have the same weights, or you
          get a ``StaleCalibrationError``.
        - If it was fitted on a function or on logged outputs, any model is accepted. If you pass a
          module, later changes to its weights raise that error.
        - If you pass no model, the wrapper takes raw outputs as its inputs, and you can refit it on
          those. It remembers which weights it was for, also when you save it again.

        Args:
            path: The file or folder that you passed to ``save_calibration``.
            model: The model, with the weights that it had during calibration; or None.
            rule: Needed only if the saved rule uses your own code, such as a loss. Build it again
                and pass it.
            calibrator: Needed only if the saved calibrator is a class of your own.
            head: Needed only if the saved head is a class of your own.
            output_fn: The wrapper's ``output_fn``, if it had one and you pass a model.
            check_weights: Whether later calls check the weights, as in the constructor. Loading
                always checks them.
            inverse_transform: Needed only if the saved ``inverse_transform`` was a function of your
                own.
        """
        record = read_record(path)
        if has_rule(record) != cls._has_rule:
            other = "ConformalModel" if has_rule(record) else "CalibratedModel"
            raise ValueError(
                f"{os.fspath(path)} was saved by a {other}; use {other}.load_calibration."
            )
        wrapper = cls._from_record(
            record,
            model,
            output_fn,
            check_weights,
            rule=rule,
            calibrator=calibrator,
            head=head,
            inverse_transform=inverse_transform,
        )
        if not isinstance(model, nn.Module):
            return wrapper._ready_for_function_or_none()
        calibration = wrapper._calibration
        calibration.adopt(Network(model, output_fn))
        # A model that is not the calibrated one may be the submodule that made all its predictions.
        # If it is not that either, _ready_to_serve refuses it.
        if calibration.inner_submodule and change_after_load(model, calibration):
            calibration.narrow_to_submodule()
        return wrapper._ready_to_serve(
            "Load the weights that were saved with it, in their dtype, before this call."
        )

    @classmethod
    def _from_record(
        cls: type[_Self],
        record: Record,
        model: Model,
        output_fn: OutputFn | None,
        check_weights: bool,
        *,
        calibrator: Calibrator | None,
        **conformal_parts: Any,
    ) -> _Self:
        """Build the wrapper that a stored record describes. The model is not checked yet."""
        if not cls._has_rule:
            if any(part is not None for part in conformal_parts.values()):
                inform(
                    f"{cls.__name__} has no rule or head and no inverse_transform, so those have "
                    "no effect. Leave them out."
                )
            conformal_parts = {}
        arguments = rebuild_parts(record, **conformal_parts, calibrator=calibrator, drift=None)
        # The saved use of an output_fn must match this wrapper's, unless there is no model now, or
        # the fit saw only outputs, which a module may need an output_fn to give.
        saw_only_outputs = record["weights"] == ANY_MODEL and not uses_output_fn(record)
        if model is None or (saw_only_outputs and isinstance(model, nn.Module)):
            pipeline = Pipeline(**arguments, uses_output_fn=uses_output_fn(record))
            wrapper = cls._around(model, Calibration(pipeline), output_fn, check_weights)
        else:
            wrapper = cls(model, **arguments, output_fn=output_fn, check_weights=check_weights)
        wrapper._calibration.load_record(record)
        return wrapper

    def _ready_for_function_or_none(self: _Self) -> _Self:
        """Refuse a module's calibration for a function, and give the wrapper in eval mode."""
        self._calibration.refuse_if_stale(self.model, Look.NONE)
        return self.eval()

    def _ready_to_serve(self: _Self, remedy: str) -> _Self:
        """Check that the loaded calibration is for this model, and give the wrapper in eval mode.

        The pipeline is moved to the model's device. ``remedy`` is the advice in a refusal.
        """
        change = change_after_load(self.model, self._calibration)
        if change is not None:
            raise StaleCalibrationError(
                f"The model's {change} are not those that this calibration was made with. "
                f"{remedy} If the weights have changed, calibrate again. {CONVERT_HINT}"
            )
        self.pipeline.to(device_of(self.model))
        with suppress(NotImplementedError):  # a module from torch.export has no modes
            self.eval()
        return self

    def to_onnx(
        self, path: str | os.PathLike[str], /, *example_inputs: Any, **keywords: Any
    ) -> None:
        """Export the model and its calibration as one ONNX file. It needs the ``onnx`` extra.

        The graph's inputs are named after the model's arguments, and its outputs after the result's
        keys. Any ``class_names`` and ``alpha`` are stored in the metadata as JSON.

        The batch size is dynamic. Length, height and width are dynamic too, if the graph agrees
        with the model at half and at twice the example's size. If your model has an ``if`` on sizes
        outside that range, the graph may be wrong there. To choose the dynamic axes yourself, call
        ``torch.onnx.export`` on the wrapper, with ``dynamic_shapes``.

        If the groups have names, the metadata lists them under ``groups``, and the graph's
        ``groups`` input takes indices into that list. Any other index is treated as an unseen
        group.

        Args:
            path: A file or a URL.
            *example_inputs: Example inputs, as you would pass them to the wrapper.
            **keywords: Example keyword arguments. Tensors and ``groups`` become inputs of the
                graph. Other values, such as ``alpha``, become constants.
        """
        if self.model is not None and not self._has_module:
            raise TypeError(
                "to_onnx cannot export a function. Load this calibration onto the nn.Module; or "
                "without a model, for a graph that takes the model's outputs."
            )
        rule = self.pipeline.rule
        if rule is not None:
            rule._check_exportable()
        calibration = self._calibration_in_use()
        calibration.refuse_if_stale(self.model, calibration.look_for_writing(self.check_weights))
        if self._has_module:
            args, kwargs = self._read_call(example_inputs, {})
        else:
            args, kwargs = moved_to((example_inputs, {}), None)  # arrays become tensors
        kwargs |= keywords

        metadata: dict[str, Any] = {"class_names": self.class_names}
        if rule is not None:
            metadata["alpha"] = rule.alpha
            model_takes_alpha = "alpha" in call_record(self.pipeline).get("model_arguments", {})
            if kwargs.get("alpha") is not None and not model_takes_alpha:
                kwargs["alpha"] = check_rate(kwargs["alpha"], "alpha")
                metadata["alpha"] = kwargs["alpha"]
        group_names = [name for name in getattr(rule, "groups", ()) if isinstance(name, str)]
        if group_names and kwargs.get("groups") is not None:
            metadata["groups"] = group_names
            kwargs["groups"] = _group_indices(kwargs["groups"], group_names)
        for name in ("groups", "weights", "u"):  # a list would be fixed in the graph
            if not isinstance(kwargs.get(name), Tensor | float | int | None):
                kwargs[name] = as_tensor(kwargs[name], name)
        are_tokens = self.pipeline.class_axis == -1
        write_onnx(self, path, (args, kwargs), self._input_names(), metadata, are_tokens=are_tokens)


def _group_indices(groups: Any, names: list[str]) -> Tensor:
    """Give each group's index among the names, or -1. A tensor holds such indices already."""
    if isinstance(groups, Tensor):
        return groups
    indices = {name: index for index, name in enumerate(names)}
    return torch.tensor([indices.get(name, -1) for name in as_groups(groups, len(groups))])
