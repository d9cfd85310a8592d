"""Which samples the parts learn from, which set the threshold, and what a failed fit leaves."""

import contextlib
import copy
import math
import os
import sys
from inspect import CO_GENERATOR

import pytest
import torch
from torch import nn

import torchcp_lite as cp
from tests.support.assertions import (
    assert_coverage,
    assert_same_state,
    covered,
    weak_model_is_allowed,
)
from tests.support.builders import conformal
from tests.support.data import calibrated_logits, class_rows, loader
from tests.support.modules import classifier_net
from torchcp_lite import metrics
from torchcp_lite._fit.evaluation import Evaluation
from torchcp_lite._fit.fitting import FitOptions, fit_pipeline
from torchcp_lite._fit.pipeline import Pipeline
from torchcp_lite._fit.sources import HeldOutputs
from torchcp_lite._inputs.samples import Samples

X, Y = class_rows(300, 0)


class Spy(cp.TemperatureScaling):
    """Keeps T at 1, and notes the rows that it was shown by their first logit."""

    def learn(self, data):
        self.shown = set(data.values[:, 0, 0].tolist())
        self.store(inverse=torch.tensor(1.0))


class Reshuffling:
    def __init__(self, *tensors):
        self.tensors, self.passes = tensors, 0

    def __iter__(self):
        self.passes += 1
        order = torch.randperm(
            len(self.tensors[0]), generator=torch.Generator().manual_seed(self.passes)
        )
        return iter(loader(*(tensor[order] for tensor in self.tensors)))


@pytest.mark.parametrize(
    ("make", "max_values", "learnt", "scored"),
    [
        (loader, 10**6, 200, 800),
        (loader, 1000, 100, 900),
        (lambda *t: loader(*t, shuffle=True), 1000, 100, 900),
        (Reshuffling, 1000, 50, 50),
        (lambda *t: iter(loader(*t)), 1000, 50, 50),
    ],
)
def test_no_row_both_learns_and_sets_the_threshold(make, max_values, learnt, scored, recwarn):
    logits, labels = calibrated_logits(1000)
    labels, order = labels.sort()
    logits, spy = logits[order], Spy()
    wrapped = conformal(nn.Identity(), calibrator=spy).fit(
        make(logits, labels), max_values=max_values
    )
    kept = wrapped.rule.cells.scores[:-2]  # the last two stand for new rows
    nearest = (cp.LAC()(logits, labels) / kept[:, None]).log().abs().argmin(1)
    in_threshold = torch.zeros(1000, dtype=torch.bool).index_fill(0, nearest, True)
    assert len(kept) == scored
    in_lessons = torch.tensor([value in spy.shown for value in logits[:, 0].tolist()])
    assert (in_lessons.sum(), in_threshold.sum()) == (learnt, scored)
    assert not (in_lessons & in_threshold).any()
    assert len(labels[in_lessons].unique()) >= 9  # though the stream is sorted by class
    assert any("same order" in str(w.message) for w in recwarn) == (scored == 50)


def test_a_calibrator_that_does_not_learn_costs_no_rows():
    logits, labels = calibrated_logits(200, 1)
    wrapped = conformal(nn.Identity(), calibrator=cp.UndersamplingCorrection(0.2))
    assert wrapped.fit(loader(logits, labels)).rule.cells.counts[0] == 200
    assert {key: value.shape for key, value in wrapped(logits).items()} == {
        "logits": (200,), "probs": (200,), "sets": (200, 2),
    }  # fmt: skip


def test_coverage_holds_with_a_calibrator_that_overfits():
    logits, labels = calibrated_logits(20400, 20)
    wrapped = conformal(nn.Identity(), calibrator=cp.IsotonicCalibration())
    wrapped.fit(loader(logits[:400], labels[:400]))
    assert_coverage(covered(wrapped(logits[400:])["sets"], labels[400:]), 200)


