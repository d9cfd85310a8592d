"""A fitted wrapper to and from files: checkpoints, calibration files and ONNX."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn

from .._core.checks import check_rate
from .._core.errors import NotFittedError, StaleCalibrationError, inform
from .._core.modules import device_of
from .._engine.binding import Binding
from .._engine.checkpoints import read_checkpoint, restore_model
from .._engine.files import Path, locate, read_file, write_file
from .._engine.fingerprint import identify
from .._engine.inner import describe_inner, inner_in, inner_weights, rebase
from .._engine.network import OutputFn
from .._engine.records import (
    Record,
    has_rule,
    identity_in,
    load_record,
    make_record,
    pick_record,
    rebuild_parts,
)
from ..calibration import Calibrator
from ..conformal import Rule
from ..heads import QuantileHead
from .onnx import write_onnx
from .wrapper import Wrapper

_Self = TypeVar("_Self", bound="ShippedWrapper")
_FILE_NAME = "calibration.pt"
# Other endings may be part of a model's name, as in "Qwen2.5-7B" or "whisper-tiny.en".
_FILE_ENDING = re.compile(r"[^/]\.(pt|gz|[a-z]{3,})$", re.IGNORECASE)


class ShippedWrapper(Wrapper):
    """Adds the ways out of a training run, and into a server."""

    @classmethod
    def _unbound(
        cls: type[_Self], record: Record, model: nn.Module, given: dict[str, Any], **options: Any
    ) -> _Self:
        if not cls._has_rule and any(v is not None for k, v in given.items() if k != "calibrator"):
            inform(
                f"{cls.__name__} has no rule or head and no inverse_transform, so those have no "
                f"effect. Leave them out."
            )
        given = given if cls._has_rule else {"calibrator": given["calibrator"]}
        wrapper = cls(model, **rebuild_parts(record, **given, drift=None), **options)
        load_record(wrapper.pipeline, record)
        return wrapper

    def _bind_record(self, record: Record, *, inner: bool) -> Binding:
        self.inner = inner_in(record).get("name")
        if inner:
            rebase(self.pipeline, self.inner or "")
            self.inner = None
        self._binding = Binding(self.pipeline, identity_in(inner_in(record) if inner else record))
        return self._binding

    @classmethod
    def from_checkpoint(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: nn.Module,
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
        """Rebuild the predictor from a Lightning checkpoint, with no Trainer and no data.

        Args:
            path: A checkpoint of a run with the callback: a file, a folder of shards, or a URL.
            model: A module of the trained class. The checkpoint's weights are loaded into it. Where
                that only hands its inputs on to one submodule, a network like that one will do.
            name: Which callback's calibration, if there were several.
            rule: Only if it holds code of your own, such as a loss: a fresh one like the saved.
            calibrator: Likewise.
            head: Likewise.
            output_fn: Needed if the callback had one.
            weights_only: Passed to ``torch.load``. False runs code from the file.
            check_weights: As for the wrapper. The weights are checked once here in any case.
            inverse_transform: Needed if the callback had a function of your own.
        """
        checkpoint = read_checkpoint(path, weights_only)
        record = pick_record(checkpoint, name, cls._has_rule)
        given = {
            "rule": rule,
            "calibrator": calibrator,
            "head": head,
            "inverse_transform": inverse_transform,
        }
        wrapper = cls._unbound(
            record, model, given, output_fn=output_fn, check_weights=check_weights
        )
        inner = inner_in(record).get("name")
        weights = inner and inner_weights(checkpoint.get("state_dict", {}), inner, model)
        watch = wrapper._bind_record(record, inner=bool(weights)).watch
        restore_model(
            model,
            {"state_dict": weights} if weights else checkpoint,
            lambda: not watch.difference(model),
            with_hook=record.get("run", {}).get("load_hook", False),
        )
        if difference := watch.difference(model):
            raise StaleCalibrationError(
                f"Once loaded, the model's {difference} are not those that this calibration was "
                "made with. Pass the trained class in float32 (cast the wrapper afterwards), and "
                "with the base model's weights where the file holds only some. If the file's "
                "weights were changed, calibrate again."
            )
        wrapper.pipeline.to(device_of(model))
        return wrapper.eval()

    def save_calibration(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and a fingerprint of the weights, but not the weights, to a small file.

        Args:
            path: A file such as "calibration.pt", or a folder, which gets a file of that name and
                is made if need be. Either may be a URL.
        """
        binding = self._bound()
        if binding is not None:
            binding.require(self.model, look=True)
        elif any(part.learns and not part.fitted for part in self.pipeline.parts()):
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        # A rule that adapts follows its model, so its file is for the weights as they are now.
        identity = (
            identify(self.model) if binding is None or self.pipeline.adapts else binding.saved()
        )
        record = make_record(self.pipeline, identity)
        if name := self.inner or self.pipeline.fit_metadata.get("submodule"):
            record["inner"] = describe_inner(self.model, name, identity, self.pipeline)
        _refuse_other_file(target := _calibration_file(path))
        write_file(target, lambda file: torch.save(record, file))

    @classmethod
    def load_calibration(
        cls: type[_Self],
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        rule: Rule | None = None,
        calibrator: Calibrator | None = None,
        head: QuantileHead | None = None,
        output_fn: OutputFn | None = None,
        check_weights: bool = True,
        inverse_transform: Callable[..., Any] | None = None,
    ) -> _Self:
        """Rebuild the predictor around a model that already has the calibrated weights.

        ``path`` is what :meth:`save_calibration` was given; the rest is as for
        :meth:`from_checkpoint`. Other weights raise ``StaleCalibrationError``.
        """
        record = _read_calibration(_calibration_file(path), cls._has_rule)
        given = {
            "rule": rule,
            "calibrator": calibrator,
            "head": head,
            "inverse_transform": inverse_transform,
        }
        wrapper = cls._unbound(
            record, model, given, output_fn=output_fn, check_weights=check_weights
        )
        difference = wrapper._bind_record(record, inner=False).watch.difference(model)
        if difference and inner_in(record):
            difference = (
                wrapper._bind_record(record, inner=True).watch.difference(model) and difference
            )
        if difference:
            raise StaleCalibrationError(
                f"The model's {difference} are not those that this calibration was made with. Load "
                "the weights that were saved with it, in their dtype and under their names, before "
                "this call; if they have changed, calibrate again."
            )
        wrapper.pipeline.to(device_of(model))
        return wrapper.eval()

    def to_onnx(
        self, path: str | os.PathLike[str], /, *example_inputs: Any, **keywords: Any
    ) -> None:
        """Export to ONNX, with a dynamic batch, and ``class_names`` and ``alpha`` as JSON metadata.

        The outputs are named as the answer's keys, and the inputs as the model's arguments. With
        ``class_axis=-1`` the length is dynamic too. It needs the ``onnx`` extra.

        Args:
            path: A file or a URL.
            example_inputs: As for a call.
            keywords: Likewise. Tensors, such as ``u`` and ``groups``, become inputs; other values,
                such as ``alpha``, are fixed.
        """
        rule, alpha = self.pipeline.rule, None
        if rule is not None:
            alpha = rule.alpha
            own = "alpha" not in self.pipeline.fit_metadata.get("model_arguments", {})
            if own and keywords.get("alpha") is not None:
                alpha = keywords["alpha"] = check_rate(keywords["alpha"], "alpha")
        metadata = {"class_names": self.class_names, "alpha": alpha}
        tokens = self.pipeline.class_axis == -1
        write_onnx(self, path, (example_inputs, keywords), self.input_names(), metadata, tokens)


