"""Loading checkpoints into the live module as Lightning would, and putting the trained one back."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..._model.loading import load_weights, overrides, plain_keys, weights_after_load_hook
from ..._model.weights import copy_to_cpu, overwrite, share_weights, state_buffers, state_tensors
from ..._torch import private
from ..._torch.fsdp import is_shard, reshard
from ..._torch.modes import clear_caches
from ..._torch.processes import Processes
from .file import CheckpointFile

_COMPARED_VALUES = 64  # of each parameter, to tell whether training has changed it


class Baseline:
    """What is remembered of the module before training, for checkpoints that leave tensors out.

    Its buffers are kept whole, to stand in for missing ones. Of each parameter only a few values
    are kept, which tell whether training has changed it.
    """

    def __init__(self, processes: Processes, module: nn.Module) -> None:
        self.buffers: dict[str, Tensor] = {}
        self._parameter_values: dict[str, list[Any]] = {}
        if not processes.holds_weights:
            return
        self.buffers = copy_to_cpu(state_buffers(module))
        for name, tensor in state_tensors(module).items():
            if name not in self.buffers:
                self._parameter_values[name] = _some_values(tensor)

    def was_trained(self, name: str, tensor: Tensor) -> bool:
        """Tell whether training has changed a parameter, or has added a tensor, as pruning does."""
        return name not in self.buffers and self._parameter_values.get(name) != _some_values(tensor)


def _some_values(tensor: Any) -> list[Any]:
    if is_shard(tensor):
        tensor = tensor.to_local()
    flat = tensor.detach().to_dense().flatten()
    return list(flat[:: 1 + len(flat) // _COMPARED_VALUES].tolist())


class WeightSwap:
    """Puts checkpoints' weights into a module, one after another. Every rank calls each method."""

    def __init__(self, processes: Processes, module: nn.Module, baseline: Baseline) -> None:
        self._processes = processes
        self._module = module
        self._baseline = baseline
        #: Whether the module has an ``on_load_checkpoint``, which may load more than weights.
        self.has_hook = overrides(module, "on_load_checkpoint")
        self._trained_state: dict[str, Any] = {}
        self._trained_buffers: dict[str, Tensor] = {}
        self._before_hook: _StateBeforeHook | None = None  # set if has_hook
        with processes.failing_together():
            reshard(module)
            if processes.holds_weights:
                self._trained_state = copy_to_cpu(module.state_dict())
                self._trained_buffers = copy_to_cpu(state_buffers(module))
            if self.has_hook:
                self._before_hook = _StateBeforeHook(module)

    def load(self, file: CheckpointFile | None) -> list[str]:
        """Load a file as onto the untrained module, and name the trained parameters that it lacks.

        A rank that does not hold the weights passes None.
        """
        processes = self._processes
        tensors = state_tensors(self._module)
        checkpoint: Mapping[str, Any] = {}
        with processes.failing_together():
            for name, initial in self._baseline.buffers.items():
                if name in tensors and tensors[name].shape == initial.shape:
                    overwrite(tensors[name], initial)
            if file is not None:
                checkpoint = file.contents_with_weights()
        # A later rise in a tensor's count of writes shows that the hook has loaded it.
        write_counts = {
            name: private.write_count(t) for name, t in tensors.items() if not t.is_inference()
        }

        weights = checkpoint.get("state_dict", {})
        if self._before_hook is not None:
            checkpoint = self._on_all_ranks(checkpoint)
            self._before_hook.complete_from(checkpoint)
            with processes.failing_together():
                weights = weights_after_load_hook(self._module, checkpoint)

        lacking = []
        with processes.failing_together():
            if processes.holds_weights:
                load_weights(self._module, weights, must_fit=not self.has_hook)
                lacking = self._trained_but_not_loaded(weights, tensors, write_counts)
        share_weights(processes, self._module)
        clear_caches(self._module)
        return lacking

    def _trained_but_not_loaded(
        self, weights: Mapping[str, Any], tensors: dict[str, Tensor], write_counts: dict[str, int]
    ) -> list[str]:
        """Name the trained tensors that neither ``weights`` had nor a hook has written to."""
        loaded_ids = {id(tensors[name]) for name in plain_keys(weights) & set(tensors)}
        lacking = []
        for name, count_before in write_counts.items():
            tensor = tensors[name]
            was_loaded = id(tensor) in loaded_ids or private.write_count(tensor) != count_before
            if not was_loaded and self._baseline.was_trained(name, tensor):
                lacking.append(name)
        return lacking

    def _on_all_ranks(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        """Send rank 0's checkpoint to the other ranks, for their ``on_load_checkpoint``.

        It is sent without the weights, and each rank fills in its module's present ones.
        :meth:`load` sends the file's weights afterwards.
        """
        processes = self._processes
        if processes.world_size == 1 or processes.is_fsdp:
            return checkpoint
        module_state = self._module.state_dict()
        without_weights = dict(checkpoint.get("state_dict", {}))
        for key in without_weights.keys() & module_state.keys():
            without_weights[key] = None
        received = processes.broadcast(
            {**checkpoint, "state_dict": without_weights, "optimizer_states": []}
        )
        if processes.rank == 0:
            return checkpoint
        state = {key: module_state.get(key, value) for key, value in received["state_dict"].items()}
        return {**received, "state_dict": state}

    def restore(self) -> None:
        """Put back what training left."""
        module = self._module
        try:
            with self._processes.failing_together():
                if self._before_hook is not None:  # first, since the hook may edit the weights
                    self._before_hook.restore()
                reshard(module)
                if self._trained_state:
                    load_weights(module, self._trained_state)
                for name, buffer in state_buffers(module).items():  # state_dict may leave them out
                    overwrite(buffer, self._trained_buffers.get(name, buffer))
        finally:
            share_weights(self._processes, module)
            clear_caches(module)


class _StateBeforeHook:
    """All that a module's ``on_load_checkpoint`` may change beside the weights."""

    def __init__(self, module: Any) -> None:
        self._module = module
        #: Each module's dicts of attributes, children and tensors, with a copy of each.
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for layer in module.modules():
            for table_of in (vars, private.children, private.parameters, private.buffers):
                table = table_of(layer)
                if isinstance(table, dict):
                    self._tables.append((table, dict(table)))
        self._requires_grad = [(p, p.requires_grad) for p in module.parameters()]

        # The copies above are shallow, so they cannot undo what the hook changes within an object,
        # such as a moving average. So restore() runs the hook on a checkpoint of this moment.
        self._checkpoint: dict[str, Any] = {
            "epoch": module.current_epoch,
            "global_step": module.global_step,
            "hyper_parameters": dict(module.hparams),
            "state_dict": module.state_dict(),
            "optimizer_states": [],
            "lr_schedulers": [],
            "callbacks": {},
        }
        usual_keys = set(self._checkpoint)
        with suppress(Exception):
            module.on_save_checkpoint(self._checkpoint)
            added = {key: item for key, item in self._checkpoint.items() if key not in usual_keys}
            self._checkpoint |= copy.deepcopy(added)

    def complete_from(self, checkpoint: Mapping[str, Any]) -> None:
        """Take from a real checkpoint whatever other entries the hook may read."""
        self._checkpoint = {**checkpoint, **self._checkpoint}

    def restore(self) -> None:
        """Undo what ``on_load_checkpoint`` has changed beside the weights."""
        with suppress(Exception):
            weights_after_load_hook(self._module, self._checkpoint)
        reshard(self._module)
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad)
