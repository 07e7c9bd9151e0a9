import copy
import json
import shutil

import commands
import gguf
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on PATH")
OLMO_ROPE = {"full_attention": tiny.YARN | {"beta_fast": 32, "attention_factor": 1.1386294}}
OLMO_ROPE["sliding_attention"] = {"rope_type": "default", "rope_theta": 100.0}


def save(folder, family="llama", tokenizer=None, **options):
    model = tiny.tapered_model(family, **{"dwa": "none", "exit_lens": True} | copy.deepcopy(options))
    tiny.with_uneven_vectors(model).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return model


@pytest.mark.parametrize("depth", [4, 6])
def test_a_stock_export_has_the_exits_logits(family, ids, depth, tmp_path):
    model = save(tmp_path / "in", family, tie_word_embeddings=True)
    printed = commands.succeed(
        "export", tmp_path / "in", tmp_path / "out", "--format", "transformers", "--depth", depth
    )
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert stock.config.model_type == family and stock.config.num_hidden_layers == depth and not any(report.values())
    assert not list((tmp_path / "out").glob("*.py")) and "auto_map" not in (tmp_path / "out/config.json").read_text()
    assert_close(stock(ids, use_cache=False).logits, model(ids, exit_depth=depth).logits, atol=1e-4, rtol=1e-4)
    tiny.stock_model(family, layers=depth, tie_word_embeddings=depth == 6).save_pretrained(tmp_path / "stock")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors").keys() for name in ("out", "stock"))
    assert ours == theirs and printed.splitlines()[-1] == f"vllm serve {tmp_path / 'out'}"
    assert f"{stock.num_parameters():,} parameters" in printed and "sampler is left out" in printed


@pytest.mark.parametrize(
    ("family", "options", "kind", "cause"),
    [
        ("llama", {"dwa": "2x2"}, "transformers", "trained DWA"),
        ("llama", {"dwa": "2x2"}, "gguf", "trained DWA"),
        ("rwkv", {}, "gguf", "not rwkv"),
        ("gemma", {}, "decilm", "vllm serve"),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 5}, "gguf", "in this order"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 6}, "mlx", "no layer with full attention"),
        ("llama", {"shape": {"kv_heads": [3, 2, 2, 2, 2, 2]}}, "transformers", "a layer here has more"),
        ("mistral", {}, "mlx", "sliding-window"),
        ("mistral", {}, "gguf", "sliding-window"),
        ("llama", {"hidden_act": "relu"}, "gguf", "activation"),
        ("gemma", {"tie_word_embeddings": False}, "gguf", "separate head"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(family, options, kind, cause, tmp_path):
    save(tmp_path / "in", family, **options)
    assert cause in commands.refuse(tmp_path, "export", tmp_path / "in", tmp_path / "out", "--format", kind)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text", "starcoder2", "phi"])
def test_a_stock_export_pads_heads_and_missing_blocks(family, ids, tmp_path):
    model = save(tmp_path / "in", family, **tiny.BLOCKS)
    printed = commands.succeed("export", tmp_path / "in", tmp_path / "out")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(stock(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert stock.config.model_type == family and f"-> {stock.num_parameters():,} parameters" in printed


def test_gguf_has_the_real_widths_and_the_template(tmp_path):
    save(tmp_path / "in").to(torch.bfloat16).save_pretrained(tmp_path / "in")
    commands.succeed("export", tmp_path / "in", tmp_path / "out.gguf", "--format", "gguf", "--depth", 5)
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert reader.fields["deci.feed_forward_length"].contents() == [96, 96, 64, 64, 64]
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHAT_TEMPLATE
    tensor = next(tensor for tensor in reader.tensors if tensor.name == "blk.4.ffn_up.weight")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "in").model.layers[4].mlp.up_proj.weight
    assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type)[:48], expected.detach().float().numpy())


