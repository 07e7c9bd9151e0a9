"""Layers that differ in their heads, or lack a block, against the stock model with those parts silenced."""

import copy
import json
import sys

import commands
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")
FAMILIES = sorted(name for name, family in tiny.FAMILIES.items() if family.attention)
KV_HEADS, WIDTHS = [0, 1, 2, 0, 1, 2], [64, 0, 64, 0, 64, 64]
HEAD = 8  # each key-value head has two query heads of this size


def first_heads(weight, name, count):
    if "qkv_proj" in name:
        queries, keys, values = weight.split([4 * HEAD, 2 * HEAD, 2 * HEAD])
        return torch.cat([queries[: 2 * HEAD * count], keys[: HEAD * count], values[: HEAD * count]])
    if name.endswith("o_proj.weight"):
        return weight[:, : 2 * HEAD * count]
    if "q_proj" in name:
        return weight[: 2 * HEAD * count]
    return weight[: HEAD * count] if "k_proj" in name or "v_proj" in name else weight


@torch.no_grad()
def twins(name):
    """A model with the shape above, and a stock one in which all that it lacks adds nothing."""
    stock, family = tiny.with_uneven_vectors(tiny.stock_model(name)), tiny.FAMILIES[name]
    model = AutoModelForCausalLM.from_config(tapered.taper(stock.config, widths=WIDTHS, kv_heads=KV_HEADS)).eval()
    for key, parameter in model.named_parameters():
        weight = stock.get_parameter(key)
        parameter.copy_(first_heads(weight, key, KV_HEADS[int(key.split(".")[2])]) if "self_attn" in key else weight)
    for layer, count, width in zip(stock.model.layers, KV_HEADS, WIDTHS, strict=True):
        layer.self_attn.o_proj.weight[:, 2 * HEAD * count :] = 0
        for projection, size in ((layer.self_attn.o_proj, count), (getattr(layer.mlp, family.mlp.output), width)):
            for parameter in () if size else projection.parameters():
                parameter.zero_()
    return model, stock


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_cached_decoding_are_the_silenced_stock_models(name, ids):
    model, stock = twins(name)
    assert_close(model(ids).logits, stock(ids).logits, atol=1e-5, rtol=1e-4)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    settings = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False}
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "static"}):
        assert torch.equal(model.generate(ids, **settings | options), stock.generate(ids, **settings | options))


def test_dwa_exits_and_drafts_work_as_without_a_cache(ids):
    config = tapered.taper(tiny.stock_config(), widths=WIDTHS, kv_heads=[0, 3, 1, 0, 0, 2], dwa="1x1")
    model = AutoModelForCausalLM.from_config(config).eval()
    model.model.dwa.offsets.data.normal_(std=0.2)
    for depth in (1, 4, 6):
        cached, uncached = (
            model.generate(ids, max_new_tokens=5, exit_depth=depth, use_cache=on) for on in (True, False)
        )
        assert torch.equal(cached, uncached)
    assert torch.equal(model.generate(ids[:1], max_new_tokens=5, assistant_early_exit=3), cached[:1])


def test_there_is_an_attention_map_for_each_layer(ids):
    model, _ = twins("phi3")
    model.set_attn_implementation("eager")
    assert [each.shape[1] for each in copy.deepcopy(model)(ids, output_attentions=True).attentions] == [0, 2, 4] * 2


def test_only_a_model_that_needs_it_has_the_newer_format(ids, tmp_path):
    shapes = {1: {"kv_heads": [2] * 6}, 2: {"kv_heads": KV_HEADS}}
    for version, shape in shapes.items():
        model = AutoModelForCausalLM.from_config(tapered.taper(tiny.stock_config(), **shape)).eval()
        model.save_pretrained(tmp_path / str(version))
        fields = json.loads((tmp_path / f"{version}/config.json").read_text())
        assert fields["tapered_format_version"] == version and ("kv_heads_per_layer" in fields) == (version == 2)
        assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / str(version))(ids).logits, model(ids).logits)


@pytest.mark.slow
def test_it_runs_without_the_package(ids, tmp_path):
    model, _ = twins("gemma3_text")
    model.save_pretrained(tmp_path)
    script = f"""import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}, trust_remote_code=True)
print(model.generate(torch.tensor({ids.tolist()}), max_new_tokens=4).tolist())"""
    printed = commands.process([sys.executable, "-c", commands.WITHOUT_PACKAGE + script])
    assert json.loads(printed) == model.generate(ids, max_new_tokens=4).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--lora", "--gradient_checkpointing"], ["--depth-sampler", "uniform"]])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_it_trains(options, text_file, tmp_path):
    twins("llama")[0].save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    training = [
        "--data",
        text_file,
        "--seq-len",
        32,
        "--max_steps",
        8,
        "--learning_rate",
        5e-3,
        "--save_strategy",
        "no",
    ]
    commands.succeed("train", tmp_path / "in", tmp_path / "out", *training, *options)
    before, after = (commands.scores(tmp_path / name, text_file)["loss"] for name in ("in", "out"))
    assert after < before - 0.2


def test_a_config_takes_the_shape_options_or_says_where_they_go():
    config = tapered.TaperedQwen3Config(num_hidden_layers=2, dwa="1x2", widths=[8, 0], kv_heads=[1, 0])
    assert (config.dwa_dilation, config.dwa_period, config.widths, config.kv_heads_per_layer) == (1, 2, [8, 0], [1, 0])
    with pytest.raises(ValueError, match=r"tapered\.taper"):
        tapered.TaperedQwen3Config(schedule="linear")
    # An earlier release saved such a keyword, and gave the model no DWA.
    assert type(config).from_dict(tapered.TaperedQwen3Config().to_dict() | {"dwa": "1x1"}).dwa_period is None


@pytest.mark.parametrize(
    ("family", "shape", "cause"),
    [
        ("llama", {"kv_heads": [1, 2]}, "2 entries for 6 layers"),
        ("llama", {"kv_heads": [1, 2, 1, 1, 1, -1]}, "kv_heads for layer 5"),
        ("gpt2", {"kv_heads": [1] * 6}, "cannot differ in their heads"),
        ("gpt2", {"widths": [8, 0, 8, 8, 8, 8]}, "width of layer 1"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(family, shape, cause):
    with pytest.raises(tapered.TaperedError, match=cause):
        tapered.taper(tiny.stock_config(family), **shape)


def test_heads_alone_leave_the_widths_as_they_are():
    heads = [2, 0, 1, 2, 2, 2]
    assert tapered.taper(tiny.stock_config(), kv_heads=heads).widths == [64] * 6
    assert tapered.taper(tiny.stock_config(), "cosine", kv_heads=heads).widths[0] == 96
