import json
import re

import commands
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import tapered


def parameters(config):
    return AutoModelForCausalLM.from_config(config).num_parameters()


@pytest.mark.slow
@settings(max_examples=20)
@given(st.floats(0.45, 1), st.sampled_from([8, 16, 24]), st.booleans(), st.sampled_from([None, "1x1"]))
def test_a_size_is_never_passed_and_nearly_met(size, multiple, tied, dwa):
    source = tiny.stock_config(intermediate_size=240, tie_word_embeddings=tied)
    config = tapered.taper(source, "cosine", size=size, multiple_of=multiple, dwa=dwa)
    assert 0 <= size * parameters(source) - parameters(config) < multiple * 3 * 32
    assert not any(width % multiple for width in config.widths)


def test_the_smallest_size_that_an_error_names_can_be_had(family):
    source = tiny.stock_config(family)
    with pytest.raises(tapered.TaperedError, match="smallest possible") as error:
        tapered.taper(source, "uniform", size=0.01)
    smallest = float(re.search(r"at least (0\.\d+)", str(error.value))[1])
    config = tapered.taper(source, "uniform", size=smallest)
    assert smallest - 0.001 <= parameters(config) / parameters(source) <= smallest
    assert config.num_hidden_layers == (6 if family in ("jamba", "rwkv", "qwen3_5_text") else 2)


def test_wide_models_get_the_blocks_of_k_quants():
    source = tiny.stock_config(hidden_size=512, intermediate_size=4096)
    assert {width % 256 for width in tapered.taper(source, "cosine", size=0.7).widths} == {0}
    assert {width % 256 for width in tapered.taper(source, "cosine", size=0.25).widths} != {0}


def test_plan_gives_bytes_and_the_smallest_size(source):
    plan = json.loads(commands.succeed("plan", source, "--size", 0.6, "--json"))
    assert 0.5 < plan["parameters_after"] / plan["parameters_before"] <= 0.6
    assert plan["bytes_before"] == pytest.approx((source / "model.safetensors").stat().st_size, rel=0.03)
    assert f"Smallest:   --size {plan['smallest_size']}" in commands.succeed("plan", source, "--size", 0.6)
