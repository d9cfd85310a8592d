"""When, in a Trainer's life, to calibrate, measure and predict."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch import nn

from .._binding.calibration import Calibration
from .._binding.loader_checks import check_loaders, check_row_count
from .._binding.records import Record, state_key
from .._data.batches import Batch, BatchFn
from .._data.loaders import Loader
from .._errors import StaleCalibrationError, inform
from .._fit.fitting import FitOptions
from .._fit.pipeline import Pipeline
from .._model.loading import load_weights, overrides
from .._model.network import Network, NoForwardError, OutputFn, function_name, has_forward
from .._model.side_effects import plain_attributes
from .._model.weights import share_buffers
from .._running.class_order import check_class_order
from .._running.decoder_inputs import DecoderInputs
from .._running.reader import Reader
from .._storage import older_formats
from .._storage.fitted_module import FittedModule
from ..calibration import Calibrator
from ..conformal import DriftMonitor
from ..wrappers import CalibratedModel, ConformalModel
from ..wrappers.files import INPUT_HOOKS
from ..wrappers.wrapper import Wrapper
from .checkpoints.fit_end import FitEnd
from .checkpoints.save_log import SaveLog, WeightsOnlySave
from .data.finding import NO_DATA, find_training_rows, one_loader
from .data.held_out import DataCallback, RedrawnError
from .handoff import Handoff
from .measuring.loggers import upload_again
from .steps.stand_ins import PredictStep, predict
from .trainer_runtime import check_strategy

_TRANSIENT = ("_wrapper", "_run", "_due", "_checked", "_overlap", "_trained_module", "_rows")


class PipelineCallback(DataCallback):
    """The base of both callbacks: when to calibrate, and for which weights."""

    #: In a module without ``forward``, the submodule that its step was seen to predict with.
    _submodule: str | None = None
    _wrapper: Wrapper | None = None
    #: What a ``test`` or ``predict`` has left to do until the module's own start hooks have run.
    _due: Callable[[], None] | None = None
    #: The averaged weights of a checkpoint that is being loaded for ``test`` or ``predict``.
    _averaged: Mapping[str, Any] | None = None
    _tried_a_batch = _told_of_hooks = False

    def __init__(
        self,
        pipeline: Pipeline,
        options: FitOptions,
        *,
        name: str,
        dataloader: Loader | None,
        head_loader: Loader | Literal["train"] | None,
        batch_fn: BatchFn | None,
        output_fn: OutputFn | None,
        sharded: bool | None,
        recalibrate: bool,
        figures: bool,
        check_weights: bool,
        check_data: bool,
        class_names: Sequence[str] | None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a non-empty string, got {name!r}.")
        self.name, self.batch_fn, self.output_fn = name, batch_fn, output_fn
        self.dataloader = None if dataloader is None else one_loader(dataloader, "dataloader")
        self._head_learns_from_training = isinstance(head_loader, str) and head_loader == "train"
        own_rows = head_loader is not None and not self._head_learns_from_training
        self.head_loader = one_loader(head_loader, "head_loader") if own_rows else None
        self.sharded, self.recalibrate = sharded, recalibrate
        self.figures, self.check_data = figures, bool(check_data)
        pipeline.output_fn_name = function_name(output_fn)
        self._own_calibration, self._handoff = Calibration(pipeline), Handoff()
        self._options, self._check_weights = options, check_weights
        self.class_names = class_names
        self._saves: SaveLog | None = None

    @property
    def _calibration(self) -> Calibration:
        """The calibration, with whatever a spawned or forked rank has fitted meanwhile."""
        if (record := self._handoff.receive()) is not None:
            self._load(record)
        return self._own_calibration

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, if there is one."""
        return self._calibration.pipeline.calibrator

    @property
    def class_names(self) -> Sequence[str] | None:
        """Those that were given, or that came with a loaded calibration."""
        return self._calibration.pipeline.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self._calibration.pipeline.name_classes(names)
        self._given_names, self._wrapper = self._calibration.pipeline.class_names, None

    def __getstate__(self) -> dict[str, Any]:
        state = {"_own_calibration": self._calibration, **vars(self)}
        return {name: value for name, value in state.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(older_formats.upgraded_callback(state))

    @property
    def state_key(self) -> str:
        return state_key(self.name)

    def state_dict(self) -> Record:
        return self._calibration.to_record()

    def load_state_dict(self, state_dict: Record) -> None:
        if state_dict and self._saves is None:  # a resumed fit would copy it into new files
            self._handoff.receive()  # anything that waits there is older
            self._load(state_dict)

    def _load(self, record: Record) -> None:
        self._own_calibration.pipeline.class_names = self._given_names  # not an earlier record's
        self._own_calibration.from_record(record, strict=False)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if self._saves is not None:
            self._saves.save_into(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if self._saves is not None:
            self._saves.resume_from(checkpoint)
        elif "current_model_state" in checkpoint and trainer.state.fn != "validate":
            # WeightAveraging loads the weights to train on, but the file stands for the others.
            self._averaged = checkpoint["state_dict"]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_strategy(trainer)
        super().setup(trainer, pl_module, stage)
        self._submodule, self._saves = None, SaveLog.attach(trainer) if stage == "fit" else None
        self._tried_a_batch = self._told_of_hooks = False
        ours = _ours(trainer)
        vars(trainer.strategy).setdefault(
            "save_checkpoint", WeightsOnlySave(trainer.strategy, ours)
        )
        earlier = {part for other in ours[: ours.index(self)] for part in other._fitted_parts()}
        if earlier & self._fitted_parts():  # one calibrator was given to two callbacks
            self._own_calibration = self._calibration.copy()

    def _fitted_parts(self) -> set[FittedModule]:
        pipeline = self._calibration.pipeline
        nested = {
            part for part in pipeline.modules() if isinstance(part, Calibrator | DriftMonitor)
        }
        return {part for part in nested | set(pipeline.parts()) if part._learns}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._calibration.clear()
        self._rows = self._find_rows(trainer, remembered=False)
        if self._rows is None:
            raise ValueError(f"{type(self).__name__} found no calibration data. {NO_DATA}")
        for check in (check_loaders, check_row_count):
            check(self._calibration.pipeline, *self._loaders(trainer), self._options)
        if self._saves is not None and self is _ours(trainer)[0]:
            self._saves.begin()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._before_training(trainer)
        self._compare_with_training(trainer, batch)

    def _before_training(self, trainer: Trainer) -> None:
        """Try a batch, once the module's own start hooks have made all that its forward needs."""
        if not self._tried_a_batch:
            self._tried_a_batch = True
            self._try_first_batches(trainer)

    def _try_first_batches(self, trainer: Trainer) -> None:
        loaders = [loader for loader in self._loaders(trainer) if loader is not None]
        self._calibration.try_first_batches(
            self._network(trainer),
            self._runtime(trainer),
            loaders,
            self.batch_fn,
            self._report if trainer.is_global_zero else None,
        )
        self._check_samples(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # Only this hook sees the final weights whatever the order of callbacks (EMA, SWA).
        saves, self._saves = self._saves, None
        if saves is None:
            return
        last = self is _ours(trainer)[-1]
        if last:
            saves.finish()
        calibrate = functools.partial(self._calibrate, trainer)
        end = FitEnd(self._runtime(trainer), self._calibration, self.state_key, saves, calibrate)
        end.run(self._handoff)
        if last:  # only now do the files hold every callback's calibration
            upload_again(trainer, saves.rewritten)
        end.report(f"{type(self).__name__} {self.name!r}")

    def _calibrate(self, trainer: Trainer, report: bool = False) -> None:
        """Fit to the module's present weights."""
        self._raise_refusal(trainer)
        self._check_samples(trainer)
        self._calibration.fit(
            self._network(trainer),
            self._runtime(trainer),
            *self._loaders(trainer),
            batch_fn=self.batch_fn,
            options=self._options,
            report=self._report if report else None,
            check_weights=self._check_weights,
            check_data=False,  # once will do for all the checkpoints
        )
        if self._calibration.record["run"]["input_hooks"] and not self._told_of_hooks:
            self._told_of_hooks = True
            if trainer.is_global_zero:
                inform(INPUT_HOOKS)

    def _raise_refusal(self, trainer: Trainer) -> None:
        """Raise on all ranks what any has found."""
        for refusal in filter(None, self._runtime(trainer).all_gather(lambda: self._refusal)):
            self._calibration.clear()
            raise ValueError(refusal)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._prepare(trainer)

    def on_predict_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._calibrate_if_due(trainer.world_size > 1)

    def _prepare(self, trainer: Trainer) -> None:
        """Begin a ``test`` or ``predict``. Hooks that come after ours may yet change the model."""
        module, stage = trainer.lightning_module, "test" if trainer.testing else "predict"
        if self._averaged is not None:
            load_weights(module, self._averaged)
        hooked = any(overrides(module, f"on_{stage}{when}_start") for when in ("", "_epoch"))
        before = plain_attributes(module) if hooked else None

        def ensure() -> None:
            self._ensure_calibrated(trainer, changed=hooked and plain_attributes(module) != before)

        self._due = ensure

    def _calibrate_if_due(self, now: bool = True) -> None:
        """One process can wait for its first batch. Of several, some may never get one."""
        if now and self._due is not None:
            due, self._due = self._due, None
            due()

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx:
            return
        self._calibrate_if_due()
        unpack = self._reader(trainer).unpack
        unpack.choice = tuple(self._calibration.record.get("run", {}).get("inputs", ()))
        decoder = DecoderInputs(pl_module, unpack.inputs, -1)
        step = functools.partial(predict, self._wrap(pl_module), unpack, decoder)
        PredictStep.attach(pl_module, self.name, step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        PredictStep.detach(pl_module)
        self._due = self._averaged = None
        super().teardown(trainer, pl_module, stage)
        if self._saves is not None:
            self._saves.detach()
            self._saves = None

    def _wrap(self, model: nn.Module) -> Wrapper:
        """Give the fitted wrapper around ``model``, which later calibrations leave as it is."""
        self._calibrate_if_due()
        calibration, wrapper = self._calibration, self._wrapper
        pipeline = calibration.pipeline
        if wrapper and (
            wrapper.model is not model or wrapper._calibration.record is not calibration.record
        ):
            wrapper = None
        # A predict_step may ask for each batch, so a quick look will do for a known wrapper.
        look = self._check_weights or not pipeline._adapts
        current = wrapper and not (
            calibration.changed_parts() or wrapper._calibration.difference(model, look=look)
        )
        if not current and (problem := calibration.problem(model, thorough=True)):
            raise type(problem)(
                f"{problem}. Run trainer.fit, trainer.test or trainer.predict on this model "
                "first, or use from_checkpoint."
            )
        if wrapper is None:
            # Updates of a rule that adapts must reach the callback, and its checkpoints.
            own = calibration.copy(pipeline.rule if pipeline._adapts else None, model=model)
            kind = CalibratedModel if pipeline.rule is None else ConformalModel
            wrapper = self._wrapper = kind._around(model, own, self.output_fn, self._check_weights)
        return wrapper

    def _follow_weights(self, trainer: Trainer) -> bool:
        """Calibrate again if hooks that ran after ours put in other weights, and tell if so."""
        module, gather = trainer.lightning_module, self._runtime(trainer).all_gather
        other = any(gather(lambda: bool(self._calibration.problem(module, thorough=True))))
        if other:
            self._ensure_calibrated(trainer)
        return other

    def _ensure_calibrated(self, trainer: Trainer, changed: bool = False) -> None:
        """Calibrate unless the stored calibration can serve, and the module has not ``changed``."""
        runtime, calibration = self._runtime(trainer), self._calibration
        share_buffers(runtime, runtime.module)
        problem = calibration.problem(runtime.module, thorough=True)
        trial = calibration.record.get("run", {}).get("fast_dev_run")
        if problem is None and trial and not runtime.settings()["fast_dev_run"]:
            problem = StaleCalibrationError("The calibration comes from a fast_dev_run")
        if self.recalibrate:
            problem = problem or ValueError("recalibrate=True asks for a new calibration")
        unusable = any(runtime.all_gather(lambda: problem is not None))
        if not (unusable or any(runtime.all_gather(lambda: changed))):
            return
        try:
            found = self._find_held_out(trainer)
        except RedrawnError:
            if unusable:
                raise
            found = False
        if not found and unusable:
            problem = problem or StaleCalibrationError("Another rank has no calibration")
            raise type(problem)(f"{problem}, and there is no data to calibrate on. {NO_DATA}")
        if not found:
            return
        self._calibrate(trainer, report=trainer.is_global_zero)
        self._handoff.send(trainer, self.state_dict())
        if trainer.is_global_zero:
            inform(
                f"{type(self).__name__} has calibrated these weights now, and no checkpoint holds "
                'that. To keep it, call trainer.save_checkpoint("calibrated.ckpt") afterwards.'
            )

    def _loaders(self, trainer: Trainer) -> tuple[Loader, Loader | None]:
        """Give the calibration loader, and the head's if it has its own."""
        assert self._rows is not None
        head_loader = self.head_loader
        if self._head_learns_from_training:
            head_loader = self._runtime(trainer).on_each_rank(lambda: find_training_rows(trainer))
        return self._rows.loader, head_loader

    def _network(self, trainer: Trainer) -> Network:
        module, calibration = trainer.lightning_module, self._calibration
        if self.output_fn is not None or has_forward(module):
            return Network(module, self.output_fn)
        stored = calibration.pipeline.call.get("submodule") if calibration.watch else None
        network = Network(module, None, submodule=self._submodule or stored).with_callee()
        self._submodule = network.submodule
        return network

    def _reader(self, trainer: Trainer) -> Reader:
        pipeline = self._calibration.pipeline
        reader = Reader(pipeline, self._network(trainer), self._runtime(trainer), self.batch_fn)
        reader.keeps_images = self.figures and trainer.testing
        return reader

    def _check_labels(self, trainer: Trainer, loader: Loader) -> None:
        with suppress(NoForwardError), self._runtime(trainer).evaluating():
            check_class_order(self._reader(trainer), loader)

    def _report(self, batch: Batch) -> None:
        inform(f"{type(self).__name__} reads {batch.in_words()}.")


def _ours(trainer: Any) -> list[PipelineCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, PipelineCallback)]
