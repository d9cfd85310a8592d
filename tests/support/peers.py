"""scikit-learn's calibration, as an independent result to compare with."""

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator


class Given(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose decision values are its input."""

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, x):
        return x[:, 0] if x.shape[1] == 1 else x

    def predict(self, x):
        return x.argmax(1)


def sklearn_probs(method, logits, labels):
    x, y = logits.double().reshape(len(labels), -1).numpy(), labels.numpy()
    peer = CalibratedClassifierCV(FrozenEstimator(Given().fit(x, y)), method=method).fit(x, y)
    return torch.from_numpy(peer.predict_proba(x)).float()
