import pytest
import tiny
import torch
from torch.testing import assert_close

from tapered.modeling.dwa_tapered import DepthWeightedAverage


def logits_by_the_formula(model, ids, dilation, period, exit_depth):
    body = model.model
    weights = iter(body.dwa.offsets)
    x = [body.embed_tokens(ids)]
    y = x[0]
    rotary = body.rotary_emb(y, torch.arange(ids.shape[1])[None])
    for i in range(1, exit_depth + 1):
        y = body.layers[i - 1].forward(y, position_embeddings=rotary)
        x.append(y)
        if i % period == 0:
            y = sum(((i == j) + next(weights)) * x[j] for j in range(i + 1) if j % dilation == i % dilation)
    return model.lm_head(body.norm(y))


@pytest.mark.parametrize("exit_depth", [3, 6])
@pytest.mark.parametrize(("dilation", "period"), [(1, 1), (2, 1), (1, 2), (4, 3), (2, 3), (7, 1)])
def test_logits_and_gradients_match_the_formula(ids, dilation, period, exit_depth):
    model = tiny.tapered_model(dwa=f"{dilation}x{period}")
    fast, slow = (
        model(ids, exit_depth=exit_depth).logits,
        logits_by_the_formula(model, ids, dilation, period, exit_depth),
    )
    assert_close(fast, slow)
    with torch.no_grad():
        assert_close(model(ids, exit_depth=exit_depth).logits, slow)
    parameters = list(model.parameters())
    expected = torch.autograd.grad(slow.square().mean(), parameters, materialize_grads=True)
    for _ in range(2):  # a retained graph gives the same answer again
        actual = torch.autograd.grad(fast.square().mean(), parameters, materialize_grads=True, retain_graph=True)
        assert_close(actual, expected)


def test_the_papers_patterns():
    assert DepthWeightedAverage(48, 1, 1).offsets.numel() == 48 * 51 // 2
    dwa = DepthWeightedAverage(20, 4, 5)
    torch.nn.init.constant_(dwa.offsets, 0.5)
    read = {depth: row.nonzero().flatten().tolist() for depth, row in enumerate(dwa.matrix())}
    assert (read[4], read[5], read[10], read[20]) == ([4], [1, 5], [2, 6, 10], [0, 4, 8, 12, 16, 20])


def test_only_states_with_a_later_reader_are_kept():
    dwa = DepthWeightedAverage(12, 4, 5)
    history = dwa.new_history(12)
    assert [depth for depth in range(13) if history.needs(depth)] == [1, 2, 5, 6, 10]
    assert [depth for depth in range(13) if dwa.new_history(9).needs(depth)] == [1, 5]
    for depth in (1, 2, 5, 6, 10):
        dwa(torch.ones(1, 2, 3), depth, history)
    assert not history.stacks


def test_autocast_does_not_round_the_residual_stream():
    dwa = DepthWeightedAverage(1, 1, 1)
    torch.nn.init.constant_(dwa.offsets, 0.3)
    states, history = torch.randn(2, 1, 4, 8), dwa.new_history(1)
    with torch.autocast("cpu", torch.bfloat16):
        dwa(states[0], 0, history)
        assert_close(dwa(states[1], 1, history), 0.3 * states[0] + 1.3 * states[1])
