"""What people really hold gives the clean result, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.data import calibrated_logits, noisy_line
from torchcp_lite import metrics
from torchcp_lite.report import calibration_report

LOGITS, LABELS = calibrated_logits(200, 3)
LOGITS = LOGITS.bfloat16().float()  # values that every float type holds exactly
Z, Y = LOGITS.numpy(), LABELS.numpy()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def backwards(array):
    return array[::-1].copy()[::-1]


USES = {
    "calibrator": lambda z, y: cp.PlattScaling().fit(z, y)(z),
    "rule": lambda z, y: cp.SplitConformal(cp.APS(), by_class=True).fit(z, y)(z, u=0.5),
    "risk": lambda z, y: cp.RiskControl(cp.LAC(), cp.miscoverage_rate).fit(z, y)(z),
    "metric": lambda z, y: metrics.expected_calibration_error(z, y, from_logits=True),
    "coverage": lambda z, y: metrics.class_coverage(LOGITS > 0, y),
    "report": lambda z, y: torch.tensor(
        calibration_report(a=(z, y), from_logits=True)["a"].resolution
    ),
    "wrapper": lambda z, y: cp.ConformalModel(
        nn.Identity(), cp.SplitConformal(cp.LAC()), calibrator=cp.TemperatureScaling()
    ).fit([(LOGITS, y)], progress=False)(LOGITS)["sets"],
}
FORMS = {
    "read-only": (read_only(Z), read_only(Y)),
    "float64, int32": (Z.astype(np.float64), Y.astype(np.int32)),
    "negative strides": (backwards(Z), backwards(Y)),
    "Fortran, uint8": (np.asfortranarray(Z), Y.astype(np.uint8)),
    "big-endian, uint16": (Z.astype(">f4"), Y.astype(np.uint16)),
    "pandas": (pd.DataFrame(Z), pd.Series(Y, index=np.arange(200)[::-1])),
    "nullable pandas": (pd.DataFrame(Z).astype("Float64"), pd.Series(Y, dtype="Int64")),
    "categorical": (Z, pd.Series(Y, dtype="category")),
    "lists": (Z.tolist(), Y.tolist()),
    "lists of tensors": (list(LOGITS), list(LABELS)),
    "half precision, a column of floats": (LOGITS.bfloat16(), LABELS[:, None].float()),
    "requires grad": (LOGITS.clone().requires_grad_(), LABELS.to(torch.int8)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", FORMS)
def test_usual_forms_give_the_clean_result(use, form):
    expected = USES[use](LOGITS, LABELS)
    torch.testing.assert_close(
        USES[use](*FORMS[form]).to(expected.dtype), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.eye(3)[Y], r"one-hot labels pass target\.argmax"),
        (np.array(["cat", "dog", "eel"])[Y], "holds text such as"),
        (pd.Series(["cat", "dog", "eel"] * 66 + ["cat"] * 2), "holds text such as 'cat'"),
        (pd.Series([None, *Y[1:]], dtype="Int64"), "NaN in 1 sample|none missing"),
        (Y + 1, "Count classes from 0"),
    ],
)
def test_other_forms_name_the_cause(use, labels, message):
    if use == "wrapper" and labels.ndim == 2:  # in batches, exact one-hot labels are read
        assert torch.equal(USES[use](Z, labels), USES[use](Z, Y))
        labels, message = 0.9 * labels + 0.1 / 3, "draw one label for each sample"
    with pytest.raises((TypeError, ValueError), match=message):
        USES[use](Z, labels)


def test_regression_takes_pandas_columns_and_integer_targets():
    table = pd.DataFrame({"guess": np.zeros(19), "truth": np.arange(1, 20), "site": ["a"] * 19})
    rule = cp.SplitConformal(cp.Residual()).fit(
        table["guess"], table[["truth"]], groups=table["site"]
    )
    intervals = rule(table["guess"], groups=table["site"])
    assert metrics.coverage(intervals, table["truth"]) == pytest.approx(18 / 19)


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
