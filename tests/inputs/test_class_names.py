"""Class names as targets, in saved states, and as the members of sets."""

import copy
import enum
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader

import torchcp_lite as cp
from tests.support.assertions import assert_same_state, covered, weak_model_is_allowed
from tests.support.builders import lac_model, token_model, wrap_identity
from tests.support.callbacks import aps
from tests.support.data import calibrated_logits, class_rows
from tests.support.modules import Classifier, Data, quiet_trainer
from tests.support.served import Residual
from torchcp_lite.callbacks import CalibrationCallback, ConformalCallback

pytestmark = weak_model_is_allowed

NAMES = ["tiger", 'chat, "é"\n', "0"]  # not in sorted order, and one looks like an index
X, Y = class_rows(200, 0)
LABELS = [NAMES[k] for k in Y]
MODEL = Residual(3)


def wrapper(names=NAMES, model=MODEL, rule=None):
    return cp.ConformalModel(model, rule or cp.SplitConformal(cp.APS()), class_names=names)


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        lambda labels: np.array(labels)[:, None],
        lambda labels: pd.Series(labels, index=range(500, 700)),
        lambda labels: pd.Series(labels, dtype="category"),
        lambda labels: pd.Categorical(labels, ["unused", *sorted(NAMES)]),
        lambda labels: pd.DataFrame({"label": labels}),
    ],
)
def test_names_calibrate_as_their_indices_do(form):
    expected = wrapper().fit([(X, Y)])
    for batch in ((X, form(LABELS)), {"x": X, "label": form(LABELS)}, (X, form(LABELS), Y * 0)):
        assert_same_state(wrapper().fit([batch]), expected)


def test_names_are_told_from_paths_and_from_a_second_input():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    model = Masked(4, 3)
    rows = [(x, label, f"{i}.png", i) for i, (x, label) in enumerate(zip(X, LABELS, strict=True))]
    found = wrapper(model=model).fit(DataLoader(rows, 7))
    assert_same_state(found, wrapper(model=model).fit([(X, Y)]), rtol=1e-5, atol=1e-6)


def test_binary_multilabel_and_adaptive_targets():
    model, words = Residual(1), ["yes" if k == 2 else "no" for k in Y]
    assert_same_state(
        *(wrapper(["no", "yes"], model).fit([(X, target)]) for target in (words, Y == 2))
    )
    present = X[:, :3] > 0.5
    present[:3] = False
    lists = [[name for name, on in zip(NAMES, row, strict=True) if on] for row in present]
    by_name, by_mask = (
        wrapper(rule=cp.SplitConformal(cp.MultiLabel())).fit([(X[:2], t[:2]), (X[2:], t[2:])])
        for t in (lists, present)
    )
    assert_same_state(by_name, by_mask)
    assert by_name.to_names(present) == lists
    streams = [wrapper(rule=cp.AdaptiveConformal(cp.LAC())).fit([(X, Y)]) for _ in range(2)]
    for stream, target in zip(streams, (LABELS, Y), strict=True):
        stream.update(X, target=target, region=present)
    assert_same_state(*streams)


def test_to_names():
    wrapped = wrapper(dict(enumerate(NAMES))).fit([(X, Y)])
    sets = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]]).bool()
    for given in (sets, sets.numpy(), {"sets": sets}):
        assert wrapped.to_names(given) == [["tiger", "0"], [], [NAMES[1]]]
    for wrong in (sets.float(), sets[0], sets[:, :2], sets[..., None]):
        with pytest.raises(ValueError, match=r"expected bool sets of shape \(N, 3\)"):
            wrapped.to_names(wrong)
    with pytest.raises(ValueError, match="Pass class_names="):
        wrapper(None).to_names(sets)