def _calibration_file(path: Path) -> Path:
    (files, name), text = locate(path), os.fspath(path)
    named_as_file = _FILE_ENDING.search(text)
    is_file = not files.isdir(name) if named_as_file else files.isfile(name)
    return path if is_file else f"{text.rstrip('/')}/{_FILE_NAME}"


def _refuse_other_file(path: Path) -> None:
    files, name = locate(path)
    if not (files.isfile(name) and files.size(name)):
        return
    with suppress(ValueError):
        if isinstance(found := read_file(path, weights_only=True), Mapping) and "format" in found:
            return
    raise FileExistsError(
        f"{os.fspath(path)} exists and is no calibration file, so it would be lost. Give another "
        "name or a folder, or delete it first."
    )


def _read_calibration(path: Path, conformal: bool) -> Record:
    record = read_file(path, weights_only=True)
    if not isinstance(record, Mapping) or "format" not in record:
        raise ValueError(
            f"{os.fspath(path)} was not written by save_calibration. For a Lightning checkpoint "
            "use from_checkpoint, and for a wrapper's state dict, load_state_dict."
        )
    if has_rule(dict(record)) != conformal:
        other = "CalibratedModel" if conformal else "ConformalModel"
        raise ValueError(f"{os.fspath(path)} was saved by a {other}; use {other}.load_calibration.")
    return dict(record)
