"""What the callbacks do around validation and test steps: check against them, and log metrics."""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from ..._data.indices import share_indices
from ..._data.loaders import is_indexed
from ..._data.readings import NoTargetError
from ..._data.unpacker import Unpacker
from ..._errors import BadSamplesError, warn
from ..._fit.evaluation import Evaluation, Summary
from ..._inputs.containers import copied
from ..._inputs.samples import Samples
from ..._model.network import NoForwardError, has_forward, predicting_children
from ..._model.tracer import Recording
from ..._model.weights import buffers_kept
from ..._running.loader_outputs import LoaderOutputs
from ..._running.reader import in_pieces
from ..base import PipelineCallback
from ..data.finding import loaders_in, one_loader
from ..lightning_private import merges_batches, running_loaders
from ..steps.stand_ins import NextStep
from ..steps.step_check import Difference, StepCheck, step_difference
from ..steps.step_outputs import StepOutputs
from .loggers import log_test_figures, log_values, suffix
from .validation import ValidationTally

_WARNED: "weakref.WeakSet[LightningModule]" = weakref.WeakSet()  # once, however many callbacks
_UNLIKE_THE_STEP = (
    "The callback calls the module on the first entries of a batch. If your own step takes other "
    "entries, pass a batch_fn. If it does more than call the module, pass an output_fn."
)


@dataclass
class _Run:
    """What one call of ``fit``, ``validate`` or ``test`` has seen."""

    #: Whether the module has no ``forward``, and a step has yet to show which submodule predicts.
    awaits_step: bool = False
    check_due: bool = True
    outputs: StepOutputs | None = None
    #: The batch of the step in progress, as it was before it, and the recording if one is made.
    raw: Any = None
    recording: Recording | None = None
    checked_rows: Samples | None = None
    #: Whether this epoch's rows come from its steps, and by loader their count and their sums.
    collecting: bool = False
    counts: Counter[int] = field(default_factory=Counter)
    tallies: dict[int, Any] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    #: Whether this epoch logs metrics.
    measuring: bool = False
    #: Whether every rank is sure to get a validation batch, so that all can work together there.
    all_have_batches: bool = False
    #: By loader, each process's tally from a validation pass of our own.
    shares: list[list[ValidationTally]] | None = None


