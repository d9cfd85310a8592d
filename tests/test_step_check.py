"""What the module's own step tells about units and batches, and that it changes nothing."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

import torchcp_lite as cp
from torchcp_lite.callbacks import ConformalCallback

from . import styles
from .data import loader
from .modules import Data, Regressor, line_rows, quiet_trainer
from .test_callbacks import lac
from .test_styles import NEW, TRUTH, X, Y, in_batches, right_sets
from .test_wrappers import conformal


def run_regressor(loss):
    steps = {"test_step": lambda self, batch, index: loss(self, *batch)}
    model, (x, y) = type("Stepping", (Regressor,), steps)(), line_rows(64, 0)
    model.register_buffer("scale", torch.tensor(7.0))
    model.scaler = nn.BatchNorm1d(1, affine=False)
    callback = ConformalCallback(cp.SplitConformal(cp.Residual()), dataloader=loader(x, y + 9))
    quiet_trainer(callback).test(model, loader(x, y + 9), verbose=False)
    return model, x


def both_units(self, x, y):
    output = self(x)[:, 0]
    return F.mse_loss(output, (y - 2) / self.scale) + F.l1_loss(output * self.scale + 2, y)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda m, x, y: F.mse_loss(m(x)[:, 0], (y - 2) / m.scale), r"target \(sub, div\)"),
        (lambda m, x, y: F.mse_loss(m(x), (3 * y).log1p()[:, None]), r"target \(mul, log1p\)"),
        (lambda m, x, y: F.mse_loss(m(x)[:, 0], y - x[:, 2]), r"target \(sub\)"),
        (lambda m, x, y: F.mse_loss(m(x), m.scaler(y[:, None])), r"target \(self.scaler\)"),
        (lambda m, x, y: F.mse_loss(m(x)[:, 0], y - y.mean()), r"target \(sub\)"),
        (both_units, "computes more.*mul, add"),
        (lambda m, x, y: F.mse_loss(m(x).view_as(y) * 5, y), "computes more.*mul"),
        (lambda m, x, y: F.mse_loss(m(x)[:, 0].clamp(min=4), y), "computes more.*clamp"),
        (lambda m, x, y: F.mse_loss(m(x / x.max().item())[:, 0], y), "prepares the input"),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's errors are about")
def test_a_step_in_other_units_is_named_as_the_cause(loss, cause):
    with pytest.warns(cp.CalibrationWarning, match=f"(?s){cause}.*def output_fn"):
        run_regressor(loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: F.mse_loss((m(x)[:, 0] + 9).log1p(), y.log1p()),
        lambda m, x, y: F.mse_loss((m(x)[:, 0] - 2) / m.scale, (y - 2) / m.scale),
        lambda m, x, y: ((m(x)[:, 0] - y).abs() / (y + 1)).mean(),
        lambda m, x, y: F.mse_loss(m(x)[y > 9, 0], y[y > 9].float()),
        lambda m, x, y: F.mse_loss(m(x).view_as(y).type_as(y), y),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's errors are about")
def test_a_loss_that_converts_both_sides_is_no_false_alarm(loss):
    assert run_regressor(loss)[0].scale == 7


def group(x):
    return (x[:, 3] > 0).long()


def plain(self, batch, x, y):
    return F.cross_entropy(self(batch[x]), batch[y])


#: The model's inputs, its step, and a batch with labels and without.
MISREAD = {
    "a group second": (
        styles.one,
        lambda m, b: plain(m, b, 0, 2),
        lambda x, y: (x, group(x), y),
        lambda x: (x, group(x)),
    ),
    "the label first": (
        styles.one,
        lambda m, b: plain(m, b, 1, 0),
        lambda x, y: (y, x),
        styles.one,
    ),
    "an id first": (
        styles.one,
        lambda m, b: plain(m, b, 1, 2),
        lambda x, y: (styles.ids(x), x, y),
        lambda x: (styles.ids(x), x),
    ),
    "an input last": (
        lambda x, shift: x - shift[:, None],
        lambda m, b: F.cross_entropy(m(b[0], b[2]), b[1]),
        lambda x, y: (x + group(x)[:, None], y, group(x)),
        lambda x: (x + group(x)[:, None], group(x)),
    ),
    "the target first, by another name": (
        styles.one,
        lambda m, b: plain(m, b, "image", "drawn"),
        lambda x, y: {"drawn": y, "image": x},
        lambda x: {"image": x},
    ),
}


#: The entries that are named, unless the first call fails before any step; and the ``batch_fn``.
READINGS = {
    "a group second": ("[0] as input and batch[2]", lambda b: styles.by_place(b, lambda b: b[2])),
    "the label first": (
        None,
        lambda b: (b, None) if torch.is_tensor(b) else (b[1], b[0]),
    ),
    "an id first": (None, lambda b: (b[1], b[2] if len(b) == 3 else None)),
    "an input last": (
        "[0], batch[2] as input and batch[1]",
        styles.BATCH_FNS["input after the target"],
    ),
    "the target first, by another name": (
        None,
        lambda b: (b["image"], b.get("drawn")),
    ),
}


@pytest.mark.parametrize("name", MISREAD)
def test_a_step_that_reads_its_batch_otherwise_has_its_entries_named(name):
    entries, batch_fn = READINGS[name]
    function, step, labelled, unlabelled = MISREAD[name]
    model, rows = styles.taking(function), in_batches(labelled, X, Y)
    type(model).test_step = lambda self, batch, index: step(self, batch)
    with pytest.raises((cp.CalibrationWarning, ValueError), match="a batch_fn") as caught:
        quiet_trainer(lac(dataloader=rows)).test(model, in_batches(labelled, NEW, TRUTH))
    assert entries is None or f"test_step takes batch{entries} as the target" in str(caught.value)
    trainer = quiet_trainer(lac(dataloader=rows, batch_fn=batch_fn))
    trainer.test(model, in_batches(labelled, NEW, TRUTH), verbose=False)
    for batches in (in_batches(labelled, NEW, TRUTH), in_batches(unlabelled, NEW)):
        sets = torch.cat([answer["sets"] for answer in trainer.predict(model, batches)])
        assert torch.equal(sets, right_sets(model))


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y, w: (w * F.cross_entropy(m(x), y, reduction="none")).mean(),
        lambda m, x, y, w: (m(x), y.tolist(), w),
        lambda m, x, y, w: (m(x)[w > 0], y),
        lambda m, x, y, w: F.cross_entropy(m(x), y) + F.mse_loss(m(x)[:, 0], w),
    ],
)
def test_a_step_that_also_uses_another_entry_is_no_false_alarm(step):
    model = styles.taking(styles.one)
    type(model).test_step = lambda self, batch, index: step(self, *batch)
    trainer = quiet_trainer(lac(dataloader=loader(X, Y, X[:, 0])))
    assert trainer.test(model, loader(NEW, TRUTH, NEW[:, 0]), verbose=False)[0]


class Encoder(styles.Base):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x, mask):
        return self.net(self.encoder(x, src_key_padding_mask=mask).mean(1))

    def step(self, batch):
        return F.cross_entropy(self(*batch[:2]), batch[2])


def test_watching_leaves_a_transformer_its_fast_path():
    def rows():
        mask = torch.arange(5) > torch.arange(64)[:, None] % 4
        return loader(X.repeat(2, 1)[:320].view(64, 5, 4), mask, Y[:64])

    model, callbacks = Encoder(), [lac(dataloader=rows(), name=name) for name in "ab"]
    (alone,), (watched,) = (
        quiet_trainer(*c).test(model, rows(), verbose=False) for c in ([], callbacks)
    )
    assert watched["test_loss"] == alone["test_loss"]


def test_a_copy_made_in_a_watched_step_stands_alone():
    class Copying(styles.CallsNet):
        def test_step(self, batch, batch_idx):
            copies.extend([copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net))])

    copies, model = [], Copying().eval()
    quiet_trainer(lac(), lac(name="other")).test(model, datamodule=Data(), verbose=False)
    expected = model.net(X)
    nn.init.zeros_(model.net[0].weight)
    with torch.no_grad():
        assert all(torch.equal(net(X), expected) for net in copies)


@pytest.mark.parametrize("step", ["batch, index, dataloader_idx=0", "dataloader_iter"])
def test_a_test_loader_without_labels_is_left_out(step):
    model = styles.taking(styles.one)
    body = "next(dataloader_iter)" if "iter" in step else "None"
    type(model).test_step = eval(f"lambda self, {step}: {body}")
    trainer = quiet_trainer(lac(dataloader=loader(X, Y)))
    with pytest.warns(cp.CalibrationWarning, match="Test loader 1 gave no labelled samples"):
        trainer.test(model, [loader(NEW, TRUTH), loader(NEW)], verbose=False)
    assert 0.7 < trainer.callback_metrics["conformal/coverage/dataloader_idx_0"] <= 1


def test_a_packed_sequence_alone_is_one_input():
    model = styles.taking(lambda packed: packed.data)
    rows = in_batches(lambda x, y: (pack_sequence(x[:, None]), y), X, Y)
    new = in_batches(lambda x: pack_sequence(x[:, None]), NEW)
    answers = quiet_trainer(lac(dataloader=rows)).predict(model, new)
    assert torch.equal(torch.cat([answer["sets"] for answer in answers]), right_sets(model))


def test_an_output_fn_picks_among_outputs_and_gets_the_entries_that_it_names():
    class Pair(nn.Linear):
        def forward(self, ids, mask):
            return ids * mask, super().forward(ids)

    model, rows = Pair(4, 3), [{"ids": X, "mask": X > 0, "kinds": X, "labels": Y}]
    with pytest.raises(TypeError, match="def output_fn"):
        conformal(model).fit(rows)
    wrapped = conformal(model, output_fn=lambda m, ids, mask: m(ids, mask)[1]).fit(rows)
    torch.testing.assert_close(wrapped(X, X > 0)["logits"], model(X, X > 0)[1])
