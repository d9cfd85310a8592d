"""What users do with either wrapper: fitting, measuring, converting, and asking what it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import Dataset

from .._binding.conversion import ATOL, convert_model
from .._binding.fitting import CalibrationData, fit_to_model
from .._data.batches import BatchFn
from .._data.loaders import Loader, check_loader
from .._errors import NotFittedError, StaleCalibrationError, warn
from .._fit.fitting import FitOptions
from .._fit.sources import Source
from .._inputs.class_names import to_names
from .._inputs.containers import copied
from .._math.arrays import MAX_VALUES
from .._model.side_effects import buffers_kept
from .._running.calls import (
    call_record,
)
from .._running.class_order import check_class_order
from .._running.given_inputs import (
    BATCH_SIZE,
    Given,
    InputBatches,
    as_loader,
    refuse_reordered_columns,
)
from .._running.loader_outputs import LoaderOutputs
from .._running.process_group import plain_loader, require_one_model, runtime_for
from .._running.reader import Reader, ReadingNotice
from .._torch.tensors import ArrayLike, as_tensor
from ..calibration import Calibrator
from ..conformal import DriftMonitor
from .core import WrapperCore
from .info import facts_of, info_of
from .json_results import to_records

_Self = TypeVar("_Self", bound="Wrapper")


class Wrapper(WrapperCore):
    """Adds the methods that fit a wrapper, measure it and describe it."""

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, if there is one."""
        return self.pipeline.calibrator

    @property
    def drift(self) -> DriftMonitor | None:
        """The drift monitor, if there is one. Pass this wrapper's results to its ``update``."""
        return self.pipeline.own_monitor()

    @property
    def class_names(self) -> list[str] | None:
        """The class names that were given, or that came with a loaded calibration."""
        return self.pipeline.class_names

    def to_names(self, sets: ArrayLike, probs: ArrayLike | None = None) -> list[Any]:
        """Return the class names in each set, for ``(N, K)`` sets or ``(N, L, K)`` sets of tokens.

        The names are in class order or, if you pass ``probs``, likeliest first.

        Args:
            sets: The ``"sets"`` of a ``ConformalModel``'s result.
            probs: The ``"probs"`` of the same result, to order the names by.
        """
        if self.class_names is None:
            raise ValueError(
                "There are no class names. Pass class_names= to the wrapper or callback."
            )
        if isinstance(sets, Mapping):  # a whole result
            sets = sets["sets"]
        members = as_tensor(sets, "sets")
        are_tokens = self.pipeline.class_axis == -1 and members.ndim > 2
        if not are_tokens:
            return to_names(members, self.class_names, probs)
        if probs is None:
            return [self.to_names(sequence) for sequence in members]
        return [self.to_names(*pair) for pair in zip(members, probs, strict=True)]

    def to_records(self, result: Any) -> list[dict[str, Any]]:
        """Convert a result to one dict per sample, which can be sent as strict JSON.

        - For a classifier, a record has the likeliest ``"label"``, its ``"probability"``, and any
          ``"set"``, likeliest first. Classes are given by name if there are ``class_names``.
        - For a multi-label model, ``"label"`` lists the labels with a probability over 0.5.
        - For a regressor, a record has ``"lower"``, ``"upper"`` and ``"prediction"``. The
          prediction is two numbers if the model gives two, such as quantiles.
        - ``SelectivePrediction`` adds ``"accepted"``, and ``OperatingPoint`` adds ``"flagged"``.
        - For a detector, a record is the image's dict, with lists in place of tensors.

        With several targets or tokens, each entry is a list. An infinite number or NaN becomes
        None. Segmentation masks are not supported.

        Args:
            result: A result of this wrapper.
        """
        return to_records(self.pipeline, result)

    @property
    def info(self) -> dict[str, Any]:
        """A description of the calibration, as a JSON-ready dict. ``print(wrapped)`` sums it up.

        An entry is None if it does not apply, or if an older file did not record it.

        - ``guarantee``: The guarantee, as a sentence.
        - ``alpha``: The rule's miss rate.
        - ``problem``: Why a call would raise an error, such as changed weights.
        - ``thresholds``: The rule's ``threshold``, with None in place of infinity.
        - ``groups``: The groups, in the order of ``thresholds``.
        - ``samples``: The number of samples that set the threshold or, without a rule, that fitted
          the calibrator.
        - ``learning_samples``: The number of samples that fitted a calibrator, head or score.
        - ``parts``: The rule, calibrator, head and drift monitor, each as a string of Python code.
        - ``class_names``, ``from_logits``: The wrapper's arguments of those names.
        - ``model``: A hash of the weights that the calibration is tied to.
        - ``output_fn``: The name of the ``output_fn``.
        - ``fitted_on``: ``"model"`` if the last fit ran the model, or ``"outputs"`` if it was given
          outputs.
        - ``on_trust``: True if the calibration was fitted without a module and then loaded onto
          one, so nothing has verified that they belong together.
        - ``created``, ``version``, ``notes``: For a loaded file, when it was written (in UTC), by
          which version of this library, and with which notes.
        """
        problem = None
        try:
            self._require_fitted_parts()
            self._calibration.refuse_if_stale(self.model, self._look_at_calls)
        except (NotFittedError, StaleCalibrationError) as error:
            problem = str(error)
        return info_of(self._calibration, problem)

    def __str__(self) -> str:
        lines = [f"{name}: {text}" for name, text in facts_of(self.info, self.model).items()]
        return "\n  ".join([type(self).__name__, *lines])

    def fit(
        self: _Self,
        loader: Any,
        targets: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int = BATCH_SIZE,
        batch_fn: BatchFn | None = None,
        head_loader: Loader | Dataset[Any] | None = None,
        learn_share: float | None = None,
        max_values: int = MAX_VALUES,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> _Self:
        """Calibrate on samples that the model was not trained on. The model does not change.

        There are two ways to call it:

        - ``fit(inputs, targets)``, with tensors, arrays or pandas objects. A tuple of inputs is
          unpacked as ``*args``. For an ``nn.Module``, a dict is unpacked as ``**kwargs``.
        - ``fit(loader)``, with a ``Dataset`` or an iterable of batches. A batch is a tuple of the
          model's inputs followed by the target, or a dict with a key such as ``"labels"``.

        If the wrapper's model is None, pass the model's **raw outputs** as the inputs. Never pass
        logits that a wrapper has already calibrated, or the guarantee will be false.

        Both wrappers share this method. A ``CalibratedModel`` has no threshold, head or guarantee,
        so skip what is said about those.

        Args:
            loader: The inputs if you pass ``targets``, and otherwise a ``Dataset`` or an iterable
                of batches.
            targets: The true label or value for each input.
            groups: If you pass ``targets``, an integer or a name for each sample, for a guarantee
                within each group (or, with ``scale_by_group``, on average over the groups).
            weights: If you pass ``targets``, each sample's weight for covariate shift, as in
                ``SplitConformal.fit``.
            batch_size: How many samples of a ``Dataset`` or of the inputs a module gets at once. A
                function gets all the inputs in one call.
            batch_fn: A function that unpacks an unusual batch. It returns ``(inputs, target)``, or
                a dict with the keys ``"inputs"``, ``"target"``, and optionally ``"groups"`` and
                ``"weights"``.
            head_loader: A loader to fit the head on, such as the training loader. The head then
                takes none of the calibration set.
            learn_share: The share of the samples that fits the calibrator, the head, or a score
                that learns something, such as ``PAS()``. The rest sets the threshold. The default
                is 0.2 for temperature scaling (at least 100 samples, but never more than half),
                0.25 for a score, and 0.5 for anything else. If several of these apply, the largest
                is used.
            max_values: The most numbers (logits or features) to keep in memory for the calibrator
                or head. If there are more, a random subset of the samples is used, and the loader
                is read twice.
            progress: Whether to show a progress bar, and to log which entries of a batch were used
                as the inputs and the target.
            check_data: False skips three checks: that samples are not repeated, that they are not
                augmented at random, and that the data set's ``classes`` match ``class_names``.
            sharded: In distributed training, whether each rank's loader yields a different shard of
                the samples. If so, every rank must call ``fit``, and all get the same calibration.
                It defaults to True for a loader with a distributed sampler or from Accelerate.
        """
        network = self._network()
        given = Given(loader, targets, groups, weights, batch_size, batch_fn)
        loader = as_loader(given, network, needs_targets=self.pipeline.needs_targets)
        if self.model is None and self._calibration.belongs_to_a_module:
            refuse_reordered_columns(given.data, call_record(self.pipeline))
        head_batches = None
        if head_loader is not None:
            head_batches = as_loader(Given(head_loader, batch_size=batch_size), network)
        notice = None
        if not isinstance(loader, InputBatches):
            notice = ReadingNotice(type(self).__name__, always=progress)
        runtime = runtime_for(network.model, loader, progress=progress, sharded=sharded)
        require_one_model(runtime, network.model)
        fit_to_model(
            self._calibration,
            network,
            runtime,
            CalibrationData(plain_loader(loader), plain_loader(head_batches), batch_fn),
            FitOptions(learn_share, max_values),
            notice=notice,
            check_weights=self.check_weights,
            check_data=check_data,
        )
        return self

    def evaluate(
        self,
        loader: Any,
        targets: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        batch_size: int = BATCH_SIZE,
        batch_fn: BatchFn | None = None,
        progress: bool = True,
        check_data: bool = True,
        sharded: bool | None = None,
    ) -> dict[str, float]:
        """Return a dict of metrics on a test set, such as ``"coverage"`` and ``"ece"``.

        Pass samples that were used for neither training nor calibration. Which metrics you get
        depends on the rule; the Lightning guide lists them under "Test metrics". Padding is left
        out, and a causal language model's labels are shifted.

        It warns if the results fall short of the guarantee by more than chance explains. If the
        guarantee does hold and the samples are independent, that happens at most 1 time in 1,000.

        Args:
            loader: If you pass ``targets``, the inputs. Otherwise a ``Dataset`` or an iterable of
                batches.
            targets: The true label or value for each input.
            groups: If you pass ``targets``, each sample's group. The metrics then include the worst
                group's.
            weights: If you pass ``targets``, each sample's weight. They are needed if ``fit`` had
                weights.
            batch_size: How many samples of a ``Dataset`` or of the inputs a module gets at once.
            batch_fn: Unpacks a batch, as in ``ConformalModel.fit``.
            progress: Show a progress bar.
            check_data: False skips the check that the data set's ``classes`` match ``class_names``.
            sharded: Whether each rank yields a different shard, as in ``ConformalModel.fit``.
        """
        from .._fit.evaluation import Evaluation  # it loads torchmetrics

        given = Given(loader, targets, groups, weights, batch_size, batch_fn)
        with self._test_outputs(given, progress, check_data, sharded) as source:
            evaluation = Evaluation(self.pipeline, judges=True)
            summary = evaluation.over(source)
        summary.refuse_empty()
        warning = evaluation.warning(summary)
        if warning is not None and source.processes.rank == 0:
            warn(warning)
        return evaluation.values(summary)

    @contextmanager
    def _test_outputs(
        self,
        given: Given,
        progress: bool,
        check_data: bool,
        sharded: bool | None,
        n_images: float = 0,
    ) -> Iterator[Source]:
        """Check that the wrapper can be measured, and give its model's outputs for a test set.

        The first ``n_images`` samples keep their inputs, if those are images.
        """
        network = self._network()
        loader = as_loader(given, network, needs_targets=self.pipeline.needs_targets)
        runtime = runtime_for(network.model, loader, progress=progress, sharded=sharded)
        with runtime.failing_together():
            self._require_fitted_parts()
            check_loader(loader, "loader", self.pipeline.needs_targets)
        with runtime.failing_together():
            self._calibration.refuse_if_stale(self.model, self._look_at_calls)
            refuse_reordered_columns(given.data, call_record(self.pipeline))
        # The network is asked for again, since an inherited fit has only now said how to call it.
        reader = Reader(
            self.pipeline,
            self._network(),
            runtime,
            given.batch_fn,
            is_trained=True,
            n_images=n_images,
        )
        loader = plain_loader(loader)
        if check_data:
            with runtime.failing_together():
                check_class_order(reader, loader)
        with runtime.evaluating(), buffers_kept(network.model):
            yield LoaderOutputs(reader, loader)

    def convert(
        self: _Self,
        function: Callable[[Any], nn.Module | None],
        /,
        *example_inputs: Any,
        atol: float = ATOL,
        **example_keywords: Any,
    ) -> _Self:
        """Convert the model without changing its outputs, and return a wrapper of the new model.

        Use it to merge a LoRA adapter, fuse convolutions or compile, and keep the calibration. It
        raises an error if the outputs change, as they do after quantisation; calibrate such a model
        anew. The comparison runs with TF32 off.

        Args:
            function: Takes the model, and returns the new one or changes it in place.
            *example_inputs: A batch of real inputs, on which the old and the new model are
                compared.
            atol: How far an output may move, beyond the rounding of the model's dtype.
            **example_keywords: The model's keyword arguments for that batch.
        """
        if not self._has_module:
            raise TypeError(
                "convert compares two modules, but this wrapper's model is no nn.Module. Load its "
                "calibration onto the module first."
            )
        if not (example_inputs or example_keywords):
            raise TypeError("convert got no inputs; pass a batch of them after the function.")
        self._require_fitted_parts()
        with torch.no_grad():
            call = self._read_call(example_inputs, example_keywords)
            self._run(*copied(call))  # it checks the model and the call
        model, calibration = convert_model(self._calibration, self._network(), function, call, atol)
        wrapper = self._around(model, calibration, self.output_fn, self.check_weights)
        wrapper.training = self.training
        return wrapper
