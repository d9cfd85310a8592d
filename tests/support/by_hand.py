"""The samples of ``modules.Data``, and what a callback should make of them, worked out by hand."""

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import torchcp_lite as cp
from tests.support.data import class_rows, loader
from tests.support.modules import Data

(X, Y), (NEW, TRUTH) = class_rows(201, 2), class_rows(151, 3)  # as in Data


def by_hand(logits_of):
    """LAC's threshold and the test's log loss, for a function of the raw inputs."""
    with torch.no_grad():
        threshold = cp.SplitConformal(cp.LAC()).fit(logits_of(X), Y).threshold
        return float(threshold), float(F.cross_entropy(logits_of(NEW).double(), TRUTH))


def fitted_and_tested(trainer, model, **options):
    (logged,) = trainer.test(model, datamodule=Data(), verbose=False, **options)
    return float(trainer.callbacks[0].rule.threshold), logged["conformal/log_loss"]


def right_sets(model):
    with torch.no_grad():
        return cp.SplitConformal(cp.LAC()).fit(model.eval().logits(X), Y)(model.logits(NEW))


def in_batches(pack, *columns):
    return DataLoader([pack(*batch) for batch in loader(*columns)], None, collate_fn=lambda b: b)
