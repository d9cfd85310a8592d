"""Standing in for ``predict_step`` during ``trainer.predict``, where the user has none."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from .._core.modules import restore
from .._engine.batches import Batch
from .._engine.tokens import DecoderInputs
from .._engine.unpacking import Unpacker
from ..wrappers.wrapper import Wrapper

Predict = Callable[[Any], Any]


class PredictStep:
    """Gives one callback's prediction, or with several callbacks a dict of them by name."""

    def __init__(self, shadowed: Any) -> None:
        self._shadowed = shadowed  # torch.compile leaves a method on the instance
        self._predictors: dict[str, Predict] = {}

    @classmethod
    def attach(cls, module: LightningModule, name: str, predict: Predict) -> None:
        """Take over, unless the module has a ``predict_step`` of its own."""
        step = module.predict_step
        if not isinstance(step, cls):
            if getattr(inspect.unwrap(step), "__qualname__", "") != "LightningModule.predict_step":
                return
            vars(module)["predict_step"] = cls(vars(module).get("predict_step"))
        vars(module)["predict_step"]._predictors[name] = predict

    @classmethod
    def detach(cls, module: LightningModule) -> None:
        """Leave the module as it was."""
        if isinstance(vars(module).get("predict_step"), cls):
            restore(module, "predict_step", vars(module)["predict_step"]._shadowed)

    def __call__(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        answers = {name: predict(batch) for name, predict in self._predictors.items()}
        return next(iter(answers.values())) if len(answers) == 1 else answers


def predict(wrapper: Wrapper, unpack: Unpacker, decoder: DecoderInputs, raw: Any) -> Any:
    """The wrapper's answer for a batch, with or without labels."""
    answers: dict[int, Any] = {}

    def trial(batch: Batch) -> Tensor:
        options = wrapper.pipeline.rule_options(batch.groups, batch.weights)
        call = batch
        if "decoder_inputs" in wrapper.pipeline.fit_metadata:
            call = decoder.completed(batch)
        answer = answers[id(batch)] = wrapper.answer(call.args, call.kwargs, options)
        output: Tensor = answer if isinstance(answer, Tensor) else next(iter(answer.values()))
        return output

    return answers[id(unpack.choose(raw, unpack.readings(raw, labelled=False), trial, trial))]
