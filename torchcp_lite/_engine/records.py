"""A calibration as it is kept in a checkpoint: tensors and plain values, tied to the weights."""

from collections.abc import Mapping
from typing import Any

from .._core.errors import NotFittedError
from .._core.released import precision_of
from .._core.settings import describe, first_difference, rebuild
from .._core.state_format import FORMAT_VERSION, check_format, damaged, read_header
from .fingerprint import Identity
from .pipeline import Pipeline

Record = dict[str, Any]

_KEY_PREFIX = "torchcp_lite/"


def state_key(name: str) -> str:
    """Where under ``checkpoint["callbacks"]`` the callback called ``name`` keeps its record."""
    return _KEY_PREFIX + name


def make_record(pipeline: Pipeline, identity: Identity) -> Record:
    """The fitted state, with the identity of the model that it was made with."""
    state = {key: value.detach().cpu() for key, value in pipeline.state_dict().items()}
    return {"format": FORMAT_VERSION, **identity, "state": state}


def failure_record(pipeline: Pipeline, cause: str) -> Record:
    """What stands in for the record of weights that could not be calibrated."""
    return {"format": FORMAT_VERSION, "failure": cause, "part": describe(pipeline)}


def failure_in(record: Record) -> NotFittedError | None:
    """The error for a use of such weights."""
    if "failure" not in record:
        return None
    return NotFittedError(f"These weights could not be calibrated ({record['failure']})")


def identity_in(record: Record) -> Identity:
    """The identity of the model that ``record`` was made with."""
    keys = ("weights", "other_state", "adapters", "unwatched", "rounded")
    return {key: record[key] for key in keys if key in record}


def load_record(pipeline: Pipeline, record: Record) -> None:
    """Give ``pipeline`` the fit in ``record``."""
    pipeline.load_state_dict(record["state"])
    if "run" in record:
        pipeline.fit_metadata.setdefault("precision", precision_of(record["run"]["precision"]))


def check_record(record: Record) -> None:
    """Refuse a record that is newer than this release, or not whole."""
    check_format(record.get("format", FORMAT_VERSION))
    needed = {"format", "part"} if "failure" in record else {"format", "weights", "state"}
    if missing := sorted(needed - set(record)):
        raise damaged(f"the checkpoint's calibration lacks {missing}")


def saved_settings(record: Record) -> dict[str, Any]:
    """The description of the pipeline that made ``record``."""
    check_record(record)
    description: dict[str, Any] = record.get("part") or read_header(record["state"])["part"]
    return description


def has_rule(record: Record) -> bool:
    """Whether it is of a conformal wrapper or callback, and not of a calibrator alone."""
    return saved_settings(record)["settings"]["rule"] is not None


def settings_difference(record: Record, pipeline: Pipeline) -> str | None:
    """How ``pipeline`` differs from the one that made ``record``, if it does."""
    difference = first_difference(saved_settings(record), describe(pipeline))
    saved, given = read_header(record["state"])["facts"].get("class_names"), pipeline.class_names
    if difference is None and saved and given and saved != given:
        return f"class_names was {saved} and is {given}"
    return difference


def pick_record(checkpoint: Mapping[str, Any], name: str | None, conformal: bool) -> Record:
    """The record called ``name``, or else the only one of the wanted kind."""
    records = {
        key.removeprefix(_KEY_PREFIX): record
        for key, record in checkpoint.get("callbacks", {}).items()
        if isinstance(key, str) and key.startswith(_KEY_PREFIX)
    }
    if not records:
        raise ValueError(
            "This checkpoint holds no calibration: it was written without the callback, or by a "
            "fit that did not finish. Load its weights, and fit a wrapper on held-out rows."
        )
    fitting = [
        key
        for key, record in records.items()
        if name in (None, key) and has_rule(record) == conformal
    ]
    if len(fitting) != 1:
        wanted = "ConformalCallback" if conformal else "CalibrationCallback"
        raise ValueError(
            f"Expected one calibration by a {wanted}{'' if name is None else f' named {name!r}'}, "
            f"but found {len(fitting)} among {sorted(records)}. Choose with name=, and load with "
            "the wrapper that matches the callback."
        )
    record: Record = records[fitting[0]]
    if failure := failure_in(record):
        raise NotFittedError(
            f"{failure}. Use another checkpoint, or mend that and calibrate again."
        )
    return record


def rebuild_parts(record: Record, **given: Any) -> dict[str, Any]:
    """Each named part as given, or else built from its description, and the other settings."""
    saved = saved_settings(record)["settings"]
    parts = {"from_logits": saved["from_logits"], "class_axis": saved.get("class_axis", 1)}
    for name, part in given.items():
        try:
            parts[name] = rebuild(saved.get(name)) if part is None else part
        except LookupError as unknown:
            raise ValueError(
                f"The saved {name} uses {unknown}, which is not part of torchcp_lite and is never "
                f"imported from a file. Build it as it was, and pass it as {name}=."
            ) from None
    transform = parts.get("inverse_transform")
    if given.get("inverse_transform") is None and transform and transform.steps is None:
        raise ValueError(
            "This calibration was made with an inverse_transform of your own, and code is never "
            "saved. Pass that function as inverse_transform=."
        )
    return parts
