"""A GGUF file with each layer's real width, in one of the two llama.cpp architectures that read such a list."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..aliases import Config, Model, Tokenizer
from ..errors import TaperedError, require
from .gguf_vocabulary import add_vocabulary

_ARCHITECTURES = {"llama": "deci", "mistral": "deci", "qwen2": "deci", "qwen3": "openelm"}
_ROPE_TYPES = {"deci": ("default", "linear", "llama3"), "openelm": ("default",)}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def architecture_for(config: Config) -> str:
    """llama.cpp's name for the architecture that runs this model exactly."""
    fix = "Use --format transformers."
    family = config.family.model_type
    if family not in _ARCHITECTURES:
        raise TaperedError(
            f"llama.cpp has a width for each layer only for {', '.join(_ARCHITECTURES)}, not {family}. {fix}"
        )
    architecture, rope = _ARCHITECTURES[family], config.rope_parameters
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    lacking = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in _ROPE_TYPES[architecture],
        "sliding-window attention": slides and window is not None and window < config.max_position_embeddings,
        "attention biases": architecture == "openelm" and config.attention_bias,
        "separate head, which an untied model or a folded lens needs": architecture == "openelm"
        and not config.tie_word_embeddings,
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise TaperedError(f"This model needs what llama.cpp's {architecture} architecture lacks: {feature}. {fix}")
    return architecture


def write_gguf(model: Model, tokenizer: Tokenizer, metadata: dict[str, Any], path: Path) -> str:
    gguf, config = require("gguf", extra="gguf"), model.config
    architecture, head_size = architecture_for(config), model.base_model.decoder_layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, architecture)
    if isinstance(licence := metadata.get("license"), str):
        writer.add_license(licence)
    kinds = {torch.bfloat16: "MOSTLY_BF16", torch.float16: "MOSTLY_F16"}
    writer.add_file_type(gguf.LlamaFileType[kinds.get(model.dtype, "ALL_F32")])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.widths)
    writer.add_head_count([config.num_attention_heads] * config.num_hidden_layers)
    writer.add_head_count_kv([config.num_key_value_heads] * config.num_hidden_layers)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    add_vocabulary(writer, tokenizer, config.vocab_size)

    for name, tensor in _tensors(model, architecture, head_size):
        tensor = (tensor.float() if tensor.ndim == 1 else tensor).detach().contiguous()  # llama.cpp adds in float32
        if tensor.dtype == torch.bfloat16:  # numpy has no such type
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return f"llama.cpp runs it as its {architecture} architecture, with the real widths and no padding."


def _tensors(model: Model, architecture: str, head_size: int) -> Iterator[tuple[str, torch.Tensor]]:
    body, config = model.base_model, model.config
    yield "token_embd.weight", body.embed_tokens.weight
    yield "output_norm.weight", body.norm.weight
    if not config.tie_word_embeddings:
        yield "output.weight", model.lm_head.weight
    if config.rope_parameters["rope_type"] != "default":  # stored as what each frequency is divided by
        plain = config.rope_parameters["rope_theta"] ** (-torch.arange(0, head_size, 2) / head_size)
        yield "rope_freqs.weight", plain / body.rotary_emb.inv_freq
    for index, layer in enumerate(body.decoder_layers):
        named = {}
        for name, tensor in layer.state_dict().items():
            module, _, kind = name.rpartition(".")
            named[f"{_LAYER_NAMES[module]}.{kind}"] = tensor
        if architecture == "openelm":
            named["attn_qkv.weight"] = torch.cat([named.pop(f"attn_{part}.weight") for part in "qkv"])
        for name, tensor in named.items():
            # deci rotates neighbouring channels, where transformers pairs the two halves of a head.
            if name.startswith(("attn_q.", "attn_k.")):
                tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
            yield f"blk.{index}.{name}", tensor
