import json
import shutil
from collections import Counter

import commands
import pytest
import tiny
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tapered


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "convert MODEL OUT --data TEXT --schedule measured --budget 0.75 --samples 4 --heal-tokens 500 --exit-lens",
        "train MODEL OUT --data TEXT --lora --max_steps 1",
        "eval MODEL --data TEXT --samples 2",
        "generate MODEL The --max-new-tokens 2",
        "export MODEL OUT",
        "analyze MODEL OUT --data TEXT --samples 16",
    ],
)
def test_a_command_opens_its_source_once(source, text_file, tmp_path, monkeypatch, line):
    opened = Counter()
    for auto in (AutoConfig, AutoModelForCausalLM, AutoTokenizer):

        def counted(name, *args, auto=auto, real=auto.from_pretrained, **kwargs):
            opened[auto.__name__] += str(name) == str(source)
            return real(name, *args, **kwargs)

        monkeypatch.setattr(auto, "from_pretrained", counted)
    paths = {"MODEL": source, "OUT": tmp_path / "out", "TEXT": text_file}
    commands.succeed(*(paths.get(word, word) for word in line.split()))
    assert opened == {"AutoConfig": 1, "AutoModelForCausalLM": 1, "AutoTokenizer": 1}


@pytest.fixture
def own(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


def edit(file, **changes):
    file.write_text(json.dumps({k: v for k, v in (json.loads(file.read_text()) | changes).items() if v != "GONE"}))


def writing_lines(text_file):
    return [["convert", "--schedule", "keep"], ["train", "--data", text_file, "--max_steps", 1], ["export"]]


def test_what_a_command_does_not_change_is_copied_byte_for_byte(own, text_file, tmp_path):
    # As in SmolLM2: the class that is named builds its own rules, and saving it would lose the digits' step.
    spec = json.loads((own / "tokenizer.json").read_text())
    steps = [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]]
    edit(own / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    edit(own / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", extra_special_tokens="GONE")
    edit(own / "generation_config.json", temperature=0.6, do_sample=False, own_key=1)
    (own / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/rag.jinja", "preprocessor_config.json", "MODEL_LICENSE", "Notice.txt"):
        (own / name).write_bytes(b"{}\r\n")
    made = {"config.json", "model.safetensors", "README.md"}
    kept = {
        file.relative_to(own): file.read_bytes() for file in own.rglob("*") if file.is_file() and file.name not in made
    }
    for command, *options in writing_lines(text_file):
        commands.succeed(command, own, out := tmp_path / command, *options)
        assert {name: (out / name).read_bytes() for name in kept} == kept
        own = out


@pytest.mark.parametrize(("family", "named"), [("gpt2", "GONE"), ("qwen2", "LlamaTokenizer")])
def test_a_tokenizer_whose_class_came_from_the_model_type_stays_the_same(family, named, tmp_path):
    tiny.stock_model(family, vocab_size=400).save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    edit(tmp_path / "in" / "tokenizer_config.json", tokenizer_class=named)
    commands.succeed("convert", tmp_path / "in", tmp_path / "out", "--schedule", "keep")
    before, after = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("in", "out"))
    assert type(after) is type(before) and after("The cat's 12345").input_ids == before("The cat's 12345").input_ids


def test_an_adapter_beside_the_weights_is_named(own, text_file, tmp_path):
    (own / "adapter_config.json").write_text('{"base_model_name_or_path": "other"}')
    for command, *options in writing_lines(text_file):
        assert "adapter_config.json" in commands.refuse(tmp_path, command, own, tmp_path / "out", *options)
    (own / "config.json").unlink()
    assert "merge_and_unload" in commands.refuse(tmp_path, "generate", own, "The")


@pytest.mark.parametrize(
    ("family", "extra", "changes", "cause"),
    [
        ("llama", "v_head.weight", {}, "v_head.weight"),
        ("llama", None, {"num_hidden_layers": 5}, "model.layers.5"),
        ("llama", None, {"tie_word_embeddings": True}, "lm_head.weight"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", {}, None),
    ],
)
def test_every_tensor_is_used_or_named(family, extra, changes, cause, tmp_path):
    tiny.stock_model(family).save_pretrained(own := tmp_path / "in")
    tensors = {name: tensor.clone() for name, tensor in load_file(own / "model.safetensors").items()}
    save_file(tensors | ({extra: torch.ones(4)} if extra else {}), own / "model.safetensors")
    edit(own / "config.json", **changes)
    arguments = ["convert", own, tmp_path / "out", "--schedule", "keep"]
    assert cause in commands.refuse(tmp_path, *arguments) if cause else "lossless" in commands.succeed(*arguments)


def test_tensors_that_transformers_passes_over_in_silence_are_named(tmp_path):
    tiny.stock_model("qwen3_5_text").save_pretrained(own := tmp_path / "in")
    tensors = {name: tensor.clone() for name, tensor in load_file(own / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(4)}, own / "model.safetensors")
    with pytest.warns(UserWarning, match="mtp.fc.weight"):
        commands.succeed("convert", own, tmp_path / "out", "--schedule", "keep")
    assert "mtp.fc.weight" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("status", [500, 429])
@pytest.mark.parametrize("part", ["README.md", "LICENSE", "chat_template.jinja", "generation_config.json", "/tree/"])
def test_a_file_that_the_hub_fails_to_give_is_not_absent(hub, source, tmp_path, part, status):
    hub.add("user/tiny", source)
    hub.failures = {part: status}
    message = commands.refuse(tmp_path, "convert", "user/tiny", tmp_path / "out", "--schedule", "keep")
    assert "from the Hub" in message and "weights" not in message


def test_offline_only_a_cache_that_is_known_to_be_whole_will_do(hub, source, tmp_path, monkeypatch):
    hub.add("user/tiny", source)
    convert = ["convert", "user/tiny", tmp_path / "out", "--schedule", "keep"]
    for name in (
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
    ):
        hf_hub_download("user/tiny", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "chat template" in commands.refuse(tmp_path, "generate", "user/tiny", "The")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hf_hub_download("user/tiny", "chat_template.jinja")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert commands.succeed("generate", "user/tiny", "The", "--max-new-tokens", 2)
    assert "licence" in commands.refuse(tmp_path, *convert)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        commands.succeed(*convert, "--overwrite")
        assert (tmp_path / "out" / "LICENSE").exists()


@pytest.mark.slow
def test_a_revision_and_a_subfolder_name_the_model(hub, source, text_file, tmp_path):
    commands.succeed("convert", source, wide := tmp_path / "wide", "--schedule", "uniform", "--budget", 2)
    (wide / "LICENSE").unlink()
    hub.add("user/tiny", source)
    hub.add("user/branch", source)
    hub.add("user/branch", wide, inside="big/")
    hub.branches = {"v2": "user/branch"}
    place = ["--revision", "v2", "--subfolder", "big"]
    assert json.loads(commands.succeed("plan", "user/tiny", *place, "--json"))["source_widths"] == [128] * 6
    assert commands.scores("user/tiny", text_file, *place) == commands.scores(wide, text_file)
    assert commands.succeed("generate", tmp_path, "The", "--subfolder", "wide", "--max-new-tokens", 2)
    for command, *options in writing_lines(text_file):
        commands.succeed(command, "user/tiny", out := tmp_path / command, *options, *place)
        card = (out / "README.md").read_text()
        assert f"--revision {hub.revision('user/branch')} --subfolder big" in card and (out / "LICENSE").exists()
        assert AutoModelForCausalLM.from_pretrained(out).model.layers[0].mlp.up_proj.out_features == 128
    assert "no revision 'v3'" in commands.refuse(tmp_path, "plan", "user/tiny", "--revision", "v3")
    assert "no revisions" in commands.refuse(tmp_path, "plan", source, "--revision", "v2")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", "{", "tokenizer"),
        ("generation_config.json", "{", "generation_config.json is not"),
        ("config.json", "{", "config.json is not"),
        ("config.json", {"hidden_act": "nothing"}, "nothing"),
        ("config.json", {"pad_token_id": 999}, "pad_token_id"),
        ("config.json", {"rope_parameters": {"rope_type": "nothing"}}, "nothing"),
    ],
)
def test_a_bad_file_is_named_and_the_weights_are_not_blamed(own, tmp_path, file, content, cause):
    edit(own / file, **content) if isinstance(content, dict) else (own / file).write_text(content)
    for arguments in (["convert", own, tmp_path / "out"], ["generate", own, "The"]):
        assert cause in (message := commands.refuse(tmp_path, *arguments)) and "weights" not in message


def test_a_bad_token_or_name_is_named(hub, source, tmp_path):
    assert "no folder or Hub model" in commands.refuse(tmp_path, "plan", "user/tiny")
    hub.add("user/tiny", source)
    hub.failures = {"safetensors": 403}
    assert "token" in commands.refuse(tmp_path, "generate", "user/tiny", "The")


def test_a_token_beyond_the_embedding_is_named(own, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(own)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "The zebra", "completion": " ran"}] * 20)
    out, data = tmp_path / "out", ["--data", rows]
    for command, *rest in (["generate", "zebra"], ["eval", *data], ["analyze", out, *data], ["train", out, *data]):
        assert "320 embeddings" in commands.refuse(tmp_path, command, own, *rest)


def test_convert_points_to_the_function_that_writes(source):
    with pytest.raises(tapered.TaperedError, match="convert_checkpoint"):
        tapered.convert(source, push_to_hub="user/a")


def test_a_card_whose_results_name_no_data_set_is_no_obstacle(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "in")
    results = "model-index:\n- name: tiny\n  results:\n  - task: {type: text-generation}\n    metrics: []\n"
    (folder / "README.md").write_text(f"---\nlicense: mit\n{results}---\n# Tiny\n")
    commands.succeed("convert", folder, tmp_path / "out", "--schedule", "keep")
    assert "license: mit" in (tmp_path / "out/README.md").read_text()


def test_a_quantised_text_decoder_is_refused_as_a_quantised_model_is(tmp_path):
    model, _ = tiny.multimodal("llava")
    model.config.text_config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    model.config.save_pretrained(tmp_path / "in")
    assert "is quantised" in commands.refuse(tmp_path, "plan", tmp_path / "in")
