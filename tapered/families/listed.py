"""The listed families: one for each file of modeling/ that is named after a model type."""

import importlib
from pathlib import Path

import transformers

from .. import modeling
from ..modeling.configuration_tapered import Family, TaperedConfigMixin
from .parts import Attention, Mlp
from .stack import Stack

# Gemma 2 and 3 have a norm on both sides of each block, and OLMo has one after each block alone.
_GEMMA_MLP = Mlp(
    output_norm="post_feedforward_layernorm",
    norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_GEMMA_ATTENTION = Attention(
    output_norm="post_attention_layernorm",
    norms=("input_layernorm", "post_attention_layernorm"),
)
_OLMO_MLP = Mlp(output_norm="post_feedforward_layernorm", norms=("post_feedforward_layernorm",))

_MLPS_UNLIKE_LLAMAS = {
    "cohere": Mlp(norms=()),  # it reads the same norm as the attention
    "gemma2": _GEMMA_MLP,
    "gemma3_text": _GEMMA_MLP,
    "gpt2": Mlp(("c_fc",), "c_proj", transposed=True, norms=("ln_2",)),
    "gpt_neox": Mlp(("dense_h_to_4h",), "dense_4h_to_h"),
    "jamba": Mlp(name="feed_forward", norms=("pre_ff_layernorm",)),
    "olmo2": _OLMO_MLP,
    "olmo3": _OLMO_MLP,
    "phi3": Mlp(("gate_up_proj",)),
    "rwkv": Mlp(("key",), "value", name="feed_forward", reads_neighbours=True, norms=("ln2",)),
    "starcoder2": Mlp(("c_fc",), "c_proj"),
}
# Only where every layer has attention, and each group of heads stands alone. OLMo's norms span all heads, for example.
_ATTENTIONS = {
    "gemma": Attention(),
    "gemma2": _GEMMA_ATTENTION,
    "gemma3_text": _GEMMA_ATTENTION,
    "granite": Attention(),
    "llama": Attention(),
    "mistral": Attention(),
    "phi3": Attention(("qkv_proj",)),
    "qwen2": Attention(),
    "qwen3": Attention(),
    "smollm3": Attention(),
    "starcoder2": Attention(),
}


def _listed_family(model_type: str) -> Family:
    module = importlib.import_module(f"{modeling.__name__}.{model_type}_tapered")
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    config_class = next(kind for kind in classes if TaperedConfigMixin in kind.__bases__)
    family = config_class.family
    family.mlp = _MLPS_UNLIKE_LLAMAS.get(model_type, Mlp())
    family.attention = _ATTENTIONS.get(model_type)
    family.stack = Stack(family)
    return family


def _listed_model_types() -> list[str]:
    files = Path(modeling.__path__[0]).glob("*_tapered.py")
    names = sorted(file.stem.removesuffix("_tapered") for file in files)
    return [name for name in names if name in transformers.CONFIG_MAPPING]


FAMILIES = {model_type: _listed_family(model_type) for model_type in _listed_model_types()}
