"""The peers, each given precomputed outputs in the form that it is fastest with."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from torch import Tensor


class Given(ClassifierMixin, BaseEstimator):
    """A classifier whose output is its input."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Given":
        self.classes_ = np.arange(max(2, x.shape[1]))
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(1)


class GivenLogits(Given):
    def decision_function(self, x: np.ndarray) -> np.ndarray:
        return x[:, 0] if x.shape[1] == 1 else x


class GivenProbabilities(Given):
    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x


def sklearn_calibrator(method: str, logits: Tensor, labels: Tensor) -> CalibratedClassifierCV:
    x, y = logits.reshape(len(logits), -1).numpy(), labels.numpy()
    everything = [(np.arange(0), np.arange(len(y)))]  # one pass, where the default makes five
    model = FrozenEstimator(GivenLogits().fit(x, y))
    return CalibratedClassifierCV(model, method=method, cv=everything, ensemble=True).fit(x, y)


def mapie_sets(score: str, logits: Tensor, labels: Tensor, alpha: float) -> Callable[[Tensor], Any]:
    x, y = logits.softmax(1).numpy(), labels.numpy()
    peer = SplitConformalClassifier(
        GivenProbabilities().fit(x, y), 1 - alpha, score, random_state=0
    )
    peer.conformalize(x, y)
    options = {"include_last_label": "randomized"} if score == "aps" else None
    return lambda new: peer.predict_set(new.softmax(1).numpy(), options)[1][..., 0]


def _torchcp(name: str) -> Any:
    """One of TorchCP's subpackages, without its parents, which import torchsort."""
    if "torchcp" not in sys.modules:
        spec = importlib.util.find_spec("torchcp")
        if spec is None:
            raise SystemExit("TorchCP is missing: pip install --no-deps torchcp")
        root = spec.submodule_search_locations[0]
        for parent, path in (
            ("torchcp", root),
            ("torchcp.classification", f"{root}/classification"),
        ):
            sys.modules[parent] = types.ModuleType(parent)
            sys.modules[parent].__path__ = [path]
    return importlib.import_module(f"torchcp.classification.{name}")


def torchcp_sets(
    score: str, logits: Tensor, labels: Tensor, alpha: float
) -> Callable[[Tensor], Any]:
    scores = _torchcp("score")
    made = (
        scores.RAPS(penalty=0.01, kreg=5) if score == "raps" else getattr(scores, score.upper())()
    )
    peer = _torchcp("predictor").SplitPredictor(made, device=logits.device)
    peer.calculate_threshold(logits, labels, alpha)
    return peer.predict_with_logits
