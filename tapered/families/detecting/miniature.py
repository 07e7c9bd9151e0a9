"""A tiny random copy of a model. Heads keep their size, since so much else in a config is measured against it."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .trials import Unfit

VOCABULARY = 96
WIDTH_FIELDS = r".*(intermediate_size|ffn_hidden_size|ffn_dim|ff_dim)(_mlp)?|n_inner|dff|d_ff"
_WIDTH = 48
_HEADS = 2
_FEWEST_LAYERS = 4
_MOST_PARAMETERS = 40_000_000
_VOCABULARY_FIELDS = r".*vocab_size.*"
# From the names of fields to the most that the copy has of them.
_SIZES = {
    WIDTH_FIELDS: _WIDTH,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|n_shared_experts|num_shared_experts|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r".*lora_rank|mamba_d_state|linear_(key|value)_head_dim|mamba_chunk_size": 16,
    r"linear_num_(key|value)_heads|index_n_heads": _HEADS,
    r"sliding_window(_size)?|window_size|attention_chunk_size": 4,
    _VOCABULARY_FIELDS: VOCABULARY,
}
_UNIMPORTANT = (
    r"_name_or_path|architectures|auto_map|transformers_version|(torch_)?dtype|model_type|quantization_config"
)
_NOT_BY_LAYER = "token|section|factor|indices|idxs"  # lists that may be as long as the model is deep by chance


def random_ids(rows: int = 2, tokens: int = 7) -> torch.Tensor:
    """Tokens of the copy's vocabulary, with none of the special ones."""
    return torch.randint(3, VOCABULARY, (rows, tokens))


def miniature_fields(config: PreTrainedConfig, keeps_sizes: bool = False, keeps_layers: bool = False) -> dict[str, Any]:
    """The config's fields with its switches as they are, and every size that is known by its name made small.

    With `keeps_sizes`, only the layers and the vocabulary are fewer. With `keeps_layers`, no layer is left out.
    """
    layers = getattr(config, "num_hidden_layers", None)
    heads = getattr(config, "num_attention_heads", None)
    hidden = getattr(config, "hidden_size", None)
    if not isinstance(layers, int) or not isinstance(hidden, int) or not isinstance(heads, int | None):
        raise Unfit("its config gives no one number for its layers, its heads or its hidden size", "Give ints.")

    fields = copy.deepcopy(config.to_dict())
    fields = {name: value for name, value in fields.items() if not re.fullmatch(_UNIMPORTANT, name)}
    by_layer = [name for name, value in fields.items() if _is_by_layer(name, value, layers)]
    picked = list(range(layers)) if keeps_layers else _pick_layers([fields[name] for name in by_layer], layers)
    for name, value in fields.items():
        size = _small_size(name, keeps_sizes)
        if name in by_layer:
            fields[name] = [size or value[index] for index in picked]
        else:
            fields[name] = _small_value(name, value, size)

    sizes = {"num_hidden_layers": len(picked), "vocab_size": VOCABULARY}
    if not keeps_sizes:
        sizes |= _small_heads(config, fields, heads, hidden)
        if sizes["hidden_size"] == _WIDTH:  # a square map would not show which way it leads
            for name, value in fields.items():
                if re.fullmatch(WIDTH_FIELDS, name) and value == _WIDTH:
                    fields[name] = _WIDTH + 16
    for usual_name, size in sizes.items():
        name = config.attribute_map.get(usual_name, usual_name)
        if fields.get(name) is not None:
            fields[name] = size
    return fields


def _is_by_layer(name: str, value: Any, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers and not re.search(_NOT_BY_LAYER, name)


def _pick_layers(lists_by_layer: list[list[Any]], layers: int) -> list[int]:
    """The first few layers and the first of each kind. One more follows, so that an exit has every kind too."""
    picked = set(range(_FEWEST_LAYERS - 1))
    for kinds in lists_by_layer:
        if isinstance(kinds[0], str):
            picked.update(kinds.index(kind) for kind in kinds)
    indices = [*sorted(picked), max(picked) + 1]
    return [min(index, layers - 1) for index in indices]


def _small_size(name: str, keeps_sizes: bool) -> int | None:
    for pattern, size in _SIZES.items():
        if re.fullmatch(pattern, name) and (not keeps_sizes or pattern == _VOCABULARY_FIELDS):
            return size
    return None


def _small_value(name: str, value: Any, size: int | None) -> Any:
    if name == "attn_layer_indices" or (name == "full_attn_idxs" and value):
        return [1]
    if size is not None and type(value) is int and value > 0:
        return size if size == _WIDTH else min(size, value)
    if name == "pad_token_id" and value is not None:
        return 1
    if name in ("bos_token_id", "eos_token_id") and value is not None:
        return 2
    if re.search("drop|jitter", name) and isinstance(value, float):
        return 0.0
    return value


def _small_heads(config: PreTrainedConfig, fields: dict[str, Any], heads: int | None, hidden: int) -> dict[str, int]:
    small_hidden = hidden // heads * _HEADS if heads else 32
    sizes = {"hidden_size": small_hidden, "num_attention_heads": _HEADS}
    for name in ("num_key_value_heads", "num_kv_heads"):
        shares_heads = getattr(config, name, None) != heads
        sizes[name] = 1 if shares_heads else _HEADS
    if "mamba_n_heads" in fields:
        inner = fields.get("mamba_expand", 2) * small_hidden
        sizes |= {"mamba_n_heads": _HEADS, "mamba_d_head": inner // _HEADS, "mamba_d_ssm": inner}
    return sizes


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
