"""Tiny models and text for the tests."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

import tapered
from tapered.families.listed import FAMILIES

__all__ = ["FAMILIES"]

VOCAB, LAYERS = 320, 6
WIDTHS = [96, 80, 64, 64, 48, 32]
HALVED = {"head_dim": 16, "tie_word_embeddings": False}  # heads that span twice the stream, as after `--cut hidden`
BLOCKS = {"shape": {"widths": [96, 0, 64, 0, 64, 32], "kv_heads": [1, 2, 0, 0, 0, 1]}}  # for `tapered_model`
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 2.0, 4.0]}
LONGROPE = {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}

_ATTENTION = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_SLIDING = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 3}
_SETTINGS = {
    "gpt2": {"n_inner": 64, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 64, "num_attention_heads": 4},
    "mistral": _ATTENTION | {"sliding_window": 4},
    "qwen3": _ATTENTION | {"head_dim": 8},
    "gemma": _ATTENTION | {"head_dim": 8},
    "gemma2": _ATTENTION | _SLIDING | {"final_logit_softcapping": 2.0},
    "gemma3_text": _ATTENTION | _SLIDING,
    "olmo3": _ATTENTION | _SLIDING,
    "granite": _ATTENTION | {"logits_scaling": 2.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "jamba": _ATTENTION | {"num_experts": 1, "attn_layer_period": 3, "attn_layer_offset": 1, "mamba_d_state": 4},
    "rwkv": {"intermediate_size": 64, "rescale_every": 2},
    "qwen3_5_text": _ATTENTION
    | {
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    },
}


def stock_config(family="llama", layers=LAYERS, **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "num_hidden_layers": layers,
        "max_position_embeddings": 128,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | _SETTINGS.get(family, _ATTENTION)
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][:layers]
    return AutoConfig.for_model(family, **settings | overrides)


def stock_model(family="llama", **overrides):
    model = AutoModelForCausalLM.from_config(stock_config(family, **overrides)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # they start at zero, where a mishandled one would go unseen
                parameter.normal_(std=0.1)
    return model


def tapered_model(family="llama", dwa="2x1", depth_sampler="uniform", exit_lens=False, shape=None, **overrides):
    """Uneven widths, with DWA and lens weights far from the identity."""
    shape = shape or {"widths": WIDTHS}
    config = tapered.taper(stock_config(family, **overrides), **shape, dwa=dwa, depth_sampler=depth_sampler)
    config.exit_lens = exit_lens
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("offsets"):
                parameter.normal_(std=0.2)
    return model


@torch.no_grad()
def with_uneven_vectors(model):
    """Norms and biases start alike, where one in another's place would go unseen."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name or ".ln_" in name:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


_ROUTED = {"num_experts_per_tok": 2, "intermediate_size": 32}
MIXTURES = {
    "mixtral": _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _ROUTED | {"num_experts": 4, "moe_intermediate_size": 32, "intermediate_size": 64},
    "olmoe": _ROUTED | {"num_experts": 4},
    "granitemoe": _ROUTED | {"num_local_experts": 4, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "deepseek_v3": _ROUTED
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "intermediate_size": 64, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8}
    # Values lie after the keys' first part, and CUDA's attention needs them at a multiple of 16 bytes.
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
}


def mixture(family):
    return stock_model(family, **MIXTURES[family])


def multimodal(kind, text=None):
    """A stock model, and its inputs for one picture that takes four tokens."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    ids = torch.tensor([[1, 7, 310, *[300] * 4, 311, 9, 20, 31]])
    inputs, settings = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}, {"image_token_id": 300}
    families = {"gemma3": "gemma3_text", "mistral3": "mistral", "qwen3_vl": "qwen3_vl_text", "qwen3_5": "qwen3_5_text"}
    decoder = {}
    if kind.startswith("qwen"):
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        tower |= {
            "patch_size": 4,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0] * (kind == "qwen3_vl"),
        }
        sections = [2, 1, 1]
        decoder = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}}
        decoder |= {"head_dim": 8} if kind == "qwen3_vl" else {}
        settings |= {"vision_start_token_id": 310, "vision_end_token_id": 311, "video_token_id": 301}
        inputs |= {"pixel_values": torch.randn(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (ids == 300).int()
    elif kind == "gemma3":
        settings = {"image_token_index": 300, "mm_tokens_per_image": 4}
        inputs["token_type_ids"] = (ids == 300).long()
    elif kind == "mistral3":
        tower |= {"model_type": "pixtral", "head_dim": 8}
        settings, inputs["image_sizes"] = {"image_token_index": 300}, torch.tensor([[16, 16]])
    elif kind == "llava":
        tower |= {"model_type": "clip_vision_model", "patch_size": 8}
        settings = {"image_token_index": 300, "image_seq_length": 4}
    else:
        settings, inputs["pixel_values"] = settings | {"pad_token_id": 0}, inputs["pixel_values"][None]
    decoder = stock_config(text or families.get(kind, "llama"), **decoder)
    config = AutoConfig.for_model(kind, text_config=decoder, vision_config=tower, **settings)
    return with_uneven_vectors(AutoModelForImageTextToText.from_config(config).eval()), inputs


def story(lines, seed=0):
    rng = random.Random(seed)
    animals = {"cat": "milk", "dog": "bones", "owl": "mice", "cow": "grass", "bee": "nectar", "fox": "hens"}
    places = ["barn", "river", "hill", "wood", "mill"]
    rows = []
    for _ in range(lines):
        animal, place = rng.choice(sorted(animals)), rng.choice(places)
        rows.append(f"The {animal} went to the {place} and found {animals[animal]} near the {place}.\n")
    return "".join(rows)


def requests(count, seed=0):
    """Rows of a task: say what the animal at the end of a sentence eats."""
    rng, rows, foods = random.Random(seed), [], {"cat": "milk", "dog": "bones", "owl": "mice", "cow": "grass"}
    for _ in range(count):
        places, animal = (
            rng.choices(["barn", "river", "hill", "wood", "mill"], k=rng.randint(1, 3)),
            rng.choice([*foods]),
        )
        prompt = f"The {' and the '.join(places)} found the {animal}"
        rows.append({"prompt": prompt, "completion": f" {foods[animal]}"})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([story(200)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def sentencepiece_tokenizer(scheme="first"):
    """As Llama 2's. With the scheme "always" it is a legacy one, which puts a space after each special token too."""
    backend = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.train_from_iterator(story(99).splitlines(), trainers.BpeTrainer(vocab_size=60, show_progress=False))
    learned = json.loads(backend.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend.model = models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True, unk_token="<unk>")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def trained_model(family="llama", steps=120):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(stock_config(family, initializer_range=0.02)).train()
    tokens = torch.tensor(tokenizer()(story(400, seed=7)).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        batch = torch.stack([tokens[start : start + 48] for start in torch.randint(len(tokens) - 48, (4,))])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save_trained_source(folder):
    model = trained_model()
    model.generation_config.repetition_penalty = 1.01
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage:\n- en\n---\n# Tiny\n")
    (folder / "LICENSE").write_text("The licence of the source.\n")
    return folder
