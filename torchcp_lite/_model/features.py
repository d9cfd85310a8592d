"""Catching a model's features: the input of its last layer, from which a head learns."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .._fit.outputs import ModelOutput
from .._inputs.containers import outline
from .._math.positions import is_feature_map
from .._torch.private import add_input_hook
from .._torch.tensors import is_tracing, per_sample
from .network import Network, uncompiled_code
from .weights import plain_module_name

_LAST_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class Features:
    """Catches the input of the layer named ``layer``, or else of the last layer that runs.

    Without a name, only linear layers and convolutions are candidates. Calls of the model from
    other threads than the one that made this object are ignored.
    """

    def __init__(self, network: Network, layer: str | None) -> None:
        self._network = network
        self._layer = layer
        self._thread = None
        if not is_tracing():
            self._thread = threading.get_ident()
        # The input and the name of the last hooked layer that ran, and of the last linear one.
        self._last_input: Tensor | None = None
        self._last_name: str | None = None
        self._linear_input: Tensor | None = None
        self._linear_name: str | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Catch the features of the model's call within the block."""
        layers = _layers_to_hook(self._network.model, self._layer)
        removers = [add_input_hook(module, self._hook(name)) for name, module in layers.items()]
        try:
            with uncompiled_code(self._network.all_modules()):
                yield
        finally:
            for remove in removers:
                remove()

    def _hook(self, name: str) -> Callable[[nn.Module, tuple[Any, ...]], None]:
        def record(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            is_own_thread = self._thread is None or self._thread == threading.get_ident()
            if is_own_thread and inputs and isinstance(inputs[0], Tensor):
                self._last_input = inputs[0].clone()  # the layer may work in place
                self._last_name = name
                if isinstance(module, nn.Linear):
                    self._linear_input = self._last_input
                    self._linear_name = name

        return record

    def beside(self, output: Tensor) -> ModelOutput:
        """Pair the features that were caught with the output that they led to."""
        features = self._last_input
        name = self._last_name
        # A convolution's input serves only if it lies over the positions of a dense output.
        if self._layer is None and (features is None or not is_feature_map(features, output)):
            features = self._linear_input
            name = self._linear_name
        if features is None:
            raise self._no_features_error("did not run", output)
        if features.ndim == 0 or features.shape[0] != output.shape[0]:
            raise self._no_features_error(f"got {outline(features)}", output)
        # Flatten a linear layer's input, which may have the shape of a feature map by chance.
        if name == self._linear_name:
            features = per_sample(features)
        return ModelOutput(output, features, name)

    def _no_features_error(self, problem: str, output: Tensor) -> ValueError:
        layer = "an nn.Linear" if self._layer is None else repr(self._layer)
        return ValueError(
            f"Found no features: {layer} {problem}, and the output is {outline(output)}. Pass "
            "layer= with the name of a submodule whose input has one entry for each sample."
        )


def _layers_to_hook(model: nn.Module, layer: str | None) -> dict[str, nn.Module]:
    """Give, by name, the layer called ``layer``, or for None all layers that may be the last."""
    if layer is None:
        return {
            plain_module_name(name): module
            for name, module in model.named_modules()
            # torchvision's auxiliary branch runs last, and does not make the prediction.
            if isinstance(module, _LAST_LAYERS) and "aux_classifier" not in name
        }
    owners = [model]
    # The model may have been wrapped since the fit, as by DDP, so look within an only child too.
    while len(owners) == 1:
        try:
            return {layer: owners[0].get_submodule(layer)}
        except AttributeError:
            owners = list(owners[0].children())
    names = [name for name, _ in model.named_modules()][1:]
    raise ValueError(f"The model has no submodule named {layer!r}. Its last ones are {names[-8:]}.")
