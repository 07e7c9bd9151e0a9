"""transformers' own batching and server, quantisers, and ONNX."""

import sys

import commands
import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    TorchAoConfig,
)

import tapered

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("configured", "asked"), [(None, None), (4, None), (None, 3), (2, 5)])
def test_generate_batch_writes_what_generate_does(family, configured, asked):
    model, prompts = tiny.tapered_model(family, exit_lens=True), [[5, 6, 7], [9, 10, 11, 12, 13]]
    model.config.exit_depth = configured
    settings = GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    limits = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    seen = set()
    model.model.register_forward_pre_hook(lambda *_: seen.add(model.config.exit_depth))
    answers = model.generate_batch(prompts, settings, limits, exit_depth=asked).values()
    alone = [model.generate(torch.tensor([ids]), max_new_tokens=5, exit_depth=asked)[0, len(ids) :] for ids in prompts]
    assert [answer.generated_tokens for answer in answers] == [ids.tolist() for ids in alone]
    assert seen == {configured}  # other threads share the config


@pytest.mark.slow
def test_transformers_serve_answers_with_dwa_and_an_exit_without_the_package(tmp_path):
    pytest.importorskip("uvicorn")
    model, tokenizer = tiny.tapered_model(exit_lens=True), tiny.tokenizer()
    model.config.exit_depth = 4
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "The cat"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :])
    start = commands.WITHOUT_PACKAGE + "from transformers.cli.transformers import main; main()"
    with commands.serving([sys.executable, "-c", start, "serve", tmp_path, "--trust-remote-code"]) as ask:
        answer = ask("chat/completions", model=str(tmp_path), messages=chat, max_tokens=6)
    assert answer["choices"][0]["message"]["content"] == expected


@pytest.fixture(scope="module")
def uneven(source, tmp_path_factory):
    model = tapered.convert(source, widths=[128, 96, 64, 64, 96, 64], dwa="2x1", exit_lens=True, samples=8, seq_len=32)
    model.model.dwa.offsets.data.normal_(std=0.02)
    model.save_pretrained(folder := tmp_path_factory.mktemp("uneven"))
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def quantiser(name, monkeypatch):
    library = pytest.importorskip(name.partition(" ")[0])
    if name == "torchao":
        return TorchAoConfig(library.quantization.Int8WeightOnlyConfig(version=2))
    # The 4-bit kernel for AVX-512 bfloat16 needs widths that are multiples of 64, and the tiny models have 32.
    monkeypatch.setattr(library.nn.modules, "has_avx512bf16", lambda: False)
    return BitsAndBytesConfig(
        load_in_4bit=name.endswith("4"), load_in_8bit=name.endswith("8"), bnb_4bit_quant_type="nf4"
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("name", ["bitsandbytes 8", "bitsandbytes 4", "torchao"])
def test_a_quantised_model_runs_and_is_scored_in_memory_or_saved(
    source, uneven, text_file, tmp_path, monkeypatch, name, is_stock
):
    folder, few = source if is_stock else uneven, {"samples": 2, "seq_len": 32}
    settings = quantiser(name, monkeypatch)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    whole, in_memory = (tapered.evaluate(subject, text_file, **few).loss for subject in (folder, model))
    assert 0 < abs(in_memory - whole) < 0.05
    assert tapered.evaluate(tmp_path, text_file, **few).loss == pytest.approx(in_memory, abs=1e-4)
    exits = (tapered.evaluate(subject, text_file, depth=3, **few).loss for subject in (folder, tmp_path))
    assert next(exits) == pytest.approx(next(exits), abs=0.1)


def test_a_model_in_memory_is_scored_as_its_folder_and_left_as_it_was(tuned, rows_file):
    model, options = AutoModelForCausalLM.from_pretrained(tuned).train(), {"answers_only": True, "samples": 20}
    assert tapered.evaluate(model, rows_file, **options) == tapered.evaluate(tuned, rows_file, **options)
    assert model.training
    with pytest.raises(tapered.TaperedError, match="tokenizer"):
        tapered.evaluate(tiny.stock_model(), rows_file)


@pytest.mark.slow
def test_onnx_gives_the_logits_of_an_exit_with_dwa(ids, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), tiny.tapered_model(exit_lens=True, use_cache=False)
    model.config.exit_depth = 3
    lengths = {"input_ids": {1: torch.export.Dim.DYNAMIC}}
    torch.onnx.export(model, (), tmp_path / "a.onnx", kwargs={"input_ids": ids}, dynamic_shapes=lengths, verbose=False)
    session = runtime.InferenceSession(tmp_path / "a.onnx", providers=["CPUExecutionProvider"])
    logits = torch.from_numpy(session.run(None, {"input_ids": ids[:, :7].numpy()})[0])
    assert_close(logits, model(ids[:, :7]).logits, atol=1e-4, rtol=1e-4)
