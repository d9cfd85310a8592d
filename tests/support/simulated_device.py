"""An accelerator simulated on the CPU: it keeps CUDA's rules, or MPS's, and notes host waits.

It says nothing of real kernels, TF32 or pinned memory. Importing it registers a backend for the
whole process, through private names of torch.
"""

import dataclasses

import torch
from torch.utils import backend_registration

aten = torch.ops.aten


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("simulated", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("simulated", 0)


@dataclasses.dataclass
class Rules:
    #: As on MPS.
    no_float64: bool = False
    #: Raise where the host would wait, as ``torch.cuda.set_sync_debug_mode("error")`` does.
    no_waiting: bool = False
    waits: int = 0
    operations: int = 0


RULES = Rules()

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: Their result, or its shape, must reach the host.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
_TAKING_HOST_SCALARS = ("fill", "masked_fill", "where", "_foreach")


def _wait(cause):
    RULES.waits += 1
    if RULES.no_waiting:
        raise RuntimeError(f"called a synchronizing operation: {cause}")


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if RULES.no_float64 and values.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.stored = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            return operator._op_dk(_COMPOSITE, *args, **kwargs)  # inference mode skips this step
        return _compute(operator, args, kwargs)

    @property
    def is_mps(self):
        return RULES.no_float64

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"{self.stored!r} on {DEVICE}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):  # a file that is loaded here has map_location="cpu"
        return self.stored.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = DeviceTensor(self.stored.clone()).requires_grad_(self.requires_grad)
        vars(twin).update({k: v for k, v in vars(self).items() if k != "stored"})
        return twin


def _on_device(value):
    return isinstance(value, DeviceTensor)


def _tensors_in(values):
    """List the tensors among an operator's arguments. torch's pytree would double its cost."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _on_host(tensor):
    return tensor.stored if _on_device(tensor) else tensor


def _enforce(operator, args, kwargs, tensors):
    name = operator.overloadpacket.__name__
    if name in ("copy_", "_copy_from", "_to_copy"):
        crosses = not all(map(_on_device, tensors)) or kwargs.get("device", DEVICE).type == "cpu"
        if crosses and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            _wait("a copy between devices")
        return
    if name in _WAITING:
        _wait(name)
    if name in _INDEXING and _on_device(args[0]):  # indices may be on the host, but are copied
        if any(i is not None and (i.dtype == torch.bool or not _on_device(i)) for i in args[1]):
            _wait("indexing by a mask, or from the host")
        tensors = [args[0], *args[2:3]]
    scalars = name in _INDEXING or name.startswith(_TAKING_HOST_SCALARS)
    scalars = scalars or torch.Tag.pointwise in operator.tags
    written = args[0] if operator._schema.is_mutable else None
    if any(not _on_device(t) and (t.ndim or not scalars or t is written) for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{DEVICE.type}' device type for generator but found 'cpu'")
    # CUDA has no deterministic kernel for these; for kthvalue, not in torch 2.9.
    arbitrary = name in ("kthvalue", "histc") or operator is aten.median.dim
    arbitrary = arbitrary or (name == "bincount" and len(tensors) > 1)
    if arbitrary and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation")


def _compute(operator, args, kwargs):
    RULES.operations += 1
    tensors = _tensors_in([*args, *kwargs.values()])
    _enforce(operator, args, kwargs, tensors)
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    plain_args = _map_tensors(_on_host, args)
    plain_kwargs = {name: _map_tensors(_on_host, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        plain_kwargs["device"] = "cpu"
    result = operator(*plain_args, **plain_kwargs)
    if torch.Tag.inplace_view in operator.tags:
        return torch.utils._python_dispatch.return_and_correct_aliasing(
            operator, args, kwargs, args[0]
        )
    if operator._schema.is_mutable:
        owners = {id(t.stored): t for t in tensors if _on_device(t)}
        return _map_tensors(lambda t: owners.get(id(t), t), result)
    if not stays:
        return result
    with torch.inference_mode(
        args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()
    ):
        return _map_tensors(DeviceTensor, result)


def _copy(source, target, non_blocking=False):
    return _compute(aten.copy_.default, (target, source, non_blocking), {})


# Factories have no tensor to dispatch on, and torch.tensor() copies below the subclass.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy, "PrivateUse1")
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.linspace.default,
    aten.eye.default,
    aten.randperm.default,
):
    _LIBRARY.impl(_factory, lambda *a, _op=_factory, **k: _compute(_op, a, k), "PrivateUse1")