@pytest.mark.parametrize(
    ("names", "target", "message"),
    [
        (NAMES[:2], Y, "2 class_names for 3 classes"),
        ([*NAMES, "more"], LABELS, "4 class_names for 3 classes"),
        (None, LABELS, "Pass class_names="),
        (NAMES, [*LABELS[1:], "Tiger"], "'Tiger', which is not among"),
        (NAMES, pd.Categorical([None, *LABELS[1:]]), "nan, which is not among"),
        (["a", "a", "b"], ["a"] * 200, "more than once"),
        (NAMES, [NAMES[:2]] * 200, "other than one name for each sample"),
        ("abc", Y, "must be a list"),
        (set(NAMES), Y, "must be a list"),
    ],
)
def test_names_that_do_not_fit_are_refused(names, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrapper(names).fit([(X, target)])


def test_names_in_other_forms():
    for names in (enum.Enum("Kind", "a b"), [b"a", b"b"], pd.Index(["a", "b"])):
        assert wrapper(names).class_names == ["a", "b"]
    assert wrapper(torch.tensor([3, 5])).class_names == ["3", "5"]


def test_regression_has_no_classes():
    with pytest.raises(ValueError, match="is for classifiers"):
        wrapper(rule=cp.SplitConformal(cp.Residual()))
    with pytest.raises(ValueError, match="is for classifiers"):
        ConformalCallback(cp.SplitConformal(cp.Residual()), class_names=NAMES)


def test_names_are_saved_and_other_names_refused():
    wrapped, file = wrapper().fit([(X, Y)]), io.BytesIO()
    torch.save(wrapped.state_dict(), file)
    unnamed, state = wrapper(None), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    unnamed.load_state_dict(state)
    assert unnamed.class_names == copy.deepcopy(wrapped).class_names == NAMES
    assert_same_state(unnamed.fit([(X, LABELS)]), wrapped)
    with pytest.raises(ValueError, match="class_names was"):
        wrapper(NAMES[::-1]).load_state_dict(state)
    wrapped.load_state_dict(wrapper(None).fit([(X, Y)]).state_dict())
    assert wrapped.class_names == NAMES


class Named(Data):
    def __getattribute__(self, name):
        hook = super().__getattribute__(name)
        if name not in ("val_dataloader", "calibration_dataloader", "test_dataloader"):
            return hook
        return lambda: DataLoader([(x, NAMES[k]) for x, k in hook().dataset], 32)


class ReadsNames(Classifier):
    def validation_step(self, batch, index):
        target = torch.tensor([NAMES.index(name) for name in batch[1]])
        self.log("val_loss", self.loss(self(batch[0]), target))

    test_step = validation_step


def test_callbacks_read_save_and_hand_on_names(tmp_path):
    model, saver = ReadsNames(), ModelCheckpoint(tmp_path)
    callback = aps(class_names=NAMES, log_validation=True)
    probabilities = CalibrationCallback(cp.TemperatureScaling(), class_names=NAMES)
    trainer = quiet_trainer(callback, probabilities, saver)
    trainer.fit(model, datamodule=Named())
    path, rows = saver.best_model_path, Named().test_dataloader()
    (logged,) = quiet_trainer(aps()).test(model, rows, ckpt_path=path, verbose=False)
    (by_index,) = quiet_trainer(aps()).test(Classifier(), datamodule=Data(), ckpt_path=path)
    assert by_index.items() <= logged.items()
    for kind in (cp.ConformalModel, cp.CalibratedModel):
        assert kind.from_checkpoint(path, Classifier()).class_names == NAMES
    assert callback.wrap(model).class_names == copy.deepcopy(callback).class_names == NAMES

    rows = Data().test_dataloader()
    for names in (list("abc"), NAMES[::-1]):
        with pytest.raises(cp.StaleCalibrationError, match="class_names was"):
            quiet_trainer(aps(class_names=names)).test(Classifier(), rows, ckpt_path=path)


def test_a_wrong_count_speaks_before_training():
    calibrating = CalibrationCallback(cp.TemperatureScaling(), class_names=NAMES[:2])
    for trainer in map(quiet_trainer, (calibrating, aps(class_names=NAMES[:2]))):
        with pytest.raises(ValueError, match="2 class_names for 3"):
            trainer.fit(Classifier(), datamodule=Data())
        assert trainer.global_step == 0


def test_an_operating_point_takes_a_single_logits_two_names():
    logits = torch.linspace(-3, 3, 400)
    names, truth = ["ok", "fraud"], logits + torch.randn(400) > 0
    rule = cp.OperatingPoint(recall=0.9)
    wrapped = cp.ConformalModel(torch.nn.Identity(), rule, class_names=names)
    flagged = wrapped.fit([(logits, [names[k] for k in truth])])(logits)["flagged"]
    assert torch.equal(flagged, cp.OperatingPoint(recall=0.9).fit(logits, truth)(logits))


def test_a_name_that_the_model_lacks_counts_as_a_miss():
    logits, labels = calibrated_logits(500, 2)
    names = [["cat", "dog"][label] for label in labels[:-10]] + ["fox"] * 10
    with pytest.raises(ValueError, match="count as a miss: add its name"):
        wrap_identity(cp.SplitConformal(cp.LAC()), class_names=["cat", "dog"]).fit(
            [(logits, names)]
        )
    wrapped = wrap_identity(
        cp.SplitConformal(cp.LAC()),
        class_names=["cat", "dog", "fox"],
        output_fn=lambda model, x: pad(model(x), (0, 1), value=-math.inf),
    )
    sets = wrapped.fit([(logits, names)])(logits)["sets"]
    assert covered(sets[:-10], labels[:-10]).sum() == 451


def test_names_come_likeliest_first():
    wrapped = lac_model(nn.Identity(), class_names=list("abc"))
    sets, probs = [[True, True, True], [False] * 3, [True, False, True]], [[0.2, 0.5, 0.3]] * 3
    assert wrapped.to_names(sets, probs) == [["b", "c", "a"], [], ["c", "a"]]
    of_tokens = token_model(nn.Identity(), class_names=list("abc"))
    assert of_tokens.to_names([sets], np.array([probs])) == [[["b", "c", "a"], [], ["c", "a"]]]
    binary = lac_model(nn.Identity(), class_names=["no", "yes"])
    assert binary.to_names([[True] * 2] * 2, [0.8, 0.1]) == [["yes", "no"], ["no", "yes"]]
    with pytest.raises(ValueError, match="same call"):
        wrapped.to_names(sets, probs[:2])
