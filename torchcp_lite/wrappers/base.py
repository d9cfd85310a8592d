"""What both wrappers do: fit, keep to their weights, and load from a checkpoint."""

import os
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import check_instance
from .._core.errors import StaleCalibrationError
from .._core.networks import WeightWatch, device_of, fingerprint
from .._core.state import Part
from .._core.tensors import is_tracing
from ..calibration import Calibrator
from ..conformal import AdaptiveConformal, Rule
from ..heads import QuantileHead
from .batches import BatchFn
from .fitting import MAX_VALUES, FitOptions, fit_pipeline
from .loaders import Loader
from .network import Network, OutputFn, Ran
from .pipeline import Pipeline
from .reader import Reader
from .records import load_weights, pick_record, rebuild_parts

_Self = TypeVar("_Self", bound="Wrapper")


class Wrapper(Part):
    """A model and a pipeline, and a watch on the weights that the pipeline was fitted to."""

    _has_rule: ClassVar[bool]

    def __init__(self, model: nn.Module, pipeline: Pipeline, output_fn: OutputFn | None) -> None:
        super().__init__()
        check_instance(model, "model", nn.Module, "your trained network")
        if output_fn is not None and not callable(output_fn):
            raise TypeError(f"output_fn must be a function of (model, *inputs), got {output_fn!r}.")
        # The pipeline comes first, so that a state which it refuses leaves the weights alone.
        self.pipeline, self.model, self.output_fn = pipeline, model, output_fn
        self._watch: WeightWatch | None = None
        self.register_load_state_dict_post_hook(_watch_after_load)  # type: ignore[no-untyped-call]

    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def fitted(self) -> bool:
        return self.pipeline.fitted

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, if there is one."""
        return self.pipeline.calibrator

    def fit(
        self: _Self,
        loader: Loader,
        *,
        batch_fn: BatchFn | None = None,
        head_loader: Loader | None = None,
        learn_share: float | None = None,
        max_values: int = MAX_VALUES,
        progress: bool = True,
    ) -> _Self:
        """Calibrate on rows that the model has never learnt from. The model is left as it was.

        Args:
            loader: An iterable of batches: ``(x, y)``, or mappings in the Hugging Face manner.
            batch_fn: For other batches: returns ``(inputs, target)``, or a mapping with those keys
                and optionally ``groups`` and ``weights``.
            head_loader: Rows for the head to learn from, such as the training data.
            learn_share: With a rule, the share of rows that goes to a calibrator or head (0.5 by
                default), or to a score that tunes itself (0.25). The others set the threshold.
            max_values: The most logits or features held for whatever learns. Past it, that is a
                uniform sample of the rows, and a second pass scores the others.
            progress: Show a progress bar.
        """
        reader = Reader(Network(self.model, self.output_fn), batch_fn, progress)
        fit_pipeline(
            self.pipeline, reader, loader, head_loader, FitOptions(learn_share, max_values)
        )
        self.bind_weights()
        return self

    def bind_weights(self, digest: str | None = None) -> None:
        """Tie the fit to the model's present weights, and move it to their device."""
        self.facts = {}
        self._watch = WeightWatch(self.model, digest) if self.fitted else None
        self.pipeline.to(device_of(self.model))

    @property
    def stale(self) -> bool:
        """Whether the weights have changed since the fit."""
        if isinstance(self.pipeline.rule, AdaptiveConformal):  # its promise holds for any model
            return False
        return bool(self.facts) or (self._watch is not None and self._watch.changed(self.model))

    def _run(self, inputs: tuple[Any, ...], model_kwargs: dict[str, Any]) -> Ran:
        if not is_tracing():
            self.pipeline.require_intact()
            if self.stale:
                raise StaleCalibrationError(
                    "The model's weights or BatchNorm statistics have changed since it was "
                    "calibrated, so the calibration no longer holds. Call fit again."
                )
        return self.pipeline.run(Network(self.model, self.output_fn), inputs, model_kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Wrapper":
        current = self._watch is not None and not self.stale
        super()._apply(fn, recurse)
        if current and device_of(self.model) != torch.device("meta"):
            self._watch = WeightWatch(self.model)  # a cast of the whole wrapper is asked for
        return self

    def _saved_facts(self) -> dict[str, Any]:
        stale = not is_tracing() and (self.stale or not self.pipeline.intact)
        return {"stale": True} if stale else {}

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
    ) -> _Self:
        """Rebuild the predictor from a Lightning checkpoint, with no Trainer and no data.

        Args:
            path: A checkpoint of a run with the callback.
            model: A module of the trained class. The checkpoint's weights are loaded into it.
            name: Which callback's calibration, if there were several.
            rule: Only if it holds code of your own, such as a loss: a fresh one like the saved.
            calibrator: Likewise.
            head: Likewise.
            output_fn: Needed if the callback had one.
            weights_only: Passed to ``torch.load``. False runs code from the file.
        """
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{os.fspath(path)} holds more than tensors and plain values (a Path among the "
                "hyperparameters is enough), or is no checkpoint. If you trust the file, pass "
                "weights_only=False."
            ) from error
        record = pick_record(checkpoint, name, cls._has_rule)
        given = {
            "calibrator": calibrator,
            **({"rule": rule, "head": head} if cls._has_rule else {}),
        }
        wrapper = cls(model, **rebuild_parts(record, **given), output_fn=output_fn)
        wrapper.pipeline.load_state_dict(record["state"])
        load_weights(model, checkpoint["state_dict"], strict=False)
        if fingerprint(model) != record["weights"]:
            raise StaleCalibrationError(
                "Once loaded, the model's weights are not those that this calibration was made "
                "with. Pass the trained class in float32 (cast the wrapper afterwards); if the "
                "file's weights were changed, calibrate again."
            )
        wrapper.bind_weights(record["weights"])
        return wrapper


def _watch_after_load(wrapper: Wrapper, incompatible_keys: Any) -> None:
    facts = wrapper.facts
    wrapper.bind_weights()
    wrapper.facts = facts
