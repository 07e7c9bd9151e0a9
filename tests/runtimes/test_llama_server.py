import json
import shutil
from pathlib import Path

import commands
import gguf
import pytest
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")


def mlp_types(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors if ".ffn_" in t.name and len(t.shape) == 2}


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_every_mlp_is_quantised_in_one_step_or_two(source, tmp_path, kind):
    stock = tiny.stock_model(hidden_size=256, intermediate_size=16, layers=3)
    tapered.convert(stock, widths=[560, 272, 500]).save_pretrained(tmp_path / "in")
    tiny.tokenizer().save_pretrained(tmp_path / "in")
    printed = commands.succeed("export", tmp_path / "in", one := tmp_path / "my one.gguf", "--quantize", kind.lower())
    assert printed.splitlines()[-1] == f"llama-server -m '{one}'"
    commands.succeed("export", tmp_path / "in", tmp_path / "plain.gguf")
    commands.process(["llama-quantize", tmp_path / "plain.gguf", two := tmp_path / "two.gguf", kind])
    assert all(name.startswith("Q") for name in mlp_types(one) | mlp_types(two))
    assert commands.process(
        ["llama-completion", "-m", one, "-p", "The", "-n", 2, "-no-cnv", "--no-warmup"], errors="replace"
    )
    if kind == "Q8_0":  # ours, which needs no llama.cpp
        ours, theirs = ({t.name: t.data.tobytes() for t in gguf.GGUFReader(path).tensors} for path in (one, two))
        assert ours == theirs


def test_a_released_checkpoint_is_quantised_and_keeps_its_papers(source, tmp_path):
    commands.succeed("convert", source, tmp_path / "in", "--widths", "112,80,72,64,64,65")
    commands.succeed("export", tmp_path / "in", tmp_path / "a.gguf", "--quantize", "Q8_0")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert mlp_types(tmp_path / "a.gguf") == {"Q8_0"} and fields["general.license"].contents() == "mit"
    assert [step["command"] for step in json.loads(fields["tapered.history"].contents())] == ["convert", "export"]
    assert json.loads(fields["tapered.legal_texts"].contents()) == {"LICENSE": (source / "LICENSE").read_text()}


def test_a_type_that_cannot_be_made_is_refused_at_once(source, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "such as Q8_0" in commands.refuse(tmp_path, "export", source, tmp_path / "a.gguf", "--quantize", "int4")
    assert "llama-quantize" in commands.refuse(tmp_path, "export", source, tmp_path / "a.gguf", "--quantize", "Q4_K_M")
    assert "importance" in commands.refuse(tmp_path, "export", source, tmp_path / "a.gguf", "--quantize", "IQ2_XXS")
    assert "for GGUF" in commands.refuse(tmp_path, "export", source, tmp_path / "out", "--quantize", "Q8_0")


@needs_llama_cpp
@pytest.mark.parametrize("place", [1, 4])
def test_the_server_answers_a_chat_and_stops_where_transformers_does(source, tmp_path, place):
    commands.succeed("convert", source, folder := tmp_path / "in", "--widths", "112,80,72,64,64,65")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "The cat went to the"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    written = model.generate(prompt, max_new_tokens=12, repetition_penalty=1.0)[0, prompt.shape[1] :].tolist()
    stop = next(token for index, token in enumerate(written) if index >= 3 and token not in written[:index])
    ends = [*[2, 0, 1, 3][:place], stop]
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    command = commands.succeed("export", folder, tmp_path / "a.gguf").splitlines()[-1].split()
    with commands.serving([*command, "--no-warmup", "--no-webui"]) as ask:
        answer = ask("chat/completions", messages=chat, temperature=0, max_tokens=12)
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (
        prompt.numel(),
        written.index(stop) + 1,
    )
    assert (
        answer["choices"][0]["message"]["content"]
        .strip()
        .startswith(tokenizer.decode(written[: written.index(stop)]).strip())
    )
