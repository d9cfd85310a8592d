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
from .._model.identity import ExtraStateTracker, depth
from .._model.network import Network, has_forward
from .._model.side_effects import buffers_kept
from .._model.weights import plain_module_name, weights_of
from .._running.calls import call_record, run_model
from .._torch.modes import clear_caches, eval_mode
from .._torch.tensors import HALF_DTYPES, per_sample
from .calibration import Calibration

ATOL = 1e-4  # the default of convert's atol
#: The default is cut to this share of the largest output, or tiny outputs could change freely.
_MOST_SHARE = 0.01
_EPSILONS_OF_16_BITS = 4  # each layer rounds anew, so an output moves by a few of its last bits


def convert_model(
    calibration: Calibration,
    network: Network,
    function: Callable[[Any], nn.Module | None],
    call: Call,
    atol: float,
) -> tuple[nn.Module, Calibration]:
    """Apply ``function`` to the model, and give the new model with its own calibration.

    It raises unless both models give the same outputs for the example ``call``.
    """
    if not check_number(atol, "atol") >= 0:
        raise ValueError(f"atol must be 0 or more, got {atol!r}.")
    before = _outputs(calibration.pipeline, network, call)
    # Only rounding that the fit has seen is allowed for, and not any that the function adds.
    epsilon = _coarsest_epsilon([before, *weights_of(network.model).values()])

    model = _converted(network.model, function)
    clear_caches(model)
    extra_state = ExtraStateTracker(model)
    pipeline = calibration.pipeline.copy()
    if has_forward(model):
        call_record(pipeline).pop("submodule", None)
    if pipeline.layer:
        pipeline.rename_layer(_same_layer(model, pipeline.layer))
    submodule = call_record(pipeline).get("submodule")
    after = _outputs(pipeline, Network(model, network.output_fn, submodule=submodule), call)
    _refuse_other_outputs(before, after, atol, pipeline.task.regression, epsilon)

    identity = extra_state.identify()
    if calibration.watch is not None and "depth" in calibration.watch.identity:
        identity["depth"] = str(depth(model))
    converted_calibration = Calibration(pipeline)
    converted_calibration.bind(identity, {"run": calibration.run_record}, model)
    return model, converted_calibration


def _converted(model: nn.Module, function: Callable[[Any], nn.Module | None]) -> nn.Module:
    """Give the model that ``function`` returns, or ``model`` if it was changed in place."""
    with eval_mode(model):  # a BatchNorm can be fused only in eval mode
        converted = function(model)
    if converted is None:
        return model
    if not isinstance(converted, nn.Module):
        raise TypeError(
            f"The function returned a {type(converted).__name__}; expected an nn.Module, or None "
            "for a change in place. For another runtime, give its outputs to postprocess."
        )
    if not hasattr(converted, "training"):
        raise TypeError(
            "The function returned a frozen module, whose weights cannot be told from another's. "
            "Run it yourself, and give its outputs to postprocess."
        )
    return converted


def _same_layer(model: nn.Module, layer: str) -> str:
    """Give the new name of the layer that feeds a head.

    Outer modules may have been added or taken away, so "net.fc" may now be "fc", or the reverse.
    """
    names = [plain_module_name(path) for path, _ in model.named_modules() if path]
    if layer in names:
        return layer
    alike = [name for name in names if layer.endswith(f".{name}") or name.endswith(f".{layer}")]
    return max(alike, key=len, default=layer)


def _outputs(pipeline: Pipeline, network: Network, call: Call) -> Tensor:
    """Give a copy of the model's output, with the quantiles of a head if there is one."""
    with torch.no_grad(), buffers_kept(network.model), _without_tf32():
        model_output = run_model(pipeline, network, copied(call))
        output = model_output.output
        if pipeline.head is not None:
            quantiles = pipeline.refined(output, model_output.features)
            output = torch.cat([per_sample(output), per_sample(quantiles)], dim=1)
    return output.to("cpu", copy=True)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Compute float32 in full. By default NVIDIA's convolutions keep only 11 bits of it."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    settings = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    with ExitStack() as restore:
        for backend in settings:
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # torch has older switches too, and refuses to read them once they disagree with the newer.
        with suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        for backend in settings:
            backend.fp32_precision = "ieee"
        yield


def _coarsest_epsilon(tensors: Iterable[Tensor]) -> float:
    """Give the relative rounding of the 16-bit types among these, or 0 if there are none."""
    dtypes = {tensor.dtype for tensor in tensors} & set(HALF_DTYPES)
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
    old = before.double()
    new = after.double()
    gaps = (new - old).abs().where(new != old, 0)  # equal infinities have no gap
    is_too_far = ~(gaps <= _allowed_gaps(before, atol, regression, epsilon))
    if is_too_far.any():
        largest_gap = float(gaps[is_too_far].max())
        raise ValueError(
            f"The converted model's outputs differ by up to {largest_gap:.3g}, so "
            f"the calibration does not hold for it. {advice} If that is only rounding, pass a "
            f"larger atol than {atol:g}."
        )


def _allowed_gaps(before: Tensor, atol: float, regression: bool, epsilon: float) -> Tensor:
    """Give how far each output may move: by ``atol``, and by rounding.

    ``epsilon`` is that of the model's 16-bit types before the conversion, or 0 if it had none.
    """
    sizes = before.double().abs().nan_to_num(posinf=0)
    if regression:  # each target has a unit of its own
        largest = sizes.amax(dim=0, keepdim=True)
        rounding = relative_error(before.dtype) * largest
        largest_unmasked = largest
    else:
        largest = sizes.max()
        rounding = relative_error(before.dtype) * sizes
        # A mask such as -1e9 says nothing of the size of the other logits.
        largest_unmasked = sizes.where(sizes < MASK_GAP, 0).max()
    rounding = rounding + _EPSILONS_OF_16_BITS * epsilon * largest_unmasked
    if atol == ATOL:
        return (_MOST_SHARE * largest).clamp(max=atol) + rounding
    return atol + rounding
