"""Jackknife+, CV+ or full conformal on a frozen network's features."""

from typing import Any

import torch
from torch import Tensor, nn

from .._binding.calibration import Calibration
from .._data.batches import BatchFn
from .._data.loaders import Loader
from .._errors import NotFittedError, StaleCalibrationError
from .._fit.fitting import FitOptions
from .._fit.outputs import ModelOutput, find_output
from .._fit.pipeline import Pipeline
from .._fit.sources import Source
from .._inputs.arguments import check_instance
from .._inputs.containers import from_arrays
from .._inputs.samples import Samples
from .._model.network import Network, OutputFn
from .._running.process_group import plain_loader, require_one_model, runtime_for
from .._storage import older_formats
from .._torch.tensors import per_sample
from ..resampling import JackknifePlus, Resampler, Ridge


def _features(
    layer: str | None, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ModelOutput:
    call = network.call_without_autocast
    ran = network.run_with_features(lambda: find_output(call(args, kwargs)), layer)
    assert ran.features is not None
    return ModelOutput(per_sample(ran.features))


class _LastLayerCalibration(Calibration):
    """Fits a resampling method, in place of a pipeline's parts, to the input of a layer."""

    def __init__(self, method: Resampler, layer: str | None) -> None:
        super().__init__(Pipeline())
        self._method, self._layer = method, layer

    def _run(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        return _features(self._layer, network, args, kwargs)

    def _fit_parts(self, source: Source, head_source: Source | None, options: FitOptions) -> None:
        rows = (
            Samples.join(source.collected("Reading features"))
            .in_order()
            .to(source.runtime.device or "cpu")
        )
        if rows.groups is not None or rows.weights is not None:
            raise ValueError("LastLayerModel takes no groups or weights; use ConformalModel.")
        self._method.fit(rows.output, rows.target)


class LastLayerModel:
    """Replace a network's last layer by ridge regression, with intervals from all the samples.

    The backbone runs once for each sample, and with :class:`Ridge` nothing is refitted. **The
    backbone must not have been trained on the samples given to** ``fit``: its features would know
    their targets, and the intervals would be too narrow.

    Args:
        model: A pretrained network. Its own output is not used.
        method: By default ``JackknifePlus(Ridge())``; or a ``CVPlus`` or ``FullConformal``.
        layer: The submodule whose input is the features; by default the last ``nn.Linear``.
        output_fn: ``output_fn(model, *inputs, **kwargs)``, if ``model(...)`` is not one tensor.
    """

    _fit_id: str | None = None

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
        self._calibration = Calibration(Pipeline())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(older_formats.upgraded_last_layer(state))

    def fit(
        self,
        loader: Loader,
        *,
        batch_fn: BatchFn | None = None,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> "LastLayerModel":
        """Fit ``method`` to the features and targets of all the samples of ``loader``.

        The other arguments are as for :meth:`ConformalModel.fit`.

        Args:
            loader: An iterable of batches, such as a ``DataLoader``.
            batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
            progress: Show a progress bar.
            check_data: False skips the checks for repeated and for randomly augmented samples.
            sharded: Whether each process reads its own share, as in ``ConformalModel.fit``.
        """
        calibration = _LastLayerCalibration(self.method, self.layer)
        runtime = runtime_for(self.model, loader, progress=progress, sharded=sharded)
        require_one_model(runtime, self.model)
        network, loader = Network(self.model, self.output_fn), plain_loader(loader)
        calibration.fit(
            network, runtime, loader, batch_fn=batch_fn, options=FitOptions(), check_data=check_data
        )
        self._calibration, self._fit_id = calibration, self.method._fit_id
        return self

    @torch.no_grad()
    def __call__(self, *inputs: Any, **model_kwargs: Any) -> dict[str, Tensor]:
        """``{"prediction", "intervals"}``, or ``{"prediction", "sets"}`` for a class score.

        Args:
            inputs: The model's positional arguments.
            model_kwargs: The model's keyword arguments.
        """
        if self._calibration.watch is None:
            raise NotFittedError("This LastLayerModel is not fitted. Call fit first.")
        self._calibration.check(self.model, look=True)
        if self.method._fit_id != self._fit_id:
            raise StaleCalibrationError(
                "The method was fitted again elsewhere. Give each LastLayerModel its own, and fit "
                "again."
            )
        network = Network(self.model, self.output_fn).with_callee()
        features = _features(
            self.layer, network, *from_arrays(inputs, model_kwargs, self.model)
        ).output
        region = self.method(features)
        kind = "sets" if region.dtype == torch.bool else "intervals"
        return {"prediction": self.method.predict(features), kind: region}