def test_a_failed_fit_names_the_row_and_leaves_the_earlier_fit():
    logits, labels = calibrated_logits(300)
    wrapped = conformal(nn.Identity(), calibrator=cp.TemperatureScaling()).fit(
        loader(logits, labels)
    )
    before, bad = wrapped(logits), logits.clone()
    bad[[250, 290], 0] = math.nan
    with pytest.raises(ValueError, match=r"NaN in 2 samples \(the first is sample 250\)"):
        wrapped.fit(loader(bad, labels))
    for row in (298, 299):  # whichever stage gets it
        with pytest.raises(ValueError, match=f"first is sample {row}"):
            wrapped.fit(loader(2 * logits, labels.index_fill(0, torch.tensor(row), 10)))
    torch.testing.assert_close(wrapped(logits), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "score", "rows", "left"),
    [
        (cp.TemperatureScaling, cp.LAC(), 3000, 2400),
        (cp.TemperatureScaling, cp.LAC(), 300, 200),
        (cp.TemperatureScaling, cp.LAC(), 120, 60),
        (cp.TemperatureScaling, cp.RAPS("auto"), 3000, 2250),
        (lambda: cp.Chain([cp.TemperatureScaling()]), cp.LAC(), 3000, 2400),
        (lambda: cp.Chain([cp.TemperatureScaling(), cp.PlattScaling()]), cp.LAC(), 3000, 1500),
    ],
)
def test_each_learner_takes_the_share_that_it_needs(make, score, rows, left):
    wrapped = cp.ConformalModel(nn.Identity(), cp.SplitConformal(score), calibrator=make())
    assert wrapped.fit([calibrated_logits(rows, 4)]).rule.fit_metadata["rows"] == left


def test_the_warning_on_scant_classes_mentions_the_split():
    rule, batch = cp.SplitConformal(cp.LAC(), by_class=True), calibrated_logits(600, 60)
    with pytest.warns(cp.CalibrationWarning, match="Another 120 samples went to.*learn_share"):
        cp.ConformalModel(nn.Identity(), rule, calibrator=cp.TemperatureScaling()).fit([batch])


@pytest.mark.parametrize("max_values", [10**7, 30_000])
def test_held_outputs_give_what_a_model_with_a_loader_gives(max_values):
    (logits, labels), (new, truth) = (calibrated_logits(2000, 300, seed=s) for s in (0, 1))

    def parts():
        return {"rule": cp.SplitConformal(cp.LAC()), "calibrator": cp.TemperatureScaling()}

    pipeline = Pipeline(**parts(), head=None, from_logits=True, uses_output_fn=False)
    held = HeldOutputs(Samples.read(logits, labels))
    fit_pipeline(pipeline, held, FitOptions(max_values=max_values))
    wrapped = cp.ConformalModel(nn.Identity(), **parts())
    wrapped.fit(loader(logits, labels), max_values=max_values)
    assert_same_state(pipeline.rule, wrapped.rule, rtol=1e-6, atol=0)

    evaluation, answer = Evaluation(pipeline), wrapped(new)
    values = evaluation.values(evaluation.over(HeldOutputs(Samples.read(new, truth))))
    assert values["coverage"] == pytest.approx(float(metrics.coverage(answer["sets"], truth)))
    assert values["brier"] == pytest.approx(float(metrics.brier_score(answer["probs"], truth)))


#: The folders whose code carries out a wrapper's fit.
FIT_FOLDERS = {"_binding", "_running", "_fit", "_data", "_model"}


def fit_until(wrapped, rows, calls):
    """Press Ctrl-C at that call of a function in those folders, and count the calls."""
    made = []

    def interrupt(frame, event, argument):
        # Python swallows an interrupt in a generator that is being discarded.
        is_generator = frame.f_code.co_flags & CO_GENERATOR
        folder = os.path.basename(os.path.dirname(frame.f_code.co_filename))
        if folder in FIT_FOLDERS and not is_generator:
            made.append(event)
            if len(made) == calls:
                raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            wrapped.fit(rows)
    finally:
        sys.settrace(None)
    return len(made)


@weak_model_is_allowed
def test_an_interrupt_at_any_point_of_a_fit_leaves_the_earlier_one():
    wrapped = conformal(classifier_net(), calibrator=cp.TemperatureScaling()).fit([(X, Y)])
    expected, rows = wrapped(X), [(3 * X, Y)]
    total = fit_until(copy.deepcopy(wrapped), rows, 0)
    for calls in range(1, total - 5, total // 60):
        fit_until(wrapped, rows, calls)
        torch.testing.assert_close(wrapped(X), expected)
        assert wrapped.model.training
