"""Running a user's network without changing it, and knowing its weights again."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode for the block. ``train()`` afterwards would unfreeze a frozen BatchNorm."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's first tensor lives, if it has one."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return None if first is None else first.device


def plain_name(key: str) -> str:
    """A state dict key without the marks that ``torch.compile`` leaves."""
    return key.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and saved buffers."""
    return {
        plain_name(f"{path}.{name}"): tensor
        for path, module in model.named_modules(prefix="model")
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items())
        if tensor is not None
        and name not in module._non_persistent_buffers_set
        and not nn.parameter.is_lazy(tensor)
    }


def fingerprint(model: nn.Module) -> str:
    """SHA-256 of the weights' values. Widening a dtype, moving or compiling does not change it."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights_of(model).items()):
        values = tensor.detach().cpu()
        values = values.dequantize() if values.is_quantized else values.to_dense()
        values = values.float() if values.is_floating_point() else values
        digest.update(f"{name}{tuple(values.shape)}".encode())
        digest.update(values.reshape(-1).contiguous().numpy().data)
    return digest.hexdigest()


class WeightWatch:
    """Notices in-place changes to a model's weights, for microseconds a look."""

    def __init__(self, model: nn.Module, digest: str | None = None) -> None:
        self.digest = digest or fingerprint(model)
        self._mark(model)

    def _mark(self, model: nn.Module) -> None:
        self._tensors = [t for t in weights_of(model).values() if not t.is_inference()]
        self._versions = [tensor._version for tensor in self._tensors]

    def changed(self, model: nn.Module) -> bool:
        """Whether the weights differ. They are hashed only after a write to one of them."""
        if self._versions == [0 if t.is_inference() else t._version for t in self._tensors]:
            return False
        if fingerprint(model) != self.digest:
            return True
        self._mark(model)
        return False
