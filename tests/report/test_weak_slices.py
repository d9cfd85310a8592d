"""The search for weak slices: its columns, its p-values, and what it refuses."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp
from tests.support.assertions import assert_rate_within, refused
from tests.support.data import SEED
from torchcp_lite.report import model_report
from torchcp_lite.report.columns import read_column
from torchcp_lite.report.slices import find_weak_slices

N = 1000
NUMBERS = np.arange(N)
IS_WEAK = NUMBERS >= 900
IS_MISSED = np.where(IS_WEAK, NUMBERS % 2 == 0, NUMBERS % 20 == 0)
SAMPLES = torch.zeros(N), torch.tensor(9.0 * IS_MISSED)
DAYS = pd.date_range("2026-01-01", periods=N, freq="D")


@pytest.fixture(scope="module")
def wrapped():
    rule = cp.SplitConformal(cp.Residual())
    return cp.ConformalModel(None, rule).fit(torch.zeros(99), torch.rand(99))


def with_gap(values, gap):
    return [gap if is_weak else value for value, is_weak in zip(values, IS_WEAK, strict=True)]


NAMES = np.where(IS_WEAK, "east", np.where(NUMBERS % 3, "north", "west"))
FORMS = {
    "an array": (NUMBERS, "900 or more"),
    "a tensor": (torch.tensor(-NUMBERS / 2)[:, None], "-450 or less"),
    "a list": ((NUMBERS + 0.25).tolist(), "900.25 or more"),
    "large integers": (NUMBERS + 2**60, f"{2**60 + 900} or more"),
    "a middle": ((NUMBERS + 500) % N, "from 400 to 499"),
    "codes": (np.where(IS_WEAK, 17, NUMBERS % 39 * 2), "17"),
    "names": (NAMES, "east"),
    "a category": (pd.Series(NAMES, dtype="category"), "east"),
    "mixed": (with_gap(range(N), "n/a"), "n/a"),
    "flags": (IS_WEAK, "True"),
    "dates": (DAYS.to_series(index=NUMBERS), "2028-06-19 or later"),
    "with a zone": (pd.Series(DAYS.tz_localize("Asia/Tokyo")), "2028-06-19 or later"),
    "text with a zone": (list(DAYS.strftime("%Y-%m-%dT00:00:00Z")), "2028-06-19 or later"),
    "periods": (pd.Series(DAYS.to_period("D")), "2028-06-19 or later"),
    "times": ([datetime.time(k // 60, k % 60) for k in range(N)], "15:00:00 or more"),
    "seconds since 1970": (1.7e9 + 0.5 + np.arange(N), "1700000900.5 or more"),
    "date objects": (list(DAYS.date), "2028-06-19 or later"),
    "dates as text": (list(DAYS.strftime("%Y-%m-%d")), "2028-06-19 or later"),
    "durations": ([datetime.timedelta(hours=int(k)) for k in NUMBERS], "37 days, 12:00:00 or more"),
    "NaN": (np.where(IS_WEAK, np.nan, np.inf ** (NUMBERS % 3 - 1.0)), "missing"),
    "None": (with_gap(NAMES, None), "missing"),
    "NA": (pd.Series(with_gap(range(N), pd.NA), dtype="Int64"), "missing"),
    "NA among names": (pd.Series(with_gap(NAMES, pd.NA), dtype="string"), "missing"),
    "NaT": (pd.Series(with_gap(DAYS, pd.NaT)), "missing"),
    "masked": (np.ma.masked_array(NUMBERS % 7, IS_WEAK), "missing"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_slice_is_found_in_a_column_of_any_usual_form(form, wrapped):
    values, words = FORMS[form]
    others = {"empty": [None] * N, "constant": np.ones(N), "id": list(map(str, range(N)))}
    report = model_report(wrapped, *SAMPLES, columns={"it": values, **others}, progress=False)
    assert report.weak_slices == [(f"it is {words}", "it", 100, 0.5, 0.002)]
    assert "can form groups by it" in " ".join(str(report).split())


def test_the_weakest_comes_first_and_a_data_frame_goes_with_a_data_set(wrapped):
    frame = pd.DataFrame({"wide": NUMBERS >= 800, 7: NAMES})
    report = model_report(wrapped, TensorDataset(*SAMPLES), columns=frame, batch_size=33)
    assert [(weak.column, weak.coverage) for weak in report.weak_slices] == [
        (7, 0.5),
        ("wide", 0.725),
    ]


def test_for_one_flag_the_p_value_is_fishers_for_both_sides():
    is_missed = np.repeat([1, 0, 1, 0], [22, 78, 9, 91]).astype(float)
    (weak,) = find_weak_slices(is_missed, [read_column("flag", np.arange(200) < 100)])
    exact = stats.fisher_exact([[22, 78], [9, 91]]).pvalue
    assert weak.p_value == pytest.approx(exact, abs=4 * (exact / 499) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("is_fractional", [False, True])
def test_independent_columns_give_a_slice_5_percent_of_the_time(is_fractional):
    random = np.random.default_rng(SEED)
    found = []
    for _ in range(250):
        losses = random.beta(0.5, 4, 200) if is_fractional else 1.0 * (random.random(200) < 0.2)
        columns = [random.normal(size=200), random.integers(5, size=200).astype(str)]
        found.append(bool(find_weak_slices(losses, [read_column("", c) for c in columns])))
    assert_rate_within(found, 0.04, 0.05)


def test_columns_that_cannot_be_paired_with_the_samples_are_refused(wrapped):
    data = TensorDataset(*SAMPLES)
    with refused("shuffles"):
        model_report(wrapped, DataLoader(data, 50, shuffle=True), columns={"a": NUMBERS})
    with refused("1,000 values, but there are 990"):
        model_report(wrapped, DataLoader(data, 33, drop_last=True), columns={"a": NUMBERS})
    with refused("999 values, but there are 1,000"):
        model_report(wrapped, *SAMPLES, columns={"a": NUMBERS[1:]})
    with refused("same index in different orders"):
        model_report(
            wrapped, SAMPLES[0], pd.Series(SAMPLES[1]), columns={"a": pd.Series(NUMBERS)[::-1]}
        )
    with refused("one value for each"):
        model_report(wrapped, *SAMPLES, columns={"a": np.ones((N, 2))})
    with pytest.raises(TypeError, match="a data frame, or a mapping"):
        model_report(wrapped, *SAMPLES, columns=NUMBERS)
