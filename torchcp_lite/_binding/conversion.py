"""Carrying a calibration over to a merged, fused or compiled model that gives the same outputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._data.batches import Call
from .._fit.pipeline import Pipeline
from .._inputs.arguments import check_number
from .._inputs.containers import copied
from .._inputs.logits import MASK_GAP
from .._math.ties import relative_error
from .._model.identity import Identifier
from .._model.network import Network, has_forward
from .._model.weights import buffers_kept, weights_of
from .._torch.modes import clear_caches, eval_mode
from .._torch.private import plain_name
from .._torch.tensors import HALF, per_sample
from .calibration import Calibration

ATOL = 1e-4
_MOST_SHARE = 0.01  # of the largest output: for tiny ones the default would let any change pass
_EPSILONS_OF_16_BITS = 4  # each layer rounds anew, so an output moves by a few of its last bits


def convert(
    calibration: Calibration,
    network: Network,
    function: Callable[[Any], nn.Module | None],
    call: Call,
    atol: float,
) -> tuple[nn.Module, Calibration]:
    """Apply ``function`` to the model, and give the result with a calibration of its own."""
    if not check_number(atol, "atol") >= 0:
        raise ValueError(f"atol must be 0 or more, got {atol!r}.")
    before = _outputs(calibration.pipeline, network, call)
    # Only rounding that the fit has seen is allowed for, and not any that the function adds.
    epsilon = _coarsest_epsilon([before, *weights_of(network.model).values()])
    with eval_mode(network.model):  # in which alone a BatchNorm can be fused
        model = function(network.model)
    model = network.model if model is None else model
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The function returned a {type(model).__name__}; expected an nn.Module, or None for a "
            "change in place. For another runtime, give its outputs to postprocess."
        )
    if not hasattr(model, "training"):
        raise TypeError(
            "The function returned a frozen module, whose weights cannot be told from another's. "
            "Run it yourself, and give its outputs to postprocess."
        )
    clear_caches(model)
    pipeline, identifier = calibration.pipeline.copy(), Identifier(model)
    fit = pipeline.fit_metadata
    if has_forward(model):
        fit.pop("submodule", None)
    if fit.get("layer"):
        fit["layer"] = _same_layer(model, fit["layer"])
    converted = Network(model, network.output_fn, submodule=fit.get("submodule"))
    after = _outputs(pipeline, converted, call)
    _refuse_other_outputs(before, after, atol, pipeline.task.regression, epsilon)
    return model, calibration.for_equivalent(pipeline, model, identifier.identity())


def _same_layer(model: nn.Module, name: str) -> str:
    """Find the layer that feeds a head, around which modules may have been added or taken away."""
    names = [plain_name(f"{path}.")[:-1] for path, _ in model.named_modules() if path]
    alike = [n for n in names if f".{name}".endswith(f".{n}") or n.endswith(f".{name}")]
    return name if name in alike else max(alike, key=len, default=name)


def _outputs(pipeline: Pipeline, network: Network, call: Call) -> Tensor:
    """Give a copy of the model's output, with the quantiles of a head if there is one."""
    with torch.no_grad(), buffers_kept(network.model), _without_tf32():
        output, features, *_ = pipeline.run(network, *copied(call))
        if pipeline.head is not None:
            output = torch.cat(
                [per_sample(output), per_sample(pipeline.refined(output, features))], dim=1
            )
    return output.to("cpu", copy=True)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Compute float32 in full. By default NVIDIA's convolutions keep only 11 bits of it."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operators = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    with ExitStack() as restore:
        for operator in operators:
            restore.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        # torch has older switches too, and refuses to read them once they disagree with the newer.
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


def _coarsest_epsilon(tensors: Iterable[Tensor]) -> float:
    """Give the relative rounding of the 16-bit types among these, or 0 if there are none."""
    dtypes = {tensor.dtype for tensor in tensors} & set(HALF)
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _refuse_other_outputs(
    before: Tensor, after: Tensor, atol: float, regression: bool, epsilon: float
) -> None:
    """Refuse outputs that differ by more than ``atol`` and the rounding of the model's dtype."""
    advice = "Calibrate the new model itself: wrap it, and call fit."
    if before.shape != after.shape:
        raise ValueError(
            f"The output had shape {tuple(before.shape)} and now has {tuple(after.shape)}. {advice}"
        )
    if not before.numel() or before.isnan().any():
        raise ValueError("The model gives NaN or nothing for these inputs. Pass a real batch.")
    old, new = before.double(), after.double()
    sizes = old.abs().nan_to_num(posinf=0)
    # Each target has a unit of its own. Among logits, a mask such as -1e9 says nothing of others.
    scales = sizes.amax(dim=0, keepdim=True) if regression else sizes.max()
    allowed = (_MOST_SHARE * scales).clamp(max=atol) if atol == ATOL else atol
    rounding = relative_error(before.dtype) * (scales if regression else sizes)
    unmasked = scales if regression else sizes.where(sizes < MASK_GAP, 0).max()
    rounding = rounding + _EPSILONS_OF_16_BITS * epsilon * unmasked
    gaps = (new - old).abs().where(new != old, 0)
    if (beyond := ~(gaps <= allowed + rounding)).any():
        raise ValueError(
            f"The converted model's outputs differ by up to {float(gaps[beyond].max()):.3g}, so "
            f"the calibration does not hold for it. {advice} If that is only rounding, pass a "
            f"larger atol than {atol:g}."
        )
