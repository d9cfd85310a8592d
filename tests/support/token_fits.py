"""Fitting a wrapper on token outputs, and the threshold that it should find."""

import lightning as L
import pytest
import torch

import torchcp_lite as cp
from tests.support.token_models import MODELS, by_hand


def risk(score=None, **options):
    return cp.RiskControl(score or cp.LAC(), cp.miscoverage_rate, 0.2, **options)


def fitted(model, data, rule=None, batch_fn=None, **options):
    wrapped = cp.ConformalModel(model, rule or risk(), **{"class_axis": -1, **options})
    return wrapped.fit(data, batch_fn=batch_fn, progress=False)


def first_threshold(pairs, alpha=0.2):
    """Of 1 − p, by trying every token's."""
    scores = [1 - z.double().softmax(1)[range(len(y)), y] for z, y in pairs]
    tried = torch.cat(scores).sort().values
    total = sum((s[:, None] > tried).double().mean(0) for s in scores)
    return float(tried[(total + 1) / (len(scores) + 1) <= alpha + 1e-12][0])


def right_threshold(kind, model, rows):
    return pytest.approx(first_threshold(by_hand(kind, model, rows)), abs=1e-5)


class OwnLoss(L.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.model = kind, MODELS[kind]()

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, index):
        return self(**batch).loss

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
