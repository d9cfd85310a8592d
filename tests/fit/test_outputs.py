"""Finding the tensor to score in a model's output, with and without an ``output_fn``."""

import pytest
import torch
from torch import distributions, nn

import torchcp_lite as cp
from tests.support.assertions import covered
from tests.support.builders import conformal
from tests.support.by_hand import X, Y
from tests.support.data import noisy_line


class Giving(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(x[:, 0], x[:, 1])


@pytest.mark.parametrize(
    ("make", "score", "expected"),
    [
        (lambda m, s: (m, s**2), cp.ScaledResidual("variance"), lambda m, s: [m, s**2]),
        (lambda m, s: [m - s, m + s], cp.CQR(), lambda m, s: [m - s, m + s]),
        (distributions.Normal, cp.ScaledResidual("log_variance"), lambda m, s: [m, 2 * s.log()]),
        (distributions.Normal, cp.ScaledResidual(), lambda m, s: [m, s]),
        (
            lambda m, s: distributions.NegativeBinomial(5, logits=m),
            cp.Residual(),
            lambda m, s: [5 * m.exp()],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's errors are about")
def test_pairs_and_distributions_are_read_as_the_score_needs(make, score, expected):
    _, mean, std, y = noisy_line(200)
    x, output = torch.stack([mean, std], 1), torch.stack(expected(mean, std), 1)
    intervals = conformal(Giving(make), score).fit([(x, y)])(x)["intervals"]
    torch.testing.assert_close(intervals, cp.SplitConformal(score).fit(output, y)(output))


@pytest.mark.parametrize(
    ("make", "score", "output_fn"),
    [
        (distributions.Normal, cp.CQR(), lambda m, x: m(x).icdf(torch.tensor([[0.2], [0.8]])).T),
        (lambda m, s: (m, s), cp.Residual(), lambda m, x: m(x)[0]),
    ],
)
def test_an_output_that_the_score_cannot_read_asks_for_an_output_fn(make, score, output_fn):
    _, mean, std, y = noisy_line(200)
    x = torch.stack([mean, std], 1)
    with pytest.raises(TypeError, match="def output_fn"):
        conformal(Giving(make), score).fit([(x, y)])
    wrapped = conformal(Giving(make), score, output_fn=output_fn)
    assert covered(wrapped.fit([(x, y)])(x)["intervals"], y).sum() == 181


def test_a_categorical_gives_its_logits_and_a_count_model_does_not():
    wrapped = conformal(nn.Identity(), output_fn=lambda m, z: distributions.Categorical(logits=z))
    torch.testing.assert_close(wrapped.fit([(X, Y)])(X)["probs"], X.softmax(1))
    with pytest.raises(TypeError, match="NegativeBinomial"):
        conformal(Giving(lambda m, s: distributions.NegativeBinomial(5, logits=m))).fit(
            [(X, Y > 0)]
        )


def test_an_output_fn_picks_among_outputs_and_gets_the_entries_that_it_names():
    class Pair(nn.Linear):
        def forward(self, ids, mask):
            return ids * mask, super().forward(ids)

    model, rows = Pair(4, 3), [{"ids": X, "mask": X > 0, "kinds": X, "labels": Y}]
    with pytest.raises(TypeError, match="def output_fn"):
        conformal(model).fit(rows)
    wrapped = conformal(model, output_fn=lambda m, ids, mask: m(ids, mask)[1]).fit(rows)
    torch.testing.assert_close(wrapped(X, X > 0)["logits"], model(X, X > 0)[1])
