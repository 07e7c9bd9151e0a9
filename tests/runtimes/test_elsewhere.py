"""vLLM, MLX and transformers 4, each in the environment that scripts/check_runtimes.sh gives it."""

import copy
import os
from pathlib import Path

import commands
import pytest
import tiny
import torch

from benchmarks.elsewhere import run_in

pytestmark = pytest.mark.filterwarnings("ignore:The exit at depth", "ignore:AutoTokenizer splits")
ENVIRONMENTS = Path(os.environ.get("TAPERED_RUNTIMES", "no such folder"))
PROMPTS, NEW, TEXT = [[5, 60, 7, 200, 9, 41, 33], [100, 11, 12]], 8, "The cat's 12345 naïve owls"
WIDE = {"hidden_size": 128, "initializer_range": 0.08}  # vLLM's kernels need heads of at least 32
LLAMA3 = {"rope_parameters": tiny.LLAMA3_ROPE}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}


def needs(runtime):
    return pytest.mark.skipif(not (ENVIRONMENTS / runtime).is_dir(), reason=f"{runtime}: run scripts/check_runtimes.sh")


def make(folder, family, options, format=None):
    """The job, and what our own model writes."""
    options = {"dwa": "none"} | copy.deepcopy(options)
    exit_depth, model = options.pop("exit_depth", None), tiny.tapered_model(family, **options)
    model.config.exit_depth = exit_depth
    tiny.with_uneven_vectors(model).save_pretrained(folder / "in")
    tiny.tokenizer().save_pretrained(folder / "in")
    if format:
        commands.succeed("export", folder / "in", folder / "out", "--format", format)
    expected = []
    for ids in PROMPTS:
        row = []
        for _ in range(NEW):
            best = model(torch.tensor([ids + [token for token, _ in row]])).logits[0, -1].log_softmax(-1).max(-1)
            row.append((best.indices.item(), best.values.item()))
        expected.append(row)
    return {"folder": folder / ("out" if format else "in"), "prompts": PROMPTS, "new": NEW, "text": TEXT}, expected


def fault(result, expected, same_tokenizer=True):
    if "error" in result:
        return result["error"]
    if result["tokens"] != [[token for token, _ in row] for row in expected]:
        return "other tokens"
    if same_tokenizer and result["encoded"] != tiny.tokenizer().encode(TEXT):
        return "another tokenizer"
    gap = (
        (torch.tensor(result["logprobs"]) - torch.tensor([[score for _, score in row] for row in expected])).abs().max()
    )
    return f"log-probabilities {gap:.4f} apart" if gap > 2e-3 else None


def faults(runtime, cases, format, tmp_path, options=lambda job: {}):
    made = [make(tmp_path / str(index), *case, format) for index, case in enumerate(cases)]
    results = run_in(ENVIRONMENTS, runtime, [job | {"options": options(job)} for job, _ in made])
    # A stock qwen2 always gets Qwen's own tokenizer, and the export says so.
    found = (
        fault(r, expected, case[0] != "qwen2") for case, r, (_, expected) in zip(cases, results, made, strict=True)
    )
    return [(case, problem) for case, problem in zip(cases, found, strict=True) if problem]


@needs("transformers")
def test_transformers_4_gives_the_same_tokens_and_logits(tmp_path):
    families = sorted(set(tiny.FAMILIES) - {"qwen3_5_text", "gemma3_text", "olmo3", "gpt2", "jamba", "rwkv"})
    cases = [(family, PLAIN_ROPE) for family in families] + [(family, {}) for family in ("olmo3", "gpt2", "rwkv")]
    cases += [("llama", LLAMA3 | {"exit_lens": True, "exit_depth": 4}), ("qwen3", {"rope_parameters": tiny.YARN})]
    cases += [
        ("gemma3_text", {"rope_parameters": tiny.GEMMA_ROPE}),
        ("phi3", tiny.LONGROPE),
        ("jamba", {"use_mamba_kernels": False}),
    ]
    assert faults("transformers", cases, "transformers", tmp_path) == []


@needs("mlx_lm")
def test_mlx_runs_the_real_widths(tmp_path):
    cases = [(family, PLAIN_ROPE) for family in ("llama", "qwen2", "qwen3", "granite", "olmo2", "phi3")]
    cases += [("mistral", {"sliding_window": None}), ("phi3", copy.deepcopy(tiny.LONGROPE))]
    cases[-1][1]["rope_parameters"]["long_factor"] = [1.0, 1.1, 1.2]  # mlx-lm has only the one set of factors
    cases += [
        ("llama", LLAMA3 | {"tie_word_embeddings": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
    ]
    cases += [("llama", {"exit_lens": True, "exit_depth": 4}), ("qwen3", {"rope_parameters": tiny.YARN})]
    cases += [("gemma3_text", {"rope_parameters": tiny.GEMMA_ROPE}), ("granite", {"tie_word_embeddings": True})]
    cases += [(family, PLAIN_ROPE | tiny.BLOCKS) for family in ("llama", "qwen3", "qwen2", "phi3")]
    cases += [("llama", tiny.HALVED | tiny.BLOCKS), ("llama", tiny.HALVED | LLAMA3)]

    def trust(job):
        return {"trust_remote_code": any(job["folder"].glob("*.py"))}

    assert faults("mlx_lm", cases, "mlx", tmp_path, trust) == []


@needs("vllm")
@pytest.mark.parametrize(
    ("family", "options", "format", "is_eager"),
    [
        ("llama", LLAMA3 | {"tie_word_embeddings": True}, "decilm", False),
        ("qwen2", PLAIN_ROPE | {"exit_lens": True, "exit_depth": 4}, "decilm", True),
        ("mistral", {}, "decilm", True),
        ("llama", {"shape": {"widths": [96, 0, 64, 0, 64, 32], "kv_heads": [1, 1, 0, 0, 0, 1]}}, "decilm", True),
        ("qwen2", PLAIN_ROPE | tiny.BLOCKS, "decilm", True),
        ("phi3", PLAIN_ROPE, "decilm", True),
        ("llama", {"head_dim": 64, "tie_word_embeddings": False}, "decilm", True),
        ("llama", LLAMA3, "transformers", True),
        ("llama", {"dwa": "2x1", "exit_lens": True, "exit_depth": 4}, None, True),
        ("llama", {"dwa": "2x1", "exit_lens": True, "exit_depth": 4}, None, False),
        ("granite", {"dwa": "1x1"}, None, True),
        ("cohere", {}, None, True),
        ("gemma3_text", {"head_dim": 32, "final_logit_softcapping": 5.0}, None, True),
    ],
)
def test_vllm_gives_our_tokens_and_probabilities(family, options, format, is_eager, tmp_path):
    settings = {"enforce_eager": is_eager, "dtype": "float32", "max_model_len": 64}
    assert faults("vllm", [(family, WIDE | options)], format, tmp_path, lambda _: settings) == []
