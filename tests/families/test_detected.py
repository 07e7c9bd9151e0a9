import json
import sys

import commands
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import tapered
from tapered.conversion.head import Head
from tapered.devices import Compute
from tapered.families import building
from tapered.families.detecting import decoders
from tapered.families.registration import DETECTED

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:.*calibration tokens are few")
FEW = ["--samples", 8, "--seq-len", 32]
SETTINGS = {
    "phi": {},  # a head with a bias, and an MLP beside attention
    "gptj": {"n_inner": 64, "rotary_dim": 4},  # layers that return tuples, and get no keyword arguments
    "falcon": {"ffn_hidden_size": 64, "num_key_value_heads": None},  # and a head that drops them too
    "cohere2": {"logit_scale": 0.5, "sliding_window": 4},
    "glm4": {"head_dim": 8},  # a fused MLP, with a norm after it
    "lfm2": {"block_multiple_of": 16, "full_attn_idxs": [1, 4]},  # a width that is computed from the field
}


def save(family, folder):
    stock = tiny.stock_model(family, **SETTINGS[family])
    stock.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return stock


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_an_unlisted_family_is_cut_and_exported(family, ids, text_file, tmp_path):
    stock, out = save(family, tmp_path / "in"), tmp_path / "out"
    commands.succeed("convert", tmp_path / "in", tmp_path / "wide", "--widths", "96,80,64,64,72,64", "--dwa", "2x1")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "wide")(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4
    )

    commands.succeed(
        "convert", tmp_path / "in", out, "--size", 0.9, "--multiple-of", 8, "--data", text_file, *FEW, "--exit-lens"
    )
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.num_parameters() <= 0.9 * stock.num_parameters()
    commands.succeed("export", out, tmp_path / "stock", "--depth", 5)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert type(exported) is type(stock)
    assert_close(exported(ids).logits, model(ids, exit_depth=5).logits, atol=1e-4, rtol=1e-4)


def test_layers_that_return_tuples_train_and_are_analysed(ids, text_file, tmp_path):
    save("gptj", tmp_path / "in")
    options = ["--data", text_file, "--max-tokens", 800, "--seq-len", 16]
    learning = ["--max_steps", 2, "--dwa", "1x1", "--depth-sampler", "uniform", "--gradient_checkpointing"]
    commands.succeed("train", tmp_path / "in", tmp_path / "out", *options, *learning)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    whole, early = (model(ids, exit_depth=k, output_hidden_states=True).hidden_states for k in (6, 3))
    assert model.base_model.dwa.offsets.any() and len(early) == 4 and torch.equal(early[2], whole[2])
    examples = tapered.analysis.read_examples(text_file, tiny.tokenizer(), model.config, 8, 16)
    assert tapered.analysis.fit_residual_scales(model, examples, steps=1).scales != [1.0] * 6


def test_fitting_sees_the_heads_bias():
    model, state = tapered.convert(tiny.stock_model("phi"), "keep"), torch.randn(3, 32)
    assert_close(
        Head(model, Compute.pick("cpu", "float32")).logits(state).softmax(-1), model.lm_head(state).softmax(-1)
    )


@pytest.mark.parametrize(
    ("wrong", "claim"),
    [
        (("logits * config.logit_scale", "logits"), "exit_logits agrees"),
        (("(TaperedLayerMixin, ", "("), "DWA matches its formula"),
        (("'gate_proj', 'up_proj'", "'up_proj',"), "widening is lossless"),
    ],
)
def test_a_wrong_guess_is_refused_by_the_check_that_it_fails(monkeypatch, wrong, claim):
    monkeypatch.delitem(DETECTED, "cohere2", raising=False)
    monkeypatch.delitem(sys.modules, "tapered.modeling.cohere2_tapered", raising=False)
    monkeypatch.setattr(decoders, "_passed", set())
    source_of = building.family_source
    monkeypatch.setattr(building, "family_source", lambda *parts: source_of(*parts).replace(*wrong))
    with pytest.raises(tapered.TaperedError, match=claim):
        tapered.taper(tiny.stock_config("cohere2"))


def test_the_survey_names_each_kind_and_each_reason():
    names = ["llama", "phi", "mixtral", "llava", "mamba", "bert", "gpt_oss", "nothing", "paligemma"]
    verdicts = json.loads(commands.succeed("families", *names, "--json"))["verdicts"]
    kinds = ["dense", "dense", "mixture of experts", "multimodal"]
    assert [verdict["kind"] for verdict in verdicts] == kinds + [None] * 5
    causes = ["no MLP", "encoder", "experts are not stored", "does not have it", "later tokens"]
    assert all(cause in verdict["reason"] for cause, verdict in zip(causes, verdicts[4:], strict=True))


def test_plan_says_from_the_config_alone_whether_a_model_is_supported(tmp_path):
    tiny.stock_config("phi").save_pretrained(tmp_path)
    assert json.loads(commands.succeed("plan", tmp_path, "--json"))["source_widths"] == [64] * 6
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"per_layer_config": {"1": {"intermediate_size": 8}}}))
    assert "per_layer_config" in commands.refuse(tmp_path, "plan", tmp_path)


@pytest.mark.slow
def test_each_kind_loads_and_runs_without_the_package(ids, tmp_path):
    save("gptj", tmp_path / "gptj")
    tiny.mixture("deepseek_v3").save_pretrained(tmp_path / "mixture")
    tiny.multimodal("llava", text="phi")[0].save_pretrained(tmp_path / "llava")
    expected = []
    for name, auto in (("gptj", "CausalLM"), ("mixture", "CausalLM"), ("llava", "ImageTextToText")):
        commands.succeed(
            "convert", tmp_path / name, tmp_path / auto / name, "--widths", "96,80,64,64,72,64", "--dwa", "2x1"
        )
        model = getattr(sys.modules["transformers"], f"AutoModelFor{auto}").from_pretrained(tmp_path / auto / name)
        expected.append(model.generate(ids[:1], max_new_tokens=4, exit_depth=4).tolist())
    script = f"""
import pathlib, torch, transformers
for name in ("CausalLM/gptj", "CausalLM/mixture", "ImageTextToText/llava"):
    auto = getattr(transformers, "AutoModelFor" + name.split("/")[0])
    folder = pathlib.Path({str(tmp_path)!r}, name)
    auto.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder / "again")
    model = auto.from_pretrained(folder / "again", trust_remote_code=True)
    print(model.generate(torch.tensor({ids[:1].tolist()}), max_new_tokens=4, exit_depth=4).tolist())"""
    printed = commands.process([sys.executable, "-c", commands.WITHOUT_PACKAGE + script])
    assert [json.loads(line) for line in printed.splitlines()] == expected
