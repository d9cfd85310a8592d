"""The header that each fitted module saves beside its tensors.

It is UTF-8 JSON in a ``uint8`` tensor, so that formats which hold only tensors can carry it:

- ``format``: the version. Version 1 has no checksum; such a fit keeps its stored settings, leaves
  zeros as they are, and draws from the global generator, until it is fitted again.
- ``part``: the class name and constructor arguments; under ``automatic``, those left at None.
- ``facts``: plain fitted values, such as the number of classes; for a wrapper, the model's digests.
- ``tensors`` and ``shapes``: the name, dtype and shape of each buffer.
- ``checksum``: a CRC-32 of the other keys' JSON, and then of each buffer's bytes.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 2
HEADER = "header"


def check_format(version: int) -> None:
    """Refuse what a later release wrote."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {version}, but this release of torchcp_lite reads "
            f"versions up to {FORMAT_VERSION}. Upgrade torchcp_lite to load it."
        )


def damaged(problem: str) -> ValueError:
    """The error for a state that is not as it was saved."""
    return ValueError(
        f"This state is damaged: {problem}. Load a whole copy, saved without casting or editing "
        "its tensors, or fit again."
    )


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Any]) -> int | None:
    """A CRC-32 of both; None for tensors without values, as on ``meta`` or during an export."""
    if any(type(t) not in (Tensor, torch.nn.Parameter) or t.is_meta for t in tensors.values()):
        return None
    entries = {key: value for key, value in header.items() if key != "checksum"}
    # A pickled part of the user's own may hold values that JSON has no form for.
    crc = zlib.crc32(json.dumps(entries, skipkeys=True, default=lambda _: None).encode())
    for tensor in tensors.values():
        crc = zlib.crc32(
            tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().data, crc
        )
    return crc


def with_checksum(header: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The header of the present format, with a checksum of itself and of the tensors."""
    header = {"format": FORMAT_VERSION, **header}
    return {**header, "checksum": _checksum(header, tensors)}


def verify_checksum(header: Mapping[str, Any], tensors: Mapping[str, Any], name: str) -> None:
    """Refuse a header or tensors that changed since they were saved. Format 1 has no checksum."""
    saved = header.get("checksum", None if header["format"] == 1 else "missing")
    if saved is not None and _checksum(header, tensors) not in (None, saved):
        raise damaged(f"{name} or one of its tensors does not match the checksum")


def write_header(part: Any, metadata: dict[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """JSON as bytes, so that tensor-only formats can hold it."""
    header = {
        "part": part,
        "facts": metadata,
        "tensors": {name: str(tensor.dtype) for name, tensor in tensors.items()},
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
    }
    text = json.dumps(with_checksum(header, tensors))
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def read_header(state: Mapping[str, Tensor], prefix: str = "") -> dict[str, Any]:
    """What :func:`write_header` wrote, checked against the tensors beside it."""
    try:
        header: dict[str, Any] = json.loads(bytes(state[prefix + HEADER].tolist()))
        version = int(header["format"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"{prefix}{HEADER} is missing, or not the JSON that was saved") from error
    check_format(version)
    if not all(isinstance(header.get(key), dict) for key in ("part", "facts", "tensors")):
        raise damaged(f"{prefix}{HEADER} lacks an entry")
    for name, dtype in header["tensors"].items():
        if (found := str(getattr(state.get(prefix + name), "dtype", "missing"))) != dtype:
            raise damaged(f"{prefix}{name} is {found}; expected {dtype}")
    tensors = {name: state[prefix + name] for name in header["tensors"]}
    verify_checksum(header, tensors, prefix + HEADER)
    return header
