"""States and files carry a checksum, change all at once, and go where they were told to."""

import copy
import itertools
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

import torchcp_lite as cp

from .data import assert_same_state, calibrated_logits, noisy_line
from .served import fitted, request

LOGITS, LABELS = calibrated_logits(300, 4)
ADAPTING = {
    "monitor": cp.DriftMonitor,
    "adaptive": lambda: cp.AdaptiveConformal(cp.LAC()),
    "tracker": lambda: cp.QuantileTracker(cp.LAC()),
}


def flipped(tensor, bit):
    raw = tensor.flatten().clone().view(torch.uint8)
    raw[bit // 8 % len(raw)] ^= 1 << bit % 8
    return raw.view(tensor.dtype).reshape(tensor.shape)


@pytest.mark.parametrize("name", ["raps", "head", "drift", "pixels_by_class"])
def test_one_flipped_bit_in_any_tensor_is_refused_and_the_fit_stays(name):
    wrapped, other = fitted(name, rows=120), fitted(name, rows=130)
    before, state = copy.deepcopy(wrapped.pipeline), other.pipeline.state_dict()
    holder = nn.ModuleDict({"own": wrapped.pipeline})  # its load_state_dict is not ours
    for key, bit in itertools.product(state, (3, 52, 1001)):
        broken = {**state, key: flipped(state[key], bit)}
        with pytest.raises(ValueError, match=r"damaged|Upgrade"):
            holder.load_state_dict({f"own.{k}": v for k, v in broken.items()})
    assert_same_state(wrapped.pipeline, before)


def test_no_bit_of_a_header_changes_the_fit_unseen():
    calibrator = cp.TemperatureScaling().fit(LOGITS, LABELS)
    state = calibrator.state_dict()
    for bit in range(8 * len(state["header"])):
        with suppress(ValueError):  # a float's last digit may change nothing
            calibrator.load_state_dict({**state, "header": flipped(state["header"], bit)})
        assert_same_state(calibrator, state)


def test_a_flipped_bit_in_a_file_or_a_pickle_is_refused(tmp_path):
    wrapped = fitted("lac")
    wrapped.save_calibration(path := tmp_path / "calibration.pt")
    threshold = wrapped.rule.thresholds[0].numpy().tobytes()
    other = flipped(wrapped.rule.thresholds[0], 51).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(threshold, other))
    with pytest.raises(ValueError, match="damaged"):
        cp.ConformalModel.load_calibration(path, wrapped.model)
    with pytest.raises(ValueError, match="checksum"):
        pickle.loads(pickle.dumps(wrapped.rule).replace(threshold, other))


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("name", ["model::v2.pt", "model::a::b.pt", "model::v2/calibration.pt"])
def test_two_colons_are_part_of_a_name(scheme, name, tmp_path):
    wrapped = fitted("lac", rows=60)
    (tmp_path / "model").write_text("weights")
    wrapped.save_calibration(path := f"{scheme}{tmp_path}/{name}")
    assert (tmp_path / "model").read_text() == "weights"
    assert {p for p in tmp_path.rglob("*") if p.is_file()} == {tmp_path / "model", tmp_path / name}
    assert cp.ConformalModel.load_calibration(path, wrapped.model).fitted


@pytest.mark.parametrize("name", ["my_model", "Qwen2.5-7B", "whisper-tiny.en", "runs/v1.2"])
def test_a_new_name_without_a_files_ending_is_a_folder(name, tmp_path):
    wrapped, x = fitted("lac", rows=60), request("lac", 9, 1)[0]
    wrapped.save_calibration(tmp_path / name)
    assert (tmp_path / name / "calibration.pt").is_file()
    served = cp.ConformalModel.load_calibration(tmp_path / name, wrapped.model)
    torch.testing.assert_close(served(x), wrapped(x))


def test_a_calibration_file_that_exists_stays_a_file_whatever_its_name(tmp_path):
    wrapped = fitted("lac", rows=60)
    wrapped.save_calibration(tmp_path / "a.pt")
    path = (tmp_path / "a.pt").rename(tmp_path / "a")
    cp.ConformalModel.load_calibration(path, wrapped.model).save_calibration(path)
    assert path.is_file()


