"""What a callback does around the module's steps: checking a step, and taking the steps' outputs.

A step is checked against *our call*, which is the callback's own call of the model on that batch.
"""

import inspect
import weakref
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import LightningModule

from ..._data.readings import NoTargetError
from ..._data.unpacker import Unpacker
from ..._errors import warn
from ..._inputs.containers import copied
from ..._inputs.samples import Samples
from ..._model.network import NoForwardError, has_forward, predicting_children
from ..._model.tracer import Recording
from ..lightning_private import merges_batches
from ..run_state import RunState
from ..trainer_runtime import rounds_batches
from .stand_ins import NextStep
from .step_check import Mismatch, StepPrediction, find_mismatch
from .step_outputs import StepOutputs

#: The modules that were warned of a mismatch. Each is warned once, however many callbacks it has.
_WARNED: "weakref.WeakSet[LightningModule]" = weakref.WeakSet()


class StepObserver:
    """Records a step now and then to compare it with our call, and collects the steps' outputs.

    For each step, call :meth:`before_step`, and after it :meth:`check_step` and
    :meth:`take_samples`.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        #: Whether this epoch's samples come from its steps. It turns False if they cannot.
        self.is_collecting = False
        self._is_check_due = True
        self._outputs: StepOutputs | None = None
        self._n_samples = Counter[int]()  # in this epoch, by the loader's index
        # About the step in progress: a copy of the batch from before the step, the recording if one
        # is made, and the samples if check_step has read them already.
        self._raw: Any = None
        self._recording: Recording | None = None
        self._checked_samples: Samples | None = None

    def request_check(self) -> None:
        """Have the next step recorded and compared with our call."""
        self._is_check_due = True

    def start_epoch(self, *, is_measured: bool) -> None:
        """Begin a validation or a test, whose outputs are wanted if it ``is_measured``."""
        trainer = self._state.trainer
        self._n_samples = Counter()
        # With several processes the steps repeat samples to even out the ranks, so the loaders are
        # measured in a separate pass instead.
        self.is_collecting = is_measured and trainer.world_size == 1
        if merges_batches(trainer):
            self._stop_observing()

    def _stop_observing(self) -> None:
        self.is_collecting = False
        self._is_check_due = False

    def before_step(self, step: str, batch: Any, batch_idx: int) -> None:
        """Copy the batch, and get ready to record the method ``step`` or to catch its output."""
        module = self._state.module
        if not (self._is_check_due or self.is_collecting):
            return
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            self._stop_observing()  # the step fetches its own batches
            return
        try:
            self._raw = copied(batch)
        except (RuntimeError, TypeError):  # the batch cannot be copied, so a separate pass reads it
            self._stop_observing()
            return

        contexts = []
        if self.is_collecting and not self._state.awaits_step:
            with suppress(NoForwardError):  # then this step is to show which submodule predicts
                contexts += self._step_outputs().contexts_for_step(is_first=batch_idx == 0)
        if self._is_check_due:
            self._recording = Recording(module, batch)
            contexts.append(self._recording.running())
        if contexts:
            NextStep.attach(module, step, contexts)

    def check_step(self, step: str, loader_index: int) -> None:
        """Compare the step that has just run with our own call, if it was recorded."""
        state = self._state
        recording = self._recording
        if recording is None:
            return
        self._recording = None
        self._is_check_due = False
        calls_the_module = state.settings.output_fn is None
        if calls_the_module and state.submodule is None and not has_forward(state.module):
            self._learn_submodule(recording, step)
        if step == "training_step":  # it runs in training mode, so it gives other outputs
            return

        with ExitStack() as stack:
            try:
                outputs = self._step_outputs()
                stack.enter_context(outputs.reader.runner.lockstep.together())
                batch, samples = outputs.read(self._raw, self._n_samples[loader_index])
            except Exception:  # fitting reports a real fault; a check must not stop the run
                return
            self._checked_samples = samples
            if calls_the_module and outputs.reader.pipeline.task.follows_steps:
                mismatch = find_mismatch(step, recording, self._raw, batch, samples, outputs)
                if mismatch is not None:
                    self._report_step_mismatch(mismatch)

    def take_samples(self, loader_index: int) -> Samples | None:
        """Give the samples of the step that has just run, with outputs, if they are collected."""
        raw = self._raw
        samples = self._checked_samples
        self._raw = None
        self._checked_samples = None
        if not self.is_collecting:
            return None
        if samples is None:
            try:
                _, samples = self._step_outputs().read(raw, self._n_samples[loader_index])
            except NoTargetError:
                return None
        self._n_samples[loader_index] += len(samples)
        if rounds_batches(self._state.trainer) and self._may_be_rounded(samples):
            self.is_collecting = False
            return None
        if len(samples) == 0:
            return None
        return samples

    def _may_be_rounded(self, samples: Samples) -> bool:
        """Tell whether a cast of the batch to 16 bits could change more than the model's inputs.

        It would round real targets and the samples' weights, and whatever a ``batch_fn`` reads.
        """
        has_real_numbers = samples.target.is_floating_point() or samples.weights is not None
        return has_real_numbers or self._state.settings.batch_fn is not None

    def _step_outputs(self) -> StepOutputs:
        if self._outputs is None:
            in_training = self._state.trainer.state.fn == "fit"
            self._outputs = StepOutputs(self._state.reader(), in_training=in_training)
        return self._outputs

    def _report_step_mismatch(self, mismatch: Mismatch) -> None:
        """Refuse to calibrate, or warn, or both.

        In the sanity check, before any training, every mismatch is refused. Later on, only one that
        voids the guarantee is. ``Fitter.raise_if_refused`` raises the refusal that is noted here.
        """
        trainer = self._state.trainer
        if trainer.sanity_checking or mismatch.voids_guarantee:
            self._state.refusal = mismatch.message
        is_raised_soon = trainer.sanity_checking or (mismatch.voids_guarantee and trainer.testing)
        if is_raised_soon:
            return
        if self._state.module not in _WARNED and trainer.is_global_zero:
            warn(mismatch.message)
        _WARNED.add(self._state.module)

    def _learn_submodule(self, recording: Recording, step: str) -> None:
        """See which submodule a step predicts with, in a module without ``forward``."""
        state = self._state
        try:
            readings = Unpacker(None, state.settings.batch_fn).readings(self._raw, labelled=True)
        except ValueError:
            return
        likeliest_reading = readings[0][0]  # the readings come in tiers, the likeliest first
        prediction = StepPrediction(
            recording, self._raw, likeliest_reading, state.calibration.pipeline
        )
        state.submodule = prediction.sole_submodule()
        is_in_doubt = state.submodule is None and len(predicting_children(state.module)) > 1
        if is_in_doubt and not state.calibration.is_bound:
            advice = prediction.advice(step)
            if advice is not None:
                raise ValueError(f"{type(state.module).__name__} has no forward, and {advice}")
