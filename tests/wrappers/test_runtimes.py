"""Every kind of wrapper gives the same results compiled, exported and in onnxruntime."""

import io
import math

import pytest
import torch
from torch.testing import assert_close

import torchcp_lite as cp
from tests.support.assertions import assert_coverage, covered
from tests.support.data import class_rows
from tests.support.exporting import exported, onnx_session
from tests.support.served import conformal, each_wrapper, fitted, request, split

pytestmark = pytest.mark.slow


@each_wrapper
def test_compile_export_and_onnx_equal_eager(name):
    torch.compiler.reset()
    wrapped = fitted(name)  # left in train mode
    requests = [request(name, rows, 2) for rows in (300, 1)]
    x, extras = requests[0]
    x[1] = math.nan
    with torch.no_grad():
        answers = [wrapped(x, **extras) for x, extras in requests]
        compiled = torch.compile(wrapped, fullgraph=True, backend="aot_eager")
        assert_close(compiled(x, **extras), answers[0], equal_nan=True)

    if extras and torch.__version__ < (2, 10):
        pytest.skip("this torch cannot run an export with keyword tensors and a dynamic batch")
    program, file = exported(wrapped, *request(name, 5, 1)), io.BytesIO()
    torch.export.save(program, file)
    reloaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close([reloaded(x, **extras) for x, extras in requests], answers, equal_nan=True)
    assert wrapped.model.training

    session = onnx_session(program)
    for (x, extras), expected in zip(requests, answers, strict=True):
        inputs = zip(session.get_inputs(), (x, *extras.values()), strict=True)
        found = session.run(None, {slot.name: tensor.numpy() for slot, tensor in inputs})
        tensors = list(expected.values()) if isinstance(expected, dict) else [expected]
        assert_close([*map(torch.from_numpy, found)], tensors, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_compiling_a_head_leaves_the_users_hooks_working():
    torch.compiler.reset()
    wrapped, x = fitted("head"), request("head", 20, 1)[0]
    layer = wrapped.model.net[-1]
    handle = layer.register_forward_pre_hook(lambda module, inputs: None)
    assert_close(torch.compile(wrapped, fullgraph=True, backend="eager")(x), wrapped(x))
    handle.remove()
    assert not layer._forward_pre_hooks


def test_randomised_sets_are_the_same_in_every_runtime():
    torch.compiler.reset()
    wrapped = conformal(3, split(cp.APS())).fit([class_rows(2000, 0)])
    x, y = class_rows(10000, 1)
    program = exported(wrapped, x[:5], {})
    session = onnx_session(program)
    answers = [
        torch.compile(wrapped, fullgraph=True)(x)[
            "sets"
        ],  # the default backend, which generates code
        program.module()(x)["sets"],
        torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[-1]),
    ]
    for sets in answers:
        assert_coverage(covered(sets, y), 2000)
        # Another runtime's rounding moves a draw by about 2e-5, and that share of the sets.
        assert (sets != wrapped(x)["sets"]).any(1).sum() <= 4


@pytest.mark.parametrize("name", ["lac", "masks", "scaled"])
def test_a_compiled_wrapper_takes_another_alpha(name):
    torch.compiler.reset()
    wrapped, (x, extras) = fitted(name), request(name, 50, 1)
    compiled = torch.compile(wrapped, fullgraph=True, backend="eager")
    for alpha in (0.2, 0.3, 0.05):
        assert_close(compiled(x, alpha=alpha, **extras), wrapped(x, alpha=alpha, **extras))


@each_wrapper
def test_prediction_reads_no_value_and_stays_on_its_device(name):
    # Meta tensors have no values, so whatever would make a GPU wait raises here.
    wrapped, (x, extras) = fitted(name).to("meta"), request(name, 50, 1)
    extras = {key: value.to("meta") for key, value in extras.items()}
    answers = [wrapped(x.to("meta"), **extras)]
    if isinstance(getattr(wrapped, "rule", None), cp.SplitConformal | cp.RiskControl):
        answers.append(wrapped(x.to("meta"), alpha=0.2, **extras))
    for answer in answers:
        assert all(t.is_meta for t in (answer.values() if isinstance(answer, dict) else [answer]))
