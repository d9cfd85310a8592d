"""The model report: its figures, its page for each kind of task, and users' text on it."""

import html.parser
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcp_lite as cp
from tests.support.assertions import refused
from tests.support.data import calibrated_logits, multilabel_logits, quantiles, seeded, with_gaps
from tests.support.detections import scenes
from torchcp_lite.report import model_report
from torchcp_lite.report.wording import percent

LOGITS, LABELS = calibrated_logits(1200, 4)
IMAGES = LOGITS.view(-1, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
POOLING = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())


class Page(html.parser.HTMLParser):
    """The tags, the texts and the table lines of a report's saved page."""

    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.sources, self.texts, self.lines = set(), [], [], []
        report.save(folder / "report.html")
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.lines.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if self.lasttag == "td":
            self.lines[-1].append(text)


def report_of(rule, inputs, targets, model=None, wrapper=None, **options):
    half = len(targets) // 2
    wrapped = cp.ConformalModel(model, rule, **(wrapper or {}))
    wrapped.fit(inputs[:half], targets[:half], progress=False)
    return wrapped, model_report(wrapped, inputs[half:], targets[half:], progress=False, **options)


def test_the_figures_are_those_of_evaluate_and_of_counting(tmp_path):
    groups = np.array(["north", "south"])[np.arange(600) % 2]
    wrapped, report = report_of(cp.SplitConformal(cp.LAC()), IMAGES, LABELS, POOLING, groups=groups)
    assert report.holds is True
    assert report.metrics == wrapped.evaluate(IMAGES[600:], LABELS[600:], groups=groups)

    sets, labels = wrapped(IMAGES[600:])["sets"], LABELS[600:]
    is_hit, sizes = sets[range(600), labels].double(), sets.sum(1)
    page = Page(report, tmp_path)
    for name, mask in (("2", labels == 2), ("south", groups == "south")):
        assert [name, str(int(mask.sum())), f"{is_hit[mask].mean():.1%}"] in [
            line[:3] for line in page.lines
        ]
    one = f"{(sizes == 1).double().mean():.1%} of the sets have one class"
    assert one in page.text
    assert one in str(report)
    first_miss = int((is_hit == 0).nonzero()[0])
    card = page.texts[page.texts.index(f"sample {first_miss}") :][:4]
    assert card[2:] == [f"true: {int(labels[first_miss])}", "(a miss)"]
    assert len(page.sources) == 2 + 12
    assert all(source.startswith("data:image/png") for source in page.sources)


def test_a_shortfall_heads_the_page(tmp_path):
    wrapped, _ = report_of(cp.SplitConformal(cp.LAC()), LOGITS, LABELS)
    report = model_report(wrapped, LOGITS, LABELS.roll(1))
    assert report.holds is False
    assert Page(report, tmp_path).texts[3].startswith("The guarantee does not hold")


def masks(*shape):
    truth = torch.rand(60, *shape, generator=seeded(0)) < 0.3
    return 3 * truth + torch.randn(truth.shape, generator=seeded(1)) - 2, truth


def pixels(*shape):
    logits, labels = calibrated_logits(60 * int(np.prod(shape)), 3)
    return logits.view(60, *shape, 3).movedim(-1, 1), labels.view(60, *shape)


def risk(**options):
    return cp.RiskControl(cp.LAC(), cp.miscoverage_rate, **options)