def update(item):
    issued = {} if isinstance(item, cp.DriftMonitor) else {"region": torch.eye(4)[[0] * 20].bool()}
    return item.update(LOGITS[:20], LABELS[:20], **issued)


def at_each_line(action, callback):
    """Run ``action``, and call back before each line of the package that it runs."""

    def trace(frame, event, argument):
        if "torchcp_lite" not in frame.f_code.co_filename:
            return None
        if event == "line":
            callback()
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)


def contents(item):
    return [(key, value.numpy().tobytes()) for key, value in item.state_dict().items()]


@pytest.mark.parametrize("name", ADAPTING)
def test_at_every_line_of_an_update_the_state_is_the_old_or_the_new(name):
    item = ADAPTING[name]().fit(LOGITS, LABELS)
    old, new, seen = contents(item), contents(update(copy.deepcopy(item))), []

    def look():
        now = contents(item)
        seen.append("old" if now == old else "new" if now == new else "torn")

    at_each_line(lambda: update(item), look)
    assert set(seen) == {"old", "new"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ADAPTING)
def test_a_fork_or_an_interrupt_in_an_update_leaves_it_usable(name, monkeypatch):
    item = ADAPTING[name]().fit(LOGITS, LABELS)
    old, new = contents(item), contents(update(copy.deepcopy(item)))
    inside, go_on, store = threading.Event(), threading.Event(), type(item).store

    def store_and_wait(self, **tensors):
        store(self, **tensors)
        if threading.current_thread() is thread:
            inside.set()
            go_on.wait()
            raise KeyboardInterrupt

    def interrupted():
        with suppress(KeyboardInterrupt):
            update(item)

    monkeypatch.setattr(type(item), "store", store_and_wait)
    thread = threading.Thread(target=interrupted)
    thread.start()
    try:
        assert inside.wait(120)
        assert contents(item) == contents(copy.deepcopy(item)) == old
        if (child := os.fork()) == 0:
            signal.alarm(120)  # ends a child that hangs
            try:
                os._exit(int(contents(update(item)) != new))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        go_on.set()
        thread.join()
    assert contents(item) == old
    assert contents(update(item)) == new


@pytest.mark.parametrize("kind", [cp.AdaptiveConformal, cp.QuantileTracker])
@pytest.mark.parametrize("classes", [3, 5])
def test_a_region_of_another_shape_is_refused(kind, classes):
    rule = kind(cp.LAC()).fit(LOGITS, LABELS)
    with pytest.raises(ValueError, match=rf"region has shape \(9, {classes}\); expected \(9, 4\)"):
        rule.update(LOGITS[:9], LABELS[:9] % 3, region=torch.ones(9, classes, dtype=torch.bool))
    rule = kind(cp.Residual()).fit(LOGITS, LOGITS + 1)
    with pytest.raises(ValueError, match=r"expected \(9, 4, 2\)"):
        rule.update(LOGITS[:9], LOGITS[:9], region=torch.zeros(9, classes, 2))


def test_complex_numbers_are_refused():
    _, mean, _, y = noisy_line(100)
    rule = cp.SplitConformal(cp.Residual()).fit(mean, y)
    sets = cp.SplitConformal(cp.LAC()).fit(LOGITS, LABELS)
    for action in (
        lambda: rule.fit(mean + 1j, y),
        lambda: rule.fit(mean, y + 1j),
        lambda: rule((mean + 1j).numpy()),
        lambda: sets(LOGITS + 1j),
        lambda: cp.TemperatureScaling().fit(LOGITS + 1j, LABELS),
        lambda: cp.DriftMonitor().fit(mean + 1j),
    ):
        with pytest.raises(TypeError, match="complex"):
            action()


@pytest.mark.parametrize("name", ["c.safetensors", "c.pt.tmp", "c.PT", "c.pt.gz"])
def test_a_new_name_with_an_extension_is_a_file(name, tmp_path):
    fitted("lac", rows=60).save_calibration(tmp_path / name)
    assert (tmp_path / name).is_file()


def test_a_calibration_never_replaces_another_kind_of_file(tmp_path):
    wrapped, path = fitted("lac", rows=60), tmp_path / "model.pt"
    torch.save(wrapped.model.state_dict(), path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="no calibration file"):
        wrapped.save_calibration(path)
    assert path.read_bytes() == before
