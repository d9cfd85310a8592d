"""The header that each fitted module saves beside its tensors.

It is UTF-8 JSON in a ``uint8`` tensor, so that formats which hold only tensors can carry it:

- ``format``: the version. Version 1 has no checksum; such a fit keeps its stored settings, leaves
  zeros as they are, and draws from the global generator, until it is fitted again.
- ``part``: the class name and the constructor arguments, as ``settings.py`` describes them. Under
  ``automatic`` are the arguments that were left at None.
- ``facts``: the ``fit_metadata``, such as the number of classes; for a wrapper, the model's
  digests.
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
#: The key of the header in a state dict, after the module's prefix.
HEADER = "header"


def write_header(part: Any, metadata: dict[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """Make the header for a module's description, its ``fit_metadata`` and its saved buffers."""
    header = {
        "part": part,
        "facts": metadata,
        "tensors": {name: str(tensor.dtype) for name, tensor in tensors.items()},
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
    }
    text = json.dumps(with_checksum(header, tensors))
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def read_header(state: Mapping[str, Tensor], prefix: str = "") -> dict[str, Any]:
    """Read the header of the module at ``prefix``, and check it against the tensors beside it."""
    header_key = prefix + HEADER
    try:
        header: dict[str, Any] = json.loads(bytes(state[header_key].tolist()))
        version = int(header["format"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_state(f"{header_key} is missing, or not the JSON that was saved") from error
    check_format(version)
    if not all(isinstance(header.get(key), dict) for key in ("part", "facts", "tensors")):
        raise damaged_state(f"{header_key} lacks an entry")
    for name, saved_dtype in header["tensors"].items():
        dtype = str(getattr(state.get(prefix + name), "dtype", "missing"))
        if dtype != saved_dtype:
            raise damaged_state(f"{prefix}{name} is {dtype}; expected {saved_dtype}")
    tensors = {name: state[prefix + name] for name in header["tensors"]}
    verify_checksum(header, tensors, header_key)
    return header


def check_format(version: int) -> None:
    """Refuse what a later release wrote."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {version}, but this release of torchcp_lite reads "
            f"versions up to {FORMAT_VERSION}. Upgrade torchcp_lite to load it."
        )


def damaged_state(problem: str) -> ValueError:
    """Make the error for a state that is not as it was saved."""
    return ValueError(
        f"This state is damaged: {problem}. Load a whole copy, saved without casting or editing "
        "its tensors, or fit again."
    )


def with_checksum(header: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a header with the format version, and a checksum of itself and of the tensors."""
    header = {"format": FORMAT_VERSION, **header}
    return {**header, "checksum": _checksum(header, tensors)}


def verify_checksum(header: Mapping[str, Any], tensors: Mapping[str, Any], name: str) -> None:
    """Refuse a header or tensors that changed since they were saved.

    Two cases pass unchecked: format 1, which has no checksum, and tensors that had no values when
    they were saved or have none now, as on ``meta``.
    """
    if "checksum" not in header and header["format"] == 1:
        return
    saved = header.get("checksum", "missing")
    if saved is None:
        return
    checksum = _checksum(header, tensors)
    if checksum is not None and checksum != saved:
        raise damaged_state(f"{name} or one of its tensors does not match the checksum")


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Any]) -> int | None:
    """Take the CRC-32 of a header and its tensors, or give None if a tensor has no values."""
    if not all(map(_has_values, tensors.values())):
        return None
    entries = {key: value for key, value in header.items() if key != "checksum"}
    # A pickled part of the user's own may hold values that JSON has no form for.
    text = json.dumps(entries, skipkeys=True, default=lambda _: None)
    crc = zlib.crc32(text.encode())
    for tensor in tensors.values():
        crc = zlib.crc32(_bytes_of(tensor), crc)
    return crc


def _has_values(tensor: Any) -> bool:
    """Tell whether a tensor can be read, unlike one on ``meta`` or a fake one during an export."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().data