TOKENS = LOGITS.view(200, 6, 4), LABELS.view(200, 6).masked_fill(torch.arange(6) > 3, -100)
KINDS = {
    "two classes": lambda: (cp.SplitConformal(cp.LAC()), LOGITS[:, 0], LABELS == 0, "By class"),
    "1,000 classes": lambda: (
        cp.SplitConformal(cp.APS()),
        *calibrated_logits(900, 1000),
        "worst 15",
    ),
    "candidates": lambda: (
        cp.SplitConformal(cp.LAC(), padded=True),
        LOGITS,
        LABELS,
        "have several",
    ),
    "labels": lambda: (cp.SplitConformal(cp.MultiLabel()), *multilabel_logits(400), "By label"),
    "intervals": lambda: (cp.SplitConformal(cp.CQR()), *quantiles(400, 0), "nine in ten intervals"),
    "gaps": lambda: (
        cp.SplitConformal(cp.Residual(), ignore_nan=True),
        *with_gaps(400),
        "By target",
    ),
    "depth": lambda: (
        cp.RiskControl(cp.Residual(), cp.miscoverage_rate),
        masks(8, 8)[0],
        masks(8, 8)[1].float(),
        "For each pixel",
    ),
    "masks": lambda: (
        cp.RiskControl(cp.MultiLabel(), cp.false_negative_rate),
        *masks(1, 8, 8),
        "masks take up",
    ),
    "volumes": lambda: (risk(by_class=True), *pixels(3, 8, 8), "then the worst"),
    "tokens": lambda: (risk(), *TOKENS, "For each token"),
    "detections": lambda: (cp.DetectionControl(), *scenes(200, 0), "boxes for each image"),
    "abstaining": lambda: (cp.SelectivePrediction(0.2), LOGITS, LABELS, "passed on"),
    "flags": lambda: (cp.OperatingPoint(recall=0.8), LOGITS[:, 0], LABELS == 0, "It flags"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_task_has_what_applies_to_it(kind, tmp_path):
    rule, outputs, targets, words = KINDS[kind]()
    column = np.arange(len(targets) - len(targets) // 2) % 2
    wrapper = {"class_axis": -1} if kind == "tokens" else None
    wrapped, report = report_of(rule, outputs, targets, wrapper=wrapper, columns={"odd": column})
    page = Page(report, tmp_path)
    assert report.holds is True
    assert words in page.text
    assert wrapped.info["guarantee"] in page.texts
    assert "nan" not in page.text.split()


def test_without_a_guarantee_for_a_test_set_there_is_no_verdict(tmp_path):
    calibrated = cp.CalibratedModel(None, cp.TemperatureScaling()).fit(3 * LOGITS, LABELS)
    report = model_report(calibrated, 3 * LOGITS, LABELS)
    assert report.holds is None
    assert (
        f"was {100 * report.metrics['ece_uncalibrated']:.1f} before" in Page(report, tmp_path).text
    )
    with refused("no rule"):
        model_report(calibrated, LOGITS, LABELS, columns={"label": LABELS})
    _, report = report_of(cp.AdaptiveConformal(cp.LAC()), LOGITS, LABELS)
    assert report.holds is None
    assert "adapts in use" in str(report)


def test_users_text_stays_text(tmp_path):
    texts = ["<script>alert(1)</script>", '$\\frac$ & "q"', "猫", "\x1b[31m\udc80"]
    values = [texts[0] if label == 0 else texts[3] for label in LABELS[600:]]
    wrapped = cp.ConformalModel(None, cp.SplitConformal(cp.LAC()), class_names=texts)
    wrapped.fit(LOGITS[:600], LABELS[:600])
    report = model_report(
        wrapped,
        LOGITS[600:] - 2 * torch.eye(4)[0],
        LABELS[600:],
        groups=values,
        columns={"<i>": values},
        title="</title><u>",
    )
    page = Page(report, tmp_path)
    assert not {"script", "i", "u"} & page.tags
    assert {*texts[:3], "\\x1b[31m\\udc80", f"<i> is {texts[0]}"} <= {
        line[0] for line in page.lines if line
    }
    assert "\x1b" not in str(report)


def test_it_takes_one_pass_and_a_later_fit_changes_nothing(tmp_path):
    wrapped, whole = report_of(cp.SplitConformal(cp.LAC()), IMAGES, LABELS, POOLING)
    batches = iter(DataLoader(TensorDataset(IMAGES[600:], LABELS[600:]), 7))
    report = model_report(wrapped, batches)
    wrapped.fit(IMAGES[:20], LABELS[:20])
    assert Page(report, tmp_path).texts == Page(whole, tmp_path).texts


def test_examples_can_be_left_out_and_matplotlib_is_not_needed(tmp_path, monkeypatch):
    _, report = report_of(cp.SplitConformal(cp.LAC()), IMAGES, LABELS, POOLING, examples=False)
    assert "Examples" not in Page(report, tmp_path).texts
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    _, report = report_of(cp.SplitConformal(cp.LAC()), IMAGES, LABELS, POOLING)
    page = Page(report, tmp_path)
    assert page.sources == []
    assert "(a miss)" in page.texts


def test_a_percentage_has_the_digits_that_a_warning_prints():
    for count in range(20, 1980):  # every other share lies halfway between two roundings
        share = count / 2000
        digits = percent(share).removesuffix("%").replace(".", "")
        assert int(digits) == int(f"{share:.3f}".replace(".", ""))
