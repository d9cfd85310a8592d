"""Jackknife+, CV+ or full conformal on a frozen network's features."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks.loaders import check_loader, warn_if_resampled
from .._core.checks import check_instance, check_not_empty
from .._core.errors import NotFittedError, StaleCalibrationError
from .._core.modules import clear_caches
from .._core.regions import per_row
from .._engine.batches import BatchFn
from .._engine.fingerprint import Identifier
from .._engine.loaders import Loader
from .._engine.network import ModelOutput, Network, OutputFn, read_output
from .._engine.reader import Reader
from .._engine.watch import ModelWatch
from ..resampling import JackknifePlus, Resampler, Ridge


class LastLayerModel:
    """Replace a network's last layer by ridge regression, with intervals from all the rows.

    The backbone runs once for each row, and with :class:`Ridge` nothing is refitted. **The
    backbone must not have been trained on the rows given to** ``fit``: its features would know
    their targets, and the intervals would be too narrow.

    Args:
        model: A pretrained network. Its own output is not used.
        method: By default ``JackknifePlus(Ridge())``; or a ``CVPlus`` or ``FullConformal``.
        layer: The submodule whose input is the features; by default the last ``nn.Linear``.
        output_fn: ``output_fn(model, *inputs, **kwargs)``, if ``model(...)`` is not one tensor.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Resampler | None = None,
        *,
        layer: str | None = None,
        output_fn: OutputFn | None = None,
    ) -> None:
        check_instance(model, "model", nn.Module, "a pretrained network")
        self.method = JackknifePlus(Ridge()) if method is None else method
        check_instance(self.method, "method", Resampler, "JackknifePlus(Ridge())")
        self.model, self.layer, self.output_fn = model, layer, output_fn
        self._watch: ModelWatch | None = None

    def _run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        ran = network.run_with_features(lambda: read_output(network.call(args, kwargs)), self.layer)
        assert ran.features is not None
        return ModelOutput(per_row(ran.features))

    def fit(
        self, loader: Loader, *, batch_fn: BatchFn | None = None, progress: bool = True
    ) -> "LastLayerModel":
        """Fit ``method`` to the features and targets of all the rows of ``loader``."""
        check_loader(loader, "loader")
        warn_if_resampled(loader)
        reader = Reader(Network(self.model, self.output_fn), batch_fn, progress)
        clear_caches(self.model)
        identifier = Identifier(self.model)
        chunks = reader.read(loader, self._run, 0, "Reading features", list)[0]
        check_not_empty(len(chunks))
        if any(rows.groups is not None or rows.weights is not None for rows in chunks):
            raise ValueError("LastLayerModel takes no groups or weights; use ConformalModel.")
        self.method.fit(
            *(torch.cat([getattr(r, part) for r in chunks]) for part in ("output", "target"))
        )
        self._watch = ModelWatch(identifier.identity(), self.model)
        return self

    @torch.no_grad()
    def __call__(self, *inputs: Any, **model_kwargs: Any) -> dict[str, Tensor]:
        """``{"prediction", "intervals"}``, or ``{"prediction", "sets"}`` for a class score."""
        if self._watch is None:
            raise NotFittedError("This LastLayerModel is not fitted. Call fit first.")
        if self._watch.difference(self.model):
            raise StaleCalibrationError("The backbone has changed since fit. Call fit again.")
        features = self._run(Network(self.model, self.output_fn), inputs, model_kwargs).output
        region = self.method(features)
        kind = "sets" if region.dtype == torch.bool else "intervals"
        return {"prediction": self.method.predict(features), kind: region}
