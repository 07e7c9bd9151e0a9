import pytest
import tiny
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close
from transformers import pipeline

GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}


def step_logits(model, ids, **options):
    return torch.stack(model.generate(ids, **WITH_LOGITS | options).logits, dim=1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_decoding_matches_uncached_at_every_depth(family, ids, cache):
    model = tiny.tapered_model(family, exit_lens=True)
    for depth in range(1, tiny.LAYERS + 1):
        cached = model.generate(ids, exit_depth=depth, cache_implementation=cache, **WITH_LOGITS)
        uncached = model(cached.sequences[:, :-1], exit_depth=depth, use_cache=False).logits[:, -5:]
        assert_close(torch.stack(cached.logits, dim=1), uncached, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [1, 4, None])
def test_beams_match_uncached_beams(family, ids, depth):
    model = tiny.tapered_model(family)
    options = GREEDY | {"num_beams": 3, "exit_depth": depth}
    assert torch.equal(model.generate(ids, **options), model.generate(ids, use_cache=False, **options))


@pytest.mark.parametrize("depth", [1, 4, None])
def test_left_padding_changes_nothing(family, ids, depth):
    model = tiny.tapered_model(family)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    if family == "rwkv":  # the stock model has no mask either
        with pytest.warns(UserWarning, match="left padding"):
            model(ids, attention_mask=mask)
        return
    padded = step_logits(model, ids * mask, attention_mask=mask, exit_depth=depth)
    assert_close(padded[:1], step_logits(model, ids[:1, 4:], exit_depth=depth), atol=1e-4, rtol=1e-4)


def test_pipeline_takes_a_depth():
    model, tokenizer = tiny.tapered_model(), tiny.tokenizer()
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    (result,) = generator("The cat", exit_depth=3, return_tensors=True, **GREEDY)
    expected = model.generate(tokenizer("The cat", return_tensors="pt").input_ids, exit_depth=3, **GREEDY)
    assert result["generated_token_ids"] == expected[0].tolist()


def test_self_speculative_decoding_equals_plain_decoding(family, ids):
    model = tiny.tapered_model(family, exit_lens=True)
    if family in ("jamba", "rwkv"):
        pytest.skip("assistant_early_exit fails for the stock family too")
    if hasattr(model.config, "layer_types") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("assistant_early_exit fails here for families with layer_types, stock ones too")
    options = GREEDY | {"max_new_tokens": 12}
    assert torch.equal(model.generate(ids[:1], assistant_early_exit=4, **options), model.generate(ids[:1], **options))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_fullgraph_compilation_does_not_recompile_per_token(family, ids):
    model = tiny.tapered_model(family, exit_lens=True)
    options = {"exit_depth": 5, "cache_implementation": "static", "max_new_tokens": 8}
    expected = step_logits(model, ids, **options)
    graphs = []
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)
    assert_close(step_logits(model, ids, **options), expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) <= (4 if family == "gemma2" else 2)  # the prompt, a token, and a sliding window's phases
