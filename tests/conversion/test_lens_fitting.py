import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tapered
from tapered.conversion.head import Head
from tapered.conversion.lens.fitting import LensTarget
from tapered.devices import Compute

HIDDEN, VOCABULARY, FITTED = 64, 20000, 8192


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def language(request):
    """A head and states like a trained model's: a few tokens take most of the mass, and most take almost none."""
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=VOCABULARY, hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(tapered.taper(config, "uniform")).requires_grad_(False)
    rows = model.lm_head.weight.normal_(std=0.3)
    rows[:, 0] = -1.5 * torch.arange(1, VOCABULARY + 1).log()
    states = torch.randn(FITTED + 1024, HIDDEN)
    states[:, 0] = 1
    return Head(model, Compute(torch.device("cpu"), request.param)), states


def test_a_sample_of_the_vocabulary_estimates_the_mean_embedding(language):
    head, states = language
    states = states[:256]
    exact = (states @ head.weight.float().T).softmax(-1) @ head.weight.float()
    estimate = head.sampled_mean_embedding(states, head.usage(states))
    assert not torch.equal(estimate, exact)
    assert (estimate - exact).norm() < 0.08 * (exact - exact.mean(0)).norm()


@pytest.mark.slow
def test_the_fit_to_the_predictions_beats_least_squares(language):
    head, final = language
    early = final.clone()
    early[:, HIDDEN // 2 :] = torch.randn(len(final), HIDDEN // 2)
    least_squares = torch.linalg.lstsq(early[:FITTED], final[:FITTED]).solution
    fitted = LensTarget(head, final[:FITTED]).fit(early[:FITTED]).T
    errors = [head.divergence(early[FITTED:] @ weights, final[FITTED:]) for weights in (fitted, least_squares)]
    assert errors[0] < 0.97 * errors[1]
