"""Catching the input of a model's last layer, from which a head learns."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._fit.outputs import ModelOutput
from .._inputs.containers import outline
from .._math.positions import is_feature_map
from .._torch.tensors import is_tracing, per_sample


class Features:
    """The latest input of the hooked layers, in the calling thread only."""

    def __init__(self) -> None:
        self.thread = None if is_tracing() else threading.get_ident()
        self.features: Tensor | None = None
        self.layer: str | None = None
        self.linear: tuple[Tensor | None, str | None] = None, None

    def hook(self, name: str) -> Callable[[nn.Module, tuple[Any, ...]], None]:
        def record(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            mine = self.thread is None or self.thread == threading.get_ident()
            if mine and inputs and isinstance(inputs[0], Tensor):
                self.features, self.layer = inputs[0].clone(), name  # the layer may work in place
                if isinstance(module, nn.Linear):
                    self.linear = self.features, name

        return record

    def beside(self, output: Tensor, layer: str | None) -> ModelOutput:
        """Pair the features that were caught with the output that they led to."""
        features, name = self.features, self.layer
        of_linear = name == self.linear[1]
        if layer is None and (features is None or not is_feature_map(features, output)):
            (features, name), of_linear = self.linear, True
        if features is None or features.ndim == 0 or features.shape[0] != output.shape[0]:
            found = "did not run" if features is None else f"got {outline(features)}"
            raise ValueError(
                f"Found no features: {'an nn.Linear' if layer is None else repr(layer)} {found}, "
                f"and the output is {outline(output)}. Pass layer= with the name of a submodule "
                "whose input has one entry for each sample."
            )
        # A linear layer's input may have the shape of a feature map by chance.
        return ModelOutput(output, per_sample(features) if of_linear else features, name)