class MeasuringCallback(PipelineCallback):
    """Adds the hooks around validation and test steps."""

    log_validation = False
    _run: _Run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._run = _Run()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        NextStep.withdraw(pl_module)
        self._run = _Run()

    def _try_first_batches(self, trainer: Trainer) -> None:
        with self._first_call():
            super()._try_first_batches(trainer)

    @contextmanager
    def _first_call(self) -> Iterator[None]:
        """Add advice to an error that may come from calling the module unlike its own step."""
        try:
            yield
        except NoForwardError:
            self._run.awaits_step = True
        except (RuntimeError, TypeError, ValueError) as error:
            # Any other subclass, such as that for a lack of memory, names its cause already.
            general = type(error) in (RuntimeError, TypeError, ValueError, BadSamplesError)
            if self.output_fn is not None or not general:
                raise
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{error}\n\n{_UNLIKE_THE_STEP}") from error

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.check_due = True  # an untrained network may have hidden a difference

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._run.awaits_step:
            self._before_step(trainer, "training_step", batch, batch_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._run.awaits_step:
            self._check_step(trainer, "training_step", 0)
            self._run.check_due = True
            self._finish_setup(trainer)

    def _finish_setup(self, trainer: Trainer) -> None:
        """Do what had to wait for a step, or raise if that showed no submodule that predicts."""
        if self._run.awaits_step:
            self._run.awaits_step = False
            (self._ensure_calibrated if trainer.testing else super()._try_first_batches)(trainer)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._raise_refusal(trainer)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(trainer, self.log_validation and not trainer.sanity_checking)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.sanity_checking and self._run.all_have_batches:
            self._before_training(trainer)
        self._before_step(trainer, "validation_step", batch, batch_idx)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._check_step(trainer, "validation_step", dataloader_idx)
        if (rows := self._rows_of_step(trainer, dataloader_idx)) is not None:
            self._run.tallies.setdefault(dataloader_idx, self._new_tally()).extend(in_pieces(rows))
        # WeightAveraging may have put the other weights back by the end of the epoch.
        if self._run.all_have_batches:
            self._validate_on_own_passes(trainer)

    def _validate_on_own_passes(self, trainer: Trainer) -> None:
        """Measure the validation loaders ourselves, if the steps' outputs cannot be used."""
        run = self._run
        if run.measuring and not run.collecting and run.shares is None:
            with buffers_kept(trainer.lightning_module), self._own_passes(trainer) as sources:
                run.shares = [s.read("Measuring", self._new_tally().extend) for s in sources]

    def _new_tally(self) -> ValidationTally:
        return ValidationTally(self._calibration.pipeline, self._options)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._validate_on_own_passes(trainer)
        run = self._run
        shares = dict(enumerate(run.shares or ())) or {i: [one] for i, one in run.tallies.items()}
        for index, tallies in shares.items():
            values = self._new_tally().values(tallies)
            log_values(pl_module, self.name, values, suffix(trainer, index))
        run.tallies, run.shares = {}, None

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._prepare(trainer)
        self._start_epoch(trainer, True)

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        with self._first_call():
            self._calibrate_if_due(trainer.world_size > 1)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        with self._first_call():
            self._calibrate_if_due()
        self._before_step(trainer, "test_step", batch, batch_idx)

    def on_test_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        run = self._run
        self._check_step(trainer, "test_step", dataloader_idx)
        if trainer.world_size == 1:  # else the ranks may not all get here
            self._finish_setup(trainer)
        if (rows := self._rows_of_step(trainer, dataloader_idx)) is not None:
            run.evaluation = run.evaluation or Evaluation(self._calibration.pipeline)
            summary = run.evaluation.summarise(in_pieces(rows))
            run.tallies.setdefault(dataloader_idx, Summary()).add(summary)

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._raise_refusal(trainer)
        self._calibrate_if_due()
        self._finish_setup(trainer)
        run, recalibrated = self._run, self._follow_weights(trainer)
        tested = loaders_in(trainer.test_dataloaders)
        held_out = self._rows.loader if self._rows and self.check_data else ()
        if any(loader is held_out or share_indices(held_out, loader) for loader in tested):
            warn(
                "The test samples are also calibration samples, so the test metrics are optimistic."
            )
        evaluation = Evaluation(self._calibration.pipeline)
        summaries = [run.tallies.get(i, Summary()) for i in range(len(running_loaders(trainer)))]
        if recalibrated or not run.collecting:
            with self._own_passes(trainer) as sources:
                summaries = [evaluation.over(source) for source in sources]
        for index, summary in enumerate(summaries):
            if not summary.sums:
                warn(
                    f"Test loader {index} gave no labelled samples, so {self.name!r} logs nothing."
                )
                continue
            log_values(pl_module, self.name, evaluation.values(summary), suffix(trainer, index))
            if self.figures:
                tag = f"{self.name}/{{}}{suffix(trainer, index)}"
                log_test_figures(trainer, evaluation, summary, tag, self.class_names)

    @contextmanager
    def _own_passes(self, trainer: Trainer) -> Iterator[list[LoaderOutputs]]:
        """Give the outputs for each loader of the running loop, within the Trainer's limit."""
        reader, sources = self._reader(trainer), []
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        own = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        lengths = reader.runtime.broadcast(own)
        name = f"The {'test' if trainer.testing else 'validation'} loader"
        for index, (loader, count) in enumerate(
            zip(running_loaders(trainer), lengths, strict=True)
        ):
            limited = (isinstance(limit, int) or limit < 1) and math.isfinite(count)
            most = int(count) * trainer.world_size if limited else None
            sources.append(LoaderOutputs(reader, one_loader(loader, name), most, index, False))
        with reader.runtime.evaluating():
            yield sources

    def _start_epoch(self, trainer: Trainer, measuring: bool) -> None:
        run, merged = self._run, merges_batches(trainer)
        # Several processes repeat samples to even out the ranks, so they make a pass of their own.
        run.measuring, run.collecting = (
            measuring,
            measuring and trainer.world_size == 1 and not merged,
        )
        run.counts, run.tallies, run.check_due = Counter(), {}, run.check_due and not merged
        if trainer.sanity_checking or (measuring and trainer.validating):
            first = running_loaders(trainer)[0]
            known = all(map(is_indexed, running_loaders(trainer))) and bool(sized_len(first))
            alone = trainer.sanity_checking and trainer.world_size == 1
            run.all_have_batches = alone or all(self._runtime(trainer).all_gather(lambda: known))

    def _before_step(self, trainer: Trainer, step: str, batch: Any, batch_idx: int) -> None:
        """Copy the batch, and get ready to record the step or to catch its output."""
        run, module = self._run, trainer.lightning_module
        if not (run.check_due or run.collecting):
            return
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            run.collecting = run.check_due = False  # the step fetches its own batches
            return
        try:
            run.raw = copied(batch)
        except (RuntimeError, TypeError):  # an object that cannot be copied is loaded again instead
            run.collecting = run.check_due = False
            return
        contexts = []
        if run.collecting and not run.awaits_step:
            with suppress(NoForwardError):  # then this step is to show which submodule predicts
                contexts = self._step_outputs(trainer).contexts(first=batch_idx == 0)
        if run.check_due:
            run.recording = Recording(module, batch)
            contexts = [*contexts, run.recording.running()]
        if contexts:
            NextStep(module, step, contexts)

    def _step_outputs(self, trainer: Trainer) -> StepOutputs:
        if self._run.outputs is None:
            in_training = trainer.state.fn == "fit"
            self._run.outputs = StepOutputs(self._reader(trainer), in_training=in_training)
        return self._run.outputs

    def _rows_of_step(self, trainer: Trainer, loader: int) -> Samples | None:
        run = self._run
        raw, rows, run.raw, run.checked_rows = run.raw, run.checked_rows, None, None
        if not run.collecting:
            return None
        if rows is None:
            try:
                rows = self._step_outputs(trainer).rows(raw, run.counts[loader])[1]
            except NoTargetError:
                return None
        if str(trainer.precision).endswith("16-true"):
            # The Trainer has rounded every number in the batch, and only inputs may be.
            exact = not rows.target.is_floating_point() and rows.weights is None
            run.collecting = exact and self.batch_fn is None
        run.counts[loader] += len(rows)
        return rows if run.collecting and len(rows) else None

    def _check_step(self, trainer: Trainer, step: str, loader: int) -> None:
        """Compare the recorded step, if there is one, with our own call."""
        run, recording, self._run.recording = self._run, self._run.recording, None
        module = trainer.lightning_module
        if recording is None:
            return
        run.check_due = False
        if self.output_fn is None and not has_forward(module) and self._submodule is None:
            self._learn_submodule(module, recording, step)
        if step == "training_step":
            return
        with ExitStack() as stack:
            try:
                outputs = self._step_outputs(trainer)
                stack.enter_context(outputs.reader.lockstep.together())
                batch, run.checked_rows = outputs.rows(run.raw, run.counts[loader])
            except Exception:  # fitting reports a real fault; a check must not stop the run
                return
            if self.output_fn is None and outputs.pipeline.task.follows_steps:
                found = step_difference(step, recording, run.raw, batch, run.checked_rows, outputs)
                self._object(trainer, found)

    def _object(self, trainer: Trainer, difference: Difference | None) -> None:
        """Refuse before training. Later, only a false guarantee is worth more than a warning."""
        module = trainer.lightning_module
        if difference is None:
            return
        if trainer.sanity_checking or difference.other_samples:
            self._refusal = difference.message
        if not trainer.sanity_checking and not (difference.other_samples and trainer.testing):
            if module not in _WARNED and trainer.is_global_zero:
                warn(difference.message)
            _WARNED.add(module)

    def _learn_submodule(self, module: LightningModule, recording: Recording, step: str) -> None:
        try:
            batch = Unpacker(None, self.batch_fn).readings(self._run.raw, labelled=True)[0][0]
        except ValueError:
            return
        check = StepCheck(recording, self._run.raw, batch, self._calibration.pipeline)
        self._submodule = check.sole_submodule()
        in_doubt = self._submodule is None and len(predicting_children(module)) > 1
        if in_doubt and not self._calibration.watch and (advice := check.advice(step)):
            raise ValueError(f"{type(module).__name__} has no forward, and {advice}")
