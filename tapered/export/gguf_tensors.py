"""A model's tensors under llama.cpp's names, and in its layouts."""

from collections.abc import Iterator

import torch

from ..aliases import Config, Model
from ..configuration.hidden_size import head_size
from ..errors import require
from .gguf_architectures import Architecture
from .layouts import Tensors, rope_type

_FUSED_PARTS = ("q_proj", "k_proj", "v_proj")
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp knows to scale attention by the hidden size


def gguf_tensors(model: Model, tensors: Tensors, choice: Architecture) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time, so that those which are rearranged do not all take memory."""
    gguf = require("gguf", extra="gguf")
    config = model.config
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == choice.name)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    rope = getattr(config, "rope_parameters", {})
    if choice.head == "separate" and config.tie_word_embeddings:
        yield "output.weight", model.get_output_embeddings().weight.detach()
    if rope_type(config) == "llama3":  # stored as what each frequency is divided by
        plain = rope["rope_theta"] ** (-torch.arange(0, head_size(config), 2) / head_size(config))
        yield "rope_freqs.weight", plain / model.base_model.rotary_emb.inv_freq
    elif rope_type(config) == "longrope":
        for span in ("long", "short"):
            yield f"rope_factors_{span}.weight", torch.tensor(rope[f"{span}_factor"], dtype=torch.float32)
    for name, tensor in tensors.items():
        if choice.name == "openelm" and any(f".{part}." in name for part in _FUSED_PARTS):
            if ".q_proj." not in name:
                continue
            tensor = torch.cat([tensors[name.replace("q_proj", part)] for part in _FUSED_PARTS])
            name = name.replace("q_proj", "qkv_proj")
        name = names.get_name(name, (".weight", ".bias"))
        yield name, _rearranged(name, tensor, config, choice)


def _rearranged(name: str, tensor: torch.Tensor, config: Config, choice: Architecture) -> torch.Tensor:
    size = head_size(config)
    part = name.split(".")[-2]
    if choice.rotates_neighbours and part in ("attn_q", "attn_k"):
        return tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    if choice.name == "gptneox" and part == "attn_qkv":  # stored head by head
        return tensor.unflatten(0, (-1, 3, size)).transpose(0, 1).flatten(0, 2)
    if choice.name == "gpt2" and name.startswith("blk.") and tensor.ndim == 2:
        return tensor.T
    if choice.name.startswith("gemma") and part.endswith("norm"):
        tensor = tensor.float() + 1
    if (choice.name, part) in (("gemma2", "attn_q"), ("gemma3", "attn_q_norm")):  # the file has no scale for attention
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[choice.name]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else size
        return tensor * (assumed / config.query_pre_attn_scalar) ** 0.5
    return tensor
