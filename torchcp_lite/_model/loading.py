"""Loading a checkpoint's weights into a model as Lightning would, without Lightning."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._errors import warn
from .._torch.fsdp import fill_shard, is_shard
from .._torch.modes import clear_caches
from .._torch.private import plain_name


def names_in(state: Mapping[str, Any]) -> set[str]:
    """Give a state dict's keys, as they are without compiling."""
    return set(map(plain_name, state))


def load_weights(model: nn.Module, saved: Mapping[str, Any], *, must_fit: bool = True) -> None:
    """Load all or part of a state dict, whether or not either side was compiled.

    It need not fit where a hook may have loaded the weights itself.
    """
    weights = model.state_dict()  # reused, since it carries the versions that some layers read
    own = {plain_name(key): (key, value) for key, value in weights.items()}
    if must_fit and (own or saved) and not names_in(saved) & set(own):
        odd = sorted(names_in(saved) | set(own))
        raise ValueError(
            f"The checkpoint's weights do not fit this {type(model).__name__}: {len(odd)} keys are "
            f"on one side only, such as {odd[:4]}. Pass a module of the class that was trained."
        )
    weights.clear()
    for name, value in saved.items():
        key, present = own.get(plain_name(name), (name, None))
        if is_shard(present) and not is_shard(value):
            fill_shard(present, value)
        else:
            weights[key] = value
    model.load_state_dict(weights, strict=False)
    clear_caches(model)


def overrides(model: object, hook: str) -> bool:
    """Tell whether a module has a version of its own of one of Lightning's hooks."""
    origin = getattr(getattr(model, hook, None), "__module__", "lightning.")
    return not origin.startswith(("lightning.", "pytorch_lightning."))


def edited_by_hook(model: Any, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the weights as the model's ``on_load_checkpoint`` leaves them."""
    edited = {k: dict(v) if k == "state_dict" else v for k, v in checkpoint.items()}
    model.on_load_checkpoint(edited)
    weights: Mapping[str, Any] = edited.get("state_dict", {})
    return weights


def restore_model(
    model: Any, checkpoint: Mapping[str, Any], is_calibrated: Callable[[], bool], with_hook: bool
) -> None:
    """Load as Lightning does. ``with_hook``: the fit came after ``on_load_checkpoint``."""
    saved, hook = checkpoint.get("state_dict", {}), overrides(model, "on_load_checkpoint")
    # The caller may have run configure_model, and not every one can run twice or without a Trainer.
    if overrides(model, "configure_model"):
        load_weights(model, saved, must_fit=False)
        if not is_calibrated():
            model.configure_model()
    if not (hook and with_hook):
        load_weights(model, saved, must_fit=not hook)
        if not hook or is_calibrated():
            return
    try:
        weights = edited_by_hook(model, checkpoint)
    except Exception as error:
        weights = saved
        warn(
            f"{type(model).__name__}.on_load_checkpoint failed ({error!r}), so whatever it "
            "restores is missing. Let it run without a Trainer."
        )
    load_weights(model, weights, must_fit=False)
    if not is_calibrated():  # a file saved after the fit has the calibration of unedited weights
        load_weights(model, saved, must_fit=False)


def inner_weights(saved: Mapping[str, Any], name: str, model: nn.Module) -> dict[str, Any] | None:
    """Give a submodule's entries of a state dict, if they suit ``model`` better than the whole."""
    plain, own = (
        {plain_name(key): value for key, value in saved.items()},
        names_in(model.state_dict()),
    )
    inner = {k.removeprefix(f"{name}."): v for k, v in plain.items() if k.startswith(f"{name}.")}
    return inner if len(own & set(inner)) > len(own & set(plain)) else None
