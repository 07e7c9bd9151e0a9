import copy
import json

import commands
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, LlavaConfig

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:.*calibration tokens are few")
KINDS = ["gemma3", "mistral3", "llava", "idefics3", "qwen3_vl", "qwen3_5"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_passes_through_widths_dwa_an_exit_and_the_telescopic_loss(kind):
    stock, inputs = tiny.multimodal(kind)
    model = tapered.convert(stock, widths=[96, 80, 64, 64, 72, 64], dwa="2x1", depth_sampler=[4])
    assert isinstance(model, type(stock)) and model.config.text_config.widths[0] == 96
    assert_close(model(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)

    cut, labels = copy.deepcopy(stock), inputs["input_ids"]
    del cut.get_decoder().layers[4:]
    written = model.generate(**inputs, max_new_tokens=4, exit_depth=4)
    assert torch.equal(written, cut.generate(**inputs, max_new_tokens=4))
    both = sum(each(**inputs, labels=labels, use_cache=False).loss for each in (stock, cut))
    loss = model.train()(**inputs, labels=labels, use_cache=False).loss
    assert_close(loss, both, atol=1e-4, rtol=1e-4)
    loss.backward()
    assert model.get_decoder().dwa.offsets.grad.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_change_the_decoder_and_keep_the_rest(kind, ids, text_file, tmp_path):
    (stock, inputs), out = tiny.multimodal(kind), tmp_path / "out"
    stock.save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "processor_config.json").write_text('{"own": 1}')
    data = ["--data", text_file, "--max-tokens", 1500, "--seq-len", 32]
    printed = commands.succeed("convert", tmp_path / "in", tmp_path / "cut", "--size", 0.9, "--multiple-of", 8, *data)
    assert "no images" in printed and f"{stock.num_parameters():,} ->" in printed
    commands.succeed("train", tmp_path / "cut", out, *data, "--max_steps", 1, "--depth-sampler", "uniform")

    model = AutoModelForImageTextToText.from_pretrained(out)
    assert 0.88 < model.num_parameters() / stock.num_parameters() <= 0.9 and model(**inputs).logits.isfinite().all()
    assert AutoModel.from_pretrained(out).config.text_config.depth_sampler == "uniform"
    towers = {
        name: w
        for name, w in stock.state_dict().items()
        if not any(x in name for x in ("language_m", "text_m", "lm_head"))
    }
    assert towers and all(torch.equal(model.state_dict()[name], weight) for name, weight in towers.items())
    assert (out / "processor_config.json").read_text() == '{"own": 1}'
    assert ModelCard.load(out / "README.md").data.pipeline_tag == "image-text-to-text"

    commands.succeed("export", out, tmp_path / "text")
    text, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "text"), ids % 300
    assert_close(text(ids).logits, model(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


def test_taper_takes_a_multimodal_config_and_a_decoder_put_in_by_hand_warns(tmp_path):
    stock, inputs = tiny.multimodal("llava")
    config = tapered.taper(stock.config, depth_sampler="uniform")
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert (tmp_path / "llava_tapered.py").exists() and (tmp_path / "llama_tapered.py").exists()
    by_hand = LlavaConfig(text_config=config.text_config, vision_config=config.vision_config, image_token_index=300)
    with pytest.warns(UserWarning, match="telescopic term is dropped"):
        AutoModelForImageTextToText.from_config(by_hand).train()(**inputs, labels=inputs["input_ids"]).loss.backward()


def test_an_exit_set_on_the_whole_config_reaches_the_decoder(tmp_path):
    stock, inputs = tiny.multimodal("llava")
    (model := tapered.convert(stock, "keep")).save_pretrained(tmp_path)
    expected, model.config.exit_depth = model(**inputs, exit_depth=2).logits, 2
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path, exit_depth=2)
    assert torch.equal(model(**inputs).logits, expected) and torch.equal(loaded(**inputs).logits, expected)


def test_a_head_of_its_own_is_kept_where_the_config_does_not_say(tmp_path):
    stock, inputs = tiny.multimodal("mistral3")
    stock.lm_head.weight, stock.config.tie_word_embeddings = torch.nn.Parameter(torch.randn(tiny.VOCAB, 32)), False
    stock.save_pretrained(tmp_path / "in")
    fields = json.loads((tmp_path / "in" / "config.json").read_text())
    (tmp_path / "in" / "config.json").write_text(json.dumps({k: v for k, v in fields.items() if "tie_" not in k}))
    commands.succeed("convert", tmp_path / "in", tmp_path / "out", "--schedule", "keep")
    assert_close(AutoModelForImageTextToText.from_pretrained(tmp_path / "out")(**inputs).logits, stock(**inputs).logits)
