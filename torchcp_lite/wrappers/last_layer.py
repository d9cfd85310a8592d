"""Jackknife+, CV+ or full conformal on a frozen network's features."""

from typing import Any

import torch
from torch import Tensor, nn

from .._binding.calibration import Calibration
from .._binding.fitting import ModelRun
from .._data.batches import BatchFn, Call
from .._data.calibration_set import check_calibration_set
from .._data.loaders import Loader, check_loader
from .._errors import NotFittedError, StaleCalibrationError
from .._fit.outputs import ModelOutput, find_output
from .._fit.pipeline import Pipeline
from .._inputs.arguments import check_instance
from .._inputs.containers import arguments_to_tensors
from .._inputs.samples import Samples
from .._model.features import Features
from .._model.network import Network, OutputFn
from .._model.side_effects import refuse_offloaded
from .._model.watch import Look
from .._running.process_group import plain_loader, require_one_model, runtime_for
from .._storage.older_formats import upgraded_last_layer
from .._torch.tensors import per_sample
from ..resampling import JackknifePlus, Resampler, Ridge


class LastLayerModel:
    """Replace a network's last layer by ridge regression, and get intervals without a split.

    It runs the network once per sample to get features, and fits a method such as
    :class:`JackknifePlus` on them. So all your samples serve both to fit the new layer and to
    calibrate.

    **The frozen network must have been pretrained on other data.** If it has seen the samples that
    you pass to ``fit``, the intervals will be too narrow.

    Args:
        model: A pretrained network. Only its features are used.
        method: By default ``JackknifePlus(Ridge())``. You may also pass a ``CVPlus`` or
            ``FullConformal``. For sets, give it a classifier as its learner and a score such as
            ``LAC()``.
        layer: The submodule whose input is the features; by default the last ``nn.Linear``.
        output_fn: A function ``output_fn(model, *inputs, **kwargs)`` that runs the model and
            returns one tensor. By default the model is simply called.
    """

    #: The ID of the fit that ``method`` got here, to notice if it is fitted again elsewhere.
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
        if method is None:
            method = JackknifePlus(Ridge())
        check_instance(method, "method", Resampler, "JackknifePlus(Ridge())")
        self.method = method
        self.model = model
        self.layer = layer
        self.output_fn = output_fn
        # The pipeline is empty. This calibration serves only to notice if the model has changed
        # since the method was fitted to its features.
        self._calibration = Calibration(Pipeline())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_last_layer(state))

    def fit(
        self,
        loader: Loader,
        *,
        batch_fn: BatchFn | None = None,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> "LastLayerModel":
        """Fit ``method`` on the features and targets of all the samples in ``loader``.

        Args:
            loader: An iterable of batches, such as a ``DataLoader``.
            batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
            progress: Show a progress bar.
            check_data: False skips the checks for repeated and for randomly augmented samples.
            sharded: Whether each rank yields a different shard, as in ``ConformalModel.fit``.
        """
        runtime = runtime_for(self.model, loader, progress=progress, sharded=sharded)
        require_one_model(runtime, self.model)
        refuse_offloaded(self.model)
        loader = plain_loader(loader)
        with runtime.failing_together():
            check_loader(loader, "The calibration loader")
        calibration = Calibration(Pipeline())
        network = Network(self.model, self.output_fn)
        model_run = ModelRun(calibration.pipeline, network, runtime, batch_fn, run=self._features)
        if check_data:
            check_calibration_set(runtime, loader, model_run.reader.unpacker)

        with model_run.running(check_weights=True):
            batches = model_run.outputs(loader).read_all("Reading features")
            samples = Samples.join(batches).in_order().to(runtime.device or "cpu")
            if samples.groups is not None or samples.weights is not None:
                raise ValueError("LastLayerModel takes no groups or weights; use ConformalModel.")
            self.method.fit(samples.output, samples.target)
        model_run.bind(calibration)
        self._calibration = calibration
        self._fit_id = self.method._fit_id
        return self

    @torch.no_grad()
    def __call__(self, *inputs: Any, **model_kwargs: Any) -> dict[str, Tensor]:
        """Return a dict with ``"prediction"``, and ``"intervals"`` or a classifier's ``"sets"``.

        Args:
            *inputs: The model's positional arguments.
            **model_kwargs: The model's keyword arguments.
        """
        if not self._calibration.is_bound:
            raise NotFittedError("This LastLayerModel is not fitted. Call fit first.")
        self._calibration.refuse_if_stale(self.model, Look.QUICK)
        if self.method._fit_id != self._fit_id:
            raise StaleCalibrationError(
                "The method was fitted again elsewhere. Give each LastLayerModel its own, and fit "
                "again."
            )
        network = Network(self.model, self.output_fn).with_sole_submodule()
        features = self._features(
            network, arguments_to_tensors(inputs, model_kwargs, self.model)
        ).output
        region = self.method(features)
        region_key = "sets" if region.dtype == torch.bool else "intervals"
        return {"prediction": self.method.predict(features), region_key: region}

    def _features(self, network: Network, call: Call) -> ModelOutput:
        """Run the model, and give its features in place of its output."""
        catcher = Features(network, self.layer)
        with catcher.catching():
            output = find_output(network.call_without_autocast(*call))
        features = catcher.beside(output).features
        assert features is not None
        return ModelOutput(per_sample(features))
