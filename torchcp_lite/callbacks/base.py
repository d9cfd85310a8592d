"""When, in a Trainer's life, to calibrate, measure and predict."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from .._checks.loaders import share_rows
from .._core.errors import StaleCalibrationError, inform, warn
from .._core.modules import clear_caches
from .._core.state import FittedModule
from .._engine.batches import BatchFn
from .._engine.fingerprint import Identifier
from .._engine.fitting import FitOptions, check_loaders, check_row_count, fit_pipeline
from .._engine.inner import describe_inner
from .._engine.loaders import Loader
from .._engine.network import Network, OutputFn, has_forward, sole_predictor
from .._engine.pipeline import Pipeline
from .._engine.precision import half_dtypes, precision
from .._engine.records import Record, state_key
from .._engine.tokens import DecoderInputs
from ..calibration import Calibrator
from ..conformal import DriftMonitor
from .both_packages import Callback
from .data import NO_DATA, Found, find_calibration_rows, find_training_rows, loaders_in, one_loader
from .fit_end import FitEnd
from .keeper import Keeper
from .loggers import upload_again
from .predicting import PredictStep, predict
from .processes import all_gather, check_strategy, on_each_rank, with_the_weights
from .reader import TrainerReader, evaluating
from .save_log import SaveLog
from .sharding import is_indexed
from .weights import buffers_kept, share_buffers, warn_if_changing


class PipelineCallback(Callback):
    """The base of both callbacks: when to calibrate, and for which weights."""

    #: In a module without ``forward``, the submodule that its step was seen to predict with.
    _submodule: str | None = None
    _warned_of_alignment = False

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
        self.figures = figures
        self._keeper, self._options = Keeper(pipeline, output_fn, check_weights), options
        self.class_names = class_names
        self._saves: SaveLog | None = None
        self._rows: Found | None = None  # those of the last calibration or fit

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, if there is one."""
        return self._keeper.pipeline.calibrator

    @property
    def class_names(self) -> Sequence[str] | None:
        """Those that were given, or that came with a loaded calibration."""
        return self._keeper.pipeline.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self._keeper.name_classes(names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        names = vars(self).pop("class_names", None)  # older pickles hold them here
        if names and not self._keeper.pipeline.task.regression:
            self.class_names = names

    @property
    def state_key(self) -> str:
        return state_key(self.name)

    def state_dict(self) -> Record:
        return self._keeper.record()

    def load_state_dict(self, state_dict: Record) -> None:
        if state_dict and self._saves is None:  # a resumed fit would copy it into new files
            self._keeper.load(state_dict)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._saves is not None:
            self._saves.save_into(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._saves is not None:
            self._saves.resume_from(checkpoint)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        check_strategy(trainer)
        self._submodule, self._warned_of_alignment = None, False
        self._saves = SaveLog.attach(trainer) if stage == "fit" else None
        ours = _ours(trainer)
        earlier = {part for other in ours[: ours.index(self)] for part in other._fitted_parts()}
        if earlier & self._fitted_parts():  # one calibrator given to two callbacks
            self._keeper.unshare()

    def _fitted_parts(self) -> set[FittedModule]:
        pipeline = self._keeper.pipeline
        own = {
            module for module in pipeline.modules() if isinstance(module, Calibrator | DriftMonitor)
        }
        return {part for part in own | set(pipeline.parts()) if part.learns}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._keeper.clear()
        self._rows = self._find_rows(trainer, pl_module, remembered=False)
        if self._rows is None:
            raise ValueError(f"{type(self).__name__} found no calibration data. {NO_DATA}")
        loader, head_loader = self._rows.loader, self._head_rows(trainer)
        check_loaders(self._keeper.pipeline, loader, head_loader, self._options)
        if is_indexed(loader) and (rows := len(getattr(loader, "dataset", ()))) > 1:
            check_row_count(self._keeper.pipeline, rows, head_loader, self._options)
        self._dry_run(trainer, pl_module)
        if self._saves is not None and self is _ours(trainer)[0]:
            self._saves.begin()

    def _dry_run(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._rows is not None
        with buffers_kept(module), self._reading(trainer, module, report=True) as reader:
            for loader in (self._rows.loader, self._head_rows(trainer)):
                if loader is not None:
                    reader.dry_run(self._keeper.pipeline, loader)
        clear_caches(module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        training = loaders_in(trainer.train_dataloader)
        if self._rows and any(share_rows(self._rows.loader, loader) for loader in training):
            warn(
                "The calibration rows are also training rows, so the guarantee does not hold: "
                "the model will look better on them than on new rows. Hold some rows out."
            )

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # Only this hook sees the final weights whatever the order of callbacks (EMA, SWA).
        saves, self._saves = self._saves, None
        if saves is None:
            return
        last = self is _ours(trainer)[-1]
        if last:
            saves.finish()
        calibrate = functools.partial(self._calibrate, trainer, pl_module)
        end = FitEnd(trainer, self._keeper, self.state_key, saves, calibrate)
        end.run()
        if last:  # only now do the files hold every callback's calibration
            upload_again(trainer, saves.rewritten)
        end.report(f"{type(self).__name__} {self.name!r}")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._ensure_calibrated(trainer, pl_module)

    def on_predict_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._follow_weights(trainer, pl_module)
        wrapper = self._keeper.wrap(pl_module)
        unpack = self._reader(trainer, pl_module).unpack
        unpack.choice = tuple(self._keeper.run.get("inputs", ()))
        decoder = DecoderInputs(pl_module, unpack.inputs, -1)
        PredictStep.attach(
            pl_module, self.name, functools.partial(predict, wrapper, unpack, decoder)
        )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        PredictStep.detach(pl_module)
        if self._saves is not None:
            self._saves.detach()
            self._saves = None

    def _follow_weights(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether hooks that ran after ours put in other weights, which are then calibrated."""
        other = any(all_gather(trainer, lambda: bool(self._keeper.problem(module, thorough=True))))
        if other:
            self._ensure_calibrated(trainer, module)
        return other

    def _ensure_calibrated(self, trainer: Trainer, module: LightningModule) -> None:
        share_buffers(trainer, module)
        problem, binding = self._keeper.problem(module, thorough=True), self._keeper.binding
        made_in, now = self._keeper.run, _run_settings(trainer)
        if problem is None and made_in["fast_dev_run"] and not now["fast_dev_run"]:
            problem = StaleCalibrationError("The calibration comes from a fast_dev_run")
        if self.recalibrate:
            problem = problem or ValueError("recalibrate=True asks for a new calibration")
        with trainer.precision_plugin.forward_context():
            rounding = precision(trainer.strategy.root_device, half_dtypes(module))
        coarser = binding is not None and binding.is_coarser(rounding)
        unusable = any(all_gather(trainer, lambda: problem is not None))
        if not (unusable or coarser):
            return
        self._rows = self._find_rows(trainer, module, remembered=True)
        if self._rows is None and not unusable:
            warn(
                f"The calibration was made at precision {made_in['precision']}, and rounding to "
                f"{now['precision']} can lower coverage. To calibrate again: {NO_DATA}"
            )
            return
        if self._rows is None:
            problem = problem or StaleCalibrationError("Another rank has no calibration")
            raise type(problem)(f"{problem}, and there is no data to calibrate on. {NO_DATA}")
        warn_if_changing(trainer, self._calibrate(trainer, module, report=True))
        self._keeper.handoff.send(trainer, self.state_dict())
        if trainer.is_global_zero:
            inform(
                f"{type(self).__name__} has calibrated these weights now, and no checkpoint holds "
                'that. To keep it, call trainer.save_checkpoint("calibrated.ckpt") afterwards.'
            )

    def _find_rows(
        self, trainer: Trainer, module: LightningModule, remembered: bool
    ) -> Found | None:
        if self.dataloader is not None:
            return Found(self.dataloader)
        search = functools.partial(find_calibration_rows, trainer, module)
        found = on_each_rank(trainer, search) or (self._rows if remembered else None)
        if found is not None and found.is_validation and trainer.is_global_zero:
            warn(
                f"{type(self).__name__} is calibrating on the validation loader. Rows that chose "
                f"the checkpoint or the settings make the guarantee approximate. {NO_DATA}"
            )
        return found

    def _head_rows(self, trainer: Trainer) -> Loader | None:
        if self._head_learns_from_training:
            return on_each_rank(trainer, lambda: find_training_rows(trainer))
        return self.head_loader

    def _reader(self, trainer: Trainer, module: LightningModule) -> TrainerReader:
        pipeline, submodule = self._keeper.pipeline, None
        if self.output_fn is None and not has_forward(module):
            stored = pipeline.fit_metadata.get("submodule") if self._keeper.binding else None
            self._submodule = submodule = self._submodule or stored or sole_predictor(module, None)
        network = Network(module, self.output_fn, submodule=submodule)
        return TrainerReader(trainer, network, self.batch_fn, pipeline, self.sharded)

    @contextmanager
    def _reading(
        self, trainer: Trainer, module: LightningModule, report: bool = False
    ) -> Iterator[TrainerReader]:
        reader = self._reader(trainer, module)
        if report and trainer.is_global_zero:
            reader.report = lambda batch: inform(f"{type(self).__name__} reads {batch.in_words()}.")
        with torch.inference_mode(False), torch.no_grad(), evaluating(trainer, module):
            yield reader

    def _calibrate(
        self, trainer: Trainer, module: LightningModule, report: bool = False
    ) -> list[str]:
        """Gives the names of buffers that running the model changes."""
        assert self._rows is not None
        head_loader, pipeline = self._head_rows(trainer), self._keeper.pipeline
        loader, batches = self._rows.loader, _run_settings(trainer)["fast_dev_run"]
        on_each_rank(trainer, lambda: check_loaders(pipeline, loader, head_loader, self._options))
        clear_caches(module)
        identifier = Identifier(module)
        with buffers_kept(module) as changed, self._reading(trainer, module, report) as reader:
            reader.most_batches, reader.handed_to = max(2, batches) if batches else None, []
            sources = reader.source(loader), reader.head_source(head_loader)
            fit_pipeline(pipeline, *sources, self._options, trained=not batches)
            pipeline.to(module.device)
        inputs = next(filter(None, reader.all_gather(lambda: list(reader.unpack.choice))), [])
        identity = with_the_weights(trainer, identifier.identity)
        name = reader.sole_child()
        inner = with_the_weights(
            trainer, lambda: describe_inner(module, name, identity, pipeline) if name else {}
        )
        run = {**_run_settings(trainer), "inputs": inputs, "load_hook": True}
        self._keeper.bind(identity, run, inner)
        problem = reader.alignment and reader.alignment.problem
        if problem and trainer.is_global_zero and not self._warned_of_alignment:
            self._warned_of_alignment = True  # once for all of a run's checkpoints
            warn(problem)
        return changed


def _ours(trainer: Any) -> list[PipelineCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, PipelineCallback)]


def _run_settings(trainer: Trainer) -> dict[str, Any]:
    return {
        "precision": str(trainer.precision),
        "fast_dev_run": int(getattr(trainer, "fast_dev_run", 0)),
    }
