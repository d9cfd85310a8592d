"""A calibration in a Lightning checkpoint: finding it, and restoring the weights that it is for."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._errors import NotFittedError, warn
from .._model.loading import load_weights, overrides, weights_after_load_hook
from .._model.watch import Look
from .calibration import Calibration
from .records import Record, failure_error, has_rule

_KEY_PREFIX = "torchcp_lite/"


def state_key(name: str) -> str:
    """Give the key in ``checkpoint["callbacks"]`` of the callback called ``name``."""
    return _KEY_PREFIX + name


def pick_record(checkpoint: Mapping[str, Any], name: str | None, *, with_rule: bool) -> Record:
    """Find a checkpoint's record called ``name``, or else the only one of the wanted kind."""
    records: dict[str, Record] = {
        key.removeprefix(_KEY_PREFIX): record
        for key, record in checkpoint.get("callbacks", {}).items()
        if isinstance(key, str) and key.startswith(_KEY_PREFIX)
    }
    if not records:
        raise ValueError(
            "This checkpoint holds no calibration: it was written without the callback, or by a "
            "fit that did not finish. Load its weights, and fit a wrapper on held-out samples."
        )
    named = [record for key, record in records.items() if name is None or key == name]
    matching = [record for record in named if has_rule(record) == with_rule]
    if len(matching) != 1:
        wanted = "ConformalCallback" if with_rule else "CalibrationCallback"
        if name is not None:
            wanted += f" named {name!r}"
        raise ValueError(
            f"Expected one calibration by a {wanted}, but found {len(matching)} among "
            f"{sorted(records)}. Choose with name=, and load with the wrapper that matches the "
            "callback."
        )
    record = matching[0]
    if "failure" in record:
        failure = failure_error(record["failure"])
        raise NotFittedError(
            f"{failure}. Use another checkpoint, or mend that and calibrate again."
        )
    return record


def restore_model(model: Any, checkpoint: Mapping[str, Any], calibration: Calibration) -> None:
    """Load a checkpoint into a model as Lightning does, so that it becomes the calibrated one.

    The model's own ``configure_model`` and ``on_load_checkpoint`` are run only as far as the
    calibration shows that they are needed, since they may not work twice or without a Trainer.
    """
    saved = checkpoint.get("state_dict", {})
    if overrides(model, "configure_model"):
        load_weights(model, saved, must_fit=False)
        # A model that already matches has all its layers, and needs no configure_model.
        if change_after_load(model, calibration):
            model.configure_model()

    if not overrides(model, "on_load_checkpoint"):
        load_weights(model, saved)
        return
    was_fitted_after_the_hook = calibration.run_record.get("load_hook", False)
    if not was_fitted_after_the_hook:
        load_weights(model, saved, must_fit=False)
        if not change_after_load(model, calibration):
            return

    try:
        edited = weights_after_load_hook(model, checkpoint)
    except Exception as error:
        edited = saved
        warn(
            f"{type(model).__name__}.on_load_checkpoint failed ({error!r}), so whatever it "
            "restores is missing. Let it run without a Trainer."
        )
    load_weights(model, edited, must_fit=False)
    # If the edited weights do not match, go back to the saved ones. A checkpoint that was saved
    # after the fit holds the calibration of weights that no hook has edited.
    if change_after_load(model, calibration):
        load_weights(model, saved, must_fit=False)


def change_after_load(model: nn.Module, calibration: Calibration) -> str | None:
    """Name what differs between ``model`` and the model of a loaded calibration, or give None."""
    staleness = calibration.staleness(model, Look.AFTER_LOAD)
    if staleness is None:
        return None
    return staleness.model_change
