"""Standing in for the module's own step methods for a while, and leaving no trace."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ..._data.batches import Batch
from ..._data.unpacker import Unpacker
from ..._inputs.containers import named_tensors
from ..._running.decoder_inputs import DecoderInputs
from ..._torch.modules import restore
from ...wrappers.wrapper import Wrapper

STEPS = ("training_step", "validation_step", "test_step")
Predict = Callable[[Any], Any]


class NextStep:
    """Takes the place of a step method for one call, which it runs within some contexts."""

    def __init__(
        self, module: nn.Module, name: str, contexts: list[AbstractContextManager[Any]]
    ) -> None:
        self._module, self._name, self._contexts = module, name, contexts
        self._step, self._shadowed = getattr(module, name), vars(module).get(name)
        self.__wrapped__ = getattr(self._step, "__wrapped__", self._step)  # for its signature
        vars(module)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        restore(self._module, self._name, self._shadowed)
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context)
            return self._step(*args, **kwargs)

    @classmethod
    def withdraw(cls, module: nn.Module) -> None:
        """Take back any that was never called."""
        for name in STEPS:
            while isinstance(waiting := vars(module).get(name), cls):
                restore(module, name, waiting._shadowed)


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
    """Give the wrapper's result for a batch, with or without labels."""
    answers: dict[int, Any] = {}

    def trial(batch: Batch) -> Tensor:
        options = wrapper.pipeline.rule_options(batch.groups, batch.weights)
        call = batch
        if "decoder_inputs" in wrapper.pipeline.call:
            call = decoder.completed(batch)
        answer = answers[id(batch)] = wrapper._predict(call.args, call.kwargs, options)
        return next(tensor for _, tensor in named_tensors(answer, ""))

    return answers[id(unpack.choose(raw, unpack.readings(raw, labelled=False), trial, trial))]