def sentencepiece_tokenizer():
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_bos_token = False  # llama-perplexity would put it at the start of each window
    return tokenizer


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "options", "make_tokenizer"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, tiny.tokenizer),
        ("llama", {"rope_parameters": tiny.LLAMA3_ROPE, "tie_word_embeddings": True}, tiny.tokenizer),
        ("mistral", {"sliding_window": None}, sentencepiece_tokenizer),
        ("qwen2", {"rope_parameters": tiny.YARN}, tiny.tokenizer),
        ("qwen3", {}, tiny.tokenizer),
        ("gemma", {"exit_lens": False}, sentencepiece_tokenizer),
        (
            "gemma2",
            {"exit_lens": False, "final_logit_softcapping": 9.0, "attn_logit_softcapping": None},
            tiny.tokenizer,
        ),
        ("gemma3_text", {"rope_parameters": tiny.GEMMA_ROPE, "query_pre_attn_scalar": 20}, sentencepiece_tokenizer),
        ("phi3", {}, sentencepiece_tokenizer),
        ("phi3", tiny.LONGROPE, tiny.tokenizer),
        ("olmo2", {"tie_word_embeddings": True, "exit_lens": False}, tiny.tokenizer),
        ("olmo3", {"rope_parameters": OLMO_ROPE}, tiny.tokenizer),
        ("cohere", {"exit_lens": False}, tiny.tokenizer),
        *((family, {}, tiny.tokenizer) for family in ("granite", "smollm3", "olmo3", "starcoder2", "gpt_neox", "gpt2")),
        ("qwen3", {"tie_word_embeddings": True, "exit_lens": False, "head_dim": 16}, tiny.tokenizer),
        *((family, tiny.BLOCKS, tiny.tokenizer) for family in ("llama", "qwen2", "phi3", "gemma3_text")),
        ("llama", {"shape": {"kv_heads": [0, 3, 1, 0, 2, 2]}, "attention_bias": True}, tiny.tokenizer),
        ("llama", tiny.HALVED | tiny.BLOCKS, tiny.tokenizer),
        ("qwen3", tiny.BLOCKS | {"tie_word_embeddings": True, "exit_lens": False}, tiny.tokenizer),
    ],
)
def test_llama_cpp_gives_the_same_tokens_and_probabilities(family, options, make_tokenizer, tmp_path):
    model = save(tmp_path / "in", family, make_tokenizer(), initializer_range=0.3, **options)
    path, text = tmp_path / "out.gguf", tiny.story(40) + "Café 2024, naïve?"
    commands.succeed("export", tmp_path / "in", path, "--format", "gguf", "--depth", 5)
    (tmp_path / "text.txt").write_text(text)
    common = ["-m", path, "-f", tmp_path / "text.txt"]
    ids = AutoTokenizer.from_pretrained(tmp_path / "in")(text).input_ids
    assert json.loads(commands.process(["llama-tokenize", *common, "--ids", "--log-disable"])) == ids

    # Its log can be cut short at exit, so read the file of log-probabilities. It scores each window's second half.
    saved = tmp_path / "scores"
    commands.process(["llama-perplexity", *common, "-c", 128, "-b", 128, "--chunks", 2, "--kl-divergence-base", saved])
    layout = np.dtype([("scale", "f4"), ("least", "f4"), ("levels", "u2", tiny.VOCAB)])
    rows = np.fromfile(saved, layout, offset=20 + 4 * 256)
    theirs = torch.tensor(rows["levels"] * rows["scale"][:, None] + rows["least"][:, None])
    ours = model(torch.tensor(ids[:256]).view(2, 128), exit_depth=5).logits[:, 64:-1].flatten(0, 1).log_softmax(-1)
    assert len(theirs) == len(ours) and (theirs - ours)[ours > -12].abs().mean() < 0.01


@pytest.mark.slow
def test_lm_evaluation_harness_scores_a_chosen_depth(tmp_path):
    lm_eval, tasks = pytest.importorskip("lm_eval"), pytest.importorskip("lm_eval.tasks")
    model, tokenizer = save(tmp_path / "in", dwa="2x1"), tiny.tokenizer()
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": "The cat went to the", "next": "barn"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": " {{next}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    manager = tasks.TaskManager(include_defaults=False)
    settings = f"pretrained={tmp_path / 'in'},exit_depth=3"
    results = lm_eval.simple_evaluate("hf", settings, [task], device="cpu", task_manager=manager, bootstrap_iters=0)
    ids = tokenizer("The cat went to the barn", return_tensors="pt").input_ids
    start = len(tokenizer("The cat went to the").input_ids)
    logits = model(ids, exit_depth=3).logits[0, start - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum").exp().item()
    assert results["results"]["local"]["perplexity,none"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "jamba", "rwkv"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_shallow_export_runs_or_is_refused(family, depth, ids, tmp_path):
    model = save(tmp_path / "in", family)
    if (result := commands.attempt("export", tmp_path / "in", tmp_path / "out", "--depth", depth)).status:
        assert "larger --depth" in result.err and depth < {"qwen3_5_text": 3, "jamba": 2, "rwkv": 2}[family]
    else:
        written = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(ids[:1], max_new_tokens=3)
        assert torch.equal(written, model.generate(ids[:1], max_new_tokens=3, exit_depth=depth))


def test_a_stock_export_has_the_fields_that_transformers_4_reads(tmp_path):
    save(tmp_path / "in", rope_parameters=tiny.LLAMA3_ROPE)
    commands.succeed("export", tmp_path / "in", tmp_path / "out")
    config, settings = (
        json.loads((tmp_path / "out" / f"{name}.json").read_text()) for name in ("config", "tokenizer_config")
    )
    assert {"rope_theta": config["rope_theta"]} | config["rope_scaling"] == tiny.LLAMA3_ROPE
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize(("format", "ending"), [("decilm", "--trust-remote-code"), ("mlx", "out")])
def test_a_folder_for_another_runtime_has_no_padding_and_can_be_pushed(hub, format, ending, tmp_path):
    model = save(tmp_path / "in", exit_lens=False)
    assert commands.succeed("export", tmp_path / "in", tmp_path / "out", "--format", format).strip().endswith(ending)
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert sum(tensor.numel() for tensor in tensors.values()) == model.num_parameters()
    commands.succeed("push", tmp_path / "out", "user/a")
    assert set(hub.repos["user/a"]) == {file.name for file in (tmp_path / "out").iterdir()}


def test_gemmas_runs_of_spaces_are_spaces_and_its_picture_token_may_lack_an_embedding(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["▁▁▁▁"])
    size = len(tokenizer)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    save(tmp_path / "in", "gemma3_text", tokenizer, vocab_size=size)
    commands.succeed("export", tmp_path / "in", tmp_path / "out.gguf")
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.ggml.tokens"].contents()[size - 1 :] == ["    "]


def test_a_full_disk_is_named_as_the_cause(source, tmp_path, monkeypatch):
    def write_part(writer, array):
        raise OSError("20480 requested and 4096 written")  # as numpy says it

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write_part)
    assert "disk is full" in commands.refuse(tmp_path, "export", source, tmp_path / "a.gguf")


def test_a_model_with_uneven_heads_is_not_sent_to_the_backend_that_cannot_run_it(tmp_path):
    tiny.tapered_model("qwen3", dwa="none", **tiny.BLOCKS).save_pretrained(tmp_path / "in")
    message = commands.refuse(tmp_path, "export", tmp_path / "in", tmp_path / "out", "--format", "decilm")
    assert "--format transformers" in message and "vllm serve" not in message
