"""A tiny random copy of a model. Heads keep their size, since so much else in a config is measured against it."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ...errors import TaperedError

VOCABULARY, WIDTH = 96, 48
_HEADS, _FEWEST_LAYERS, _MOST_PARAMETERS = 2, 4, 40_000_000
WIDTH_FIELDS = r".*(intermediate_size|ffn_hidden_size|ffn_dim|ff_dim)(_mlp)?|n_inner|dff|d_ff"
_SIZES = {
    WIDTH_FIELDS: WIDTH,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts|num_shared_experts|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r".*lora_rank|mamba_d_state|linear_(key|value)_head_dim|mamba_chunk_size": 16,
    r"linear_num_(key|value)_heads|index_n_heads": _HEADS,
    r"sliding_window(_size)?|window_size|attention_chunk_size": 4,
    r".*vocab_size.*": VOCABULARY,
}
_UNIMPORTANT = (
    r"_name_or_path|architectures|auto_map|transformers_version|(torch_)?dtype|model_type|quantization_config"
)


class Unfit(TaperedError):
    """Why a model cannot be tapered, and for its author, what it must do differently."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


def miniature_fields(config: PreTrainedConfig, keeps_sizes: bool = False) -> dict[str, Any]:
    """The config's fields with its switches as they are, and every size that is known by its name made small.

    With `keeps_sizes`, only the layers and the vocabulary are fewer.
    """
    fields = {k: v for k, v in copy.deepcopy(config.to_dict()).items() if not re.fullmatch(_UNIMPORTANT, k)}
    layers, heads, hidden = (
        getattr(config, name, None) for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    if not isinstance(layers, int) or not isinstance(hidden, int) or not isinstance(heads, int | None):
        raise Unfit("its config gives no one number for its layers, its heads or its hidden size", "Give ints.")
    by_layer = [name for name, value in fields.items() if isinstance(value, list) and len(value) == layers]
    by_layer = [name for name in by_layer if not re.search("token|section|factor|indices|idxs", name)]
    # The first layer of each kind, and one more at the end, so that an exit has every kind too.
    kinds = (fields[name].index(kind) for name in by_layer if isinstance(fields[name][0], str) for kind in fields[name])
    picked = sorted({*range(_FEWEST_LAYERS - 1), *kinds})
    picked = [min(index, layers - 1) for index in (*picked, picked[-1] + 1)]
    count = len(picked)
    for name, value in fields.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        size = None if keeps_sizes and size != VOCABULARY else size
        if name in by_layer:
            fields[name] = [size or value[index] for index in picked]
        elif name in ("attn_layer_indices", "full_attn_idxs") and (value or name == "attn_layer_indices"):
            fields[name] = [1]
        elif size is not None and type(value) is int and value > 0:
            fields[name] = size if size == WIDTH else min(size, value)
        elif re.fullmatch(r"(pad|bos|eos)_token_id", name) and value is not None:
            fields[name] = 1 if name[0] == "p" else 2
        elif re.search("drop(out)?|jitter", name) and isinstance(value, float):
            fields[name] = 0.0
    small_hidden = hidden // heads * _HEADS if heads else 32
    sizes = {"num_hidden_layers": count, "hidden_size": small_hidden, "num_attention_heads": _HEADS}
    for name in ("num_key_value_heads", "num_kv_heads"):
        sizes[name] = _HEADS if getattr(config, name, None) == heads else 1
    if "mamba_n_heads" in fields:
        inner = fields.get("mamba_expand", 2) * small_hidden
        sizes |= {"mamba_n_heads": _HEADS, "mamba_d_head": inner // _HEADS, "mamba_d_ssm": inner}
    if small_hidden == WIDTH and not keeps_sizes:  # a square map would not show which way it leads
        fields |= {n: WIDTH + 16 for n in fields if re.fullmatch(WIDTH_FIELDS, n) and fields[n] == WIDTH}
    sizes = ({} if keeps_sizes else sizes) | {"num_hidden_layers": count, "vocab_size": VOCABULARY}
    named = {config.attribute_map.get(name, name): size for name, size in sizes.items()}
    return fields | {name: size for name, size in named.items() if fields.get(name) is not None}


def random_model(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """With weights large enough that every part shows in the output, and no two vectors alike."""
    with torch.device("meta"):
        if cls(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise Unfit("no tiny copy of it could be made to check", "Give tiny={...}, with smaller config fields.")
    model = cls(copy.deepcopy(config)).float().eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter += 0.1 * torch.randn_like(parameter)
    return model
