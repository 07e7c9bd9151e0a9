import pytest
import tiny
import torch
from torch.testing import assert_close

from tapered.conversion.cutting import surgeon
from tapered.conversion.cutting.resizing import final_norm_of, run_through
from tapered.conversion.cutting.stakes import cost_factors, stakes_of, streamed_stakes
from tapered.conversion.head import Head
from tapered.conversion.probe import probe_of_predictions
from tapered.conversion.streaming import LayerStream
from tapered.devices import Compute

CPU = Compute(torch.device("cpu"))


@pytest.mark.parametrize("temperature", [1, 2])
def test_a_probes_gradients_have_the_losss_curvature_and_tokens_are_uncorrelated(temperature):
    weight, state = torch.randn(50, 4), torch.randn(4)
    states = state.repeat(20000, 1).requires_grad_()
    probe_of_predictions(states, lambda rows: rows @ weight.T, temperature).backward()
    chances = (weight @ state / temperature).softmax(-1)
    curvature = weight.T @ (chances.diag() - chances.outer(chances)) @ weight
    assert_close(states.grad.T @ states.grad / 20000, curvature, atol=0.05 * curvature.max(), rtol=0)
    assert (states.grad[1:].T @ states.grad[:-1] / 20000).abs().max() < 0.05 * curvature.max()


def test_stakes_taken_a_layer_at_a_time_are_those_of_one_backward_pass(ids):
    model = tiny.tapered_model().requires_grad_(False)  # its DWA is trained
    head = Head(model, CPU)
    stream = LayerStream(model, ids, CPU)
    run_through(model, stream, 2, "")
    before = stream.states[0].clone()
    torch.manual_seed(0)
    stakes, predictions = streamed_stakes(model, stream, [2, 4], final_norm_of(model, CPU), head)
    assert stream.depth == 2 and torch.equal(stream.states[0], before)

    seen = {}
    for index in (2, 4):
        down = model.model.layers[index].mlp.down_proj
        down.register_forward_pre_hook(lambda _, args, index=index: seen.update({index: args[0]}))
    normed = model.model(inputs_embeds=model.model.embed_tokens(ids).requires_grad_()).last_hidden_state.flatten(0, 1)
    torch.manual_seed(0)
    gradients = torch.autograd.grad(probe_of_predictions(normed, head.logits), list(seen.values()))
    expected = {index: (seen[index] * each).square().sum((0, 1)) for index, each in zip(seen, gradients, strict=True)}
    assert_close(stakes, expected, atol=1e-7, rtol=1e-3)
    assert_close(predictions, normed.detach())


def test_a_weak_neuron_stays_if_it_fires_where_its_direction_matters():
    activations, outgoing, gradients = torch.randn(4000, 8), torch.eye(8), torch.randn(4000, 8)
    activations[40:, 3] = 0
    gradients[:40, 3] *= 20
    gradients /= gradients.std(0)  # so on average, all directions matter alike
    gram = activations.T @ activations
    factors = cost_factors(stakes_of(activations, gradients @ outgoing), gram, outgoing)
    harms = (activations * gradients).square().sum(0)

    assert surgeon.removal_order(gram.inverse(), outgoing, 8, 1)[0].item() == 3
    order, costs = surgeon.removal_order(gram.inverse(), outgoing, 8, 8, factors)
    assert 0.4 < costs[order == 3].item() / harms[3] < 1.1


def test_a_neuron_that_never_fires_keeps_its_usual_cost():
    gram = torch.tensor([0.0, 1, 1, 1, 7]).diag()  # the last column is a bias
    assert_close(cost_factors(torch.tensor([0.0, 5, 5, 5]), gram, torch.ones(2, 5)), torch.ones(5))
