"""Hugging Face's ``generate``, kept within the prediction set."""

import pytest
import torch

import torchcp_lite as cp
from tests.support.assertions import weak_model_is_allowed
from tests.support.token_models import WORDS, gpt2

pytestmark = weak_model_is_allowed


@pytest.mark.parametrize("alpha", [0.4, 0.99])
@pytest.mark.filterwarnings("ignore:alpha is the miss rate")
def test_generation_stays_within_the_set_and_keeps_the_likeliest_token(alpha):
    model, rule = gpt2(), cp.RiskControl(cp.LAC(), cp.miscoverage_rate, alpha)
    wrapped = cp.ConformalModel(model, rule, calibrator=cp.TemperatureScaling(), class_axis=-1)
    with pytest.raises(cp.NotFittedError):
        cp.hf.LogitsProcessor(wrapped)
    prompts, options = torch.randint(3, WORDS, (300, 2)), {"do_sample": True, "pad_token_id": 0}
    own = model.generate(prompts, max_new_tokens=6, min_new_tokens=6, **options)
    processor = cp.hf.LogitsProcessor(wrapped.fit([{"input_ids": own, "labels": own}]))
    assert wrapped.class_names is None

    ids = model.generate(
        prompts, max_new_tokens=3, logits_processor=[processor], eos_token_id=None, **options
    )
    result = wrapped(ids[:, :-1])
    allowed = (result["sets"] | (result["probs"] == result["probs"].amax(-1, keepdim=True)))[:, 1:]
    assert allowed.float().mean() < 0.7
    assert allowed.gather(2, ids[:, 2:, None]).all()
    scores = model(prompts).logits[:, -1].detach()
    assert torch.equal(processor(prompts, scores), scores.where(allowed[:, 0], -torch.inf))
    assert len(model.generate(prompts[:2], num_beams=2, logits_processor=[processor])) == 2
