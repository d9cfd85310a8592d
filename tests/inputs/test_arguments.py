"""An argument that is legal but probably a mistake is warned of."""

import pytest
import torch

import torchcp_lite as cp


@pytest.mark.parametrize(
    "make",
    [
        lambda alpha: cp.SplitConformal(cp.LAC(), alpha),
        lambda alpha: cp.RiskControl(cp.LAC(), cp.miscoverage_rate, alpha),
        lambda alpha: cp.ConformalDistribution(cp.Residual(), alpha),
        lambda alpha: cp.JackknifePlus(cp.Ridge(), alpha=alpha),
        cp.DetectionControl,
    ],
)
def test_an_alpha_that_looks_like_a_coverage(make):
    with pytest.warns(cp.CalibrationWarning, match=r"miss rate.*pass alpha=0\.05\.") as heard:
        make(0.95)
    assert len(heard) == 1
    assert make(0.05).alpha == 0.05
    assert cp.OperatingPoint(recall=0.1).recall == 0.1


def test_a_level_may_be_a_bfloat16_tensor():
    assert cp.SplitConformal(cp.LAC(), torch.tensor(0.25, dtype=torch.bfloat16)).alpha == 0.25
