"""Loading checkpoints into the live module as Lightning would, and putting the trained one back."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..._data.runtime import Runtime
from ..._model.loading import edited_by_hook, load_weights, names_in, overrides
from ..._model.weights import buffers_of, on_host, overwrite, share_weights, tensors_of
from ..._torch import private
from ..._torch.fsdp import is_shard, reshard
from ..._torch.modes import clear_caches


def _sample(tensor: Any) -> list[Any]:
    flat = (tensor.to_local() if is_shard(tensor) else tensor).detach().to_dense().flatten()
    return list(flat[:: 1 + len(flat) // 64].tolist())


class Baseline:
    """The module before training, which stands in for what a checkpoint leaves out."""

    def __init__(self, runtime: Runtime, module: nn.Module) -> None:
        tensors = tensors_of(module) if runtime.holds_weights else {}
        learning = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        self.buffers = on_host({k: v for k, v in tensors.items() if k not in learning})
        self._samples = {name: _sample(tensors[name]) for name in learning}

    def changed(self, tensors: dict[str, Tensor]) -> list[str]:
        """Name those of the tensors that training has changed or added, as pruning does."""
        learnt = {name: tensor for name, tensor in tensors.items() if name not in self.buffers}
        return [
            name for name, tensor in learnt.items() if self._samples.get(name) != _sample(tensor)
        ]


class _Attributes:
    """All that ``on_load_checkpoint`` may change beside the weights."""

    def __init__(self, module: Any) -> None:
        self._module = module
        kinds = (vars, private.children, private.parameters, private.buffers)
        tables = [kind(part) for part in module.modules() for kind in kinds]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self._learning = [(p, p.requires_grad) for p in module.parameters()]
        # What the hook changes within an object, such as an average, only the hook can put back.
        self._checkpoint: dict[str, Any] = {
            "epoch": module.current_epoch,
            "global_step": module.global_step,
            "hyper_parameters": dict(module.hparams),
            "state_dict": module.state_dict(),
            "optimizer_states": [],
            "lr_schedulers": [],
            "callbacks": {},
        }
        usual = set(self._checkpoint)
        with suppress(Exception):
            module.on_save_checkpoint(self._checkpoint)
            self._checkpoint |= copy.deepcopy(
                {k: v for k, v in self._checkpoint.items() if k not in usual}
            )

    def complete_from(self, checkpoint: Mapping[str, Any]) -> None:
        """Take whatever else the hook may read."""
        self._checkpoint = {**checkpoint, **self._checkpoint}

    def restore(self) -> None:
        """Before the weights are put back, which the hook may edit."""
        with suppress(Exception):
            edited_by_hook(self._module, self._checkpoint)
        reshard(self._module)
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for parameter, requires_grad in self._learning:
            parameter.requires_grad_(requires_grad)


class WeightSwap:
    """Puts checkpoints' weights into a module, one after another. Every rank calls each method."""

    def __init__(self, runtime: Runtime, module: nn.Module, baseline: Baseline) -> None:
        self._runtime, self._module, self._baseline = runtime, module, baseline
        self._trained: dict[str, Any] = {}
        self._trained_buffers: dict[str, Tensor] = {}
        self._attributes: _Attributes | None = None
        #: Whether files may differ in more than their weights.
        self.has_hook = overrides(module, "on_load_checkpoint")
        runtime.on_each_rank(self._keep_trained)

    def _keep_trained(self) -> None:
        reshard(module := self._module)
        if self._runtime.holds_weights:
            self._trained = on_host(module.state_dict())
            self._trained_buffers = on_host(buffers_of(module))
        if self.has_hook:
            self._attributes = _Attributes(module)

    def load(self, read: Callable[[], Mapping[str, Any]]) -> list[str]:
        """Load as onto a new base model, and name the trained parameters that the file lacks."""
        runtime, module, tensors = self._runtime, self._module, tensors_of(self._module)

        def start() -> Mapping[str, Any]:
            for name, initial in self._baseline.buffers.items():
                if name in tensors and tensors[name].shape == initial.shape:
                    overwrite(tensors[name], initial)
            return read() if runtime.holds_weights else {}

        checkpoint = runtime.on_each_rank(start)
        writes = {name: private.version(t) for name, t in tensors.items() if not t.is_inference()}
        weights = checkpoint.get("state_dict", {})
        if self._attributes is not None:
            checkpoint = self._on_all_ranks(checkpoint)
            self._attributes.complete_from(checkpoint)
            weights = runtime.on_each_rank(lambda: edited_by_hook(module, checkpoint))

        def finish() -> list[str]:
            load_weights(module, weights, must_fit=not self.has_hook)
            given = {id(tensors[name]) for name in names_in(weights) & set(tensors)}
            idle = [
                name for name, count in writes.items() if private.version(tensors[name]) == count
            ]
            return self._baseline.changed(
                {n: tensors[n] for n in idle if id(tensors[n]) not in given}
            )

        lacking = runtime.on_ranks_with_weights(finish)
        share_weights(runtime, module)
        clear_caches(module)
        return lacking

    def _on_all_ranks(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        """For the hook. Other ranks see their own weights in it, and are sent the file's later."""
        if self._runtime.world_size == 1 or self._runtime.is_fsdp:
            return checkpoint
        own = self._module.state_dict()
        weights = {k: None if k in own else v for k, v in checkpoint.get("state_dict", {}).items()}
        sent = self._runtime.broadcast(
            {**checkpoint, "state_dict": weights, "optimizer_states": []}
        )
        sent["state_dict"] = {key: own.get(key, value) for key, value in sent["state_dict"].items()}
        return checkpoint or sent

    def restore(self) -> None:
        """Put back what training left."""
        module = self._module

        def put_back() -> None:
            if self._attributes is not None:
                self._attributes.restore()
            reshard(module)
            if self._trained:
                load_weights(module, self._trained)
            for name, tensor in buffers_of(module).items():  # state_dict may leave them out
                overwrite(tensor, self._trained_buffers.get(name, tensor))

        try:
            self._runtime.on_each_rank(put_back)
        finally:
            share_weights(self._runtime, module)
            clear_caches(module)
