"""A PEFT adapter is a MODEL for every command."""

import json

import commands
import peft
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, tokens=None, **settings):
    model = AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(tokens)
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = {
        "task_type": "CAUSAL_LM",
        "target_modules": ["q_proj", "up_proj"],
        "init_lora_weights": False,
    } | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return adapted.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["lm_head", "embed_tokens"]},
        {"trainable_token_indices": [5, 6]},
        {"tokens": ["<yes>", "<no>"]},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_a_conversion_computes_what_peft_does(settings, ids, tmp_path):
    tiny.stock_model(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    adapted = save_adapter(tmp_path / "base", tmp_path / "adapter", **settings)
    commands.succeed("convert", tmp_path / "adapter", tmp_path / "out", "--schedule", "keep")
    result = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(result(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == result.config.vocab_size


def test_every_command_takes_one(source, text_file, ids, tmp_path):
    adapted = save_adapter(source, adapter := tmp_path / "adapter")
    in_memory = tapered.evaluate(adapted, text_file, samples=8, seq_len=32).loss
    assert commands.scores(adapter, text_file)["loss"] == pytest.approx(in_memory, rel=1e-4)
    assert in_memory != pytest.approx(commands.scores(source, text_file)["loss"], rel=1e-2)
    assert_close(tapered.convert(adapted, "keep")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert commands.succeed("plan", adapter) == commands.succeed("plan", source)
    prompt = tiny.tokenizer()("The", return_tensors="pt")
    written = tiny.tokenizer().decode(adapted.generate(**prompt, max_new_tokens=20)[0])
    assert "The" + tapered.generate(adapter, "The", raw=True, max_new_tokens=20).text == written
    commands.succeed("train", adapter, tmp_path / "trained", "--data", text_file, "--max_steps", 1, "--seq-len", 16)
    commands.succeed("export", adapter, tmp_path / "stock")
    assert commands.scores(tmp_path / "stock", text_file)["loss"] == pytest.approx(in_memory, rel=1e-4)
    card = (tmp_path / "stock/README.md").read_text()
    assert "adapter was merged into tiny-llama" in card and "license: mit" in card and str(tmp_path) not in card
    assert "source" in commands.refuse(tmp_path, "convert", adapter, source, "--overwrite")


def test_one_on_the_hub_is_fetched_with_its_base(source, text_file, hub, tmp_path):
    save_adapter(source, adapter := tmp_path / "adapter")
    local = commands.scores(adapter, text_file)["loss"]
    edit(adapter, base_model_name_or_path="user/base")
    hub.add("user/base", source)
    hub.add("user/adapter", adapter)
    assert commands.scores("user/adapter", text_file)["loss"] == local


def edit(adapter, **fields):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"base_model_name_or_path": "/gone/base"}, "base_model_name_or_path"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"num_virtual_tokens": 4}, "learned prompt"),
        ({"target_modules": ["q_proj"]}, "only one of them has"),
        ({"r": 3}, "does not fit"),
    ],
)
def test_one_that_cannot_be_merged_whole_is_refused(fields, cause, source, tmp_path):
    save_adapter(source, tmp_path / "adapter")
    edit(tmp_path / "adapter", **fields)
    assert cause in commands.refuse(tmp_path, "convert", tmp_path / "adapter", tmp_path / "out", "--schedule", "keep")
