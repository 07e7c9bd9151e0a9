"""The supported stock families. Adding one takes a row in `FAMILIES`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import transformers

from .errors import TaperedError


@dataclass(frozen=True)
class Mlp:
    """Where a layer keeps its MLP, and which projections lead into and out of the neurons."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    name: str = "mlp"
    transposed: bool = False  # Conv1D stores (in, out), where Linear stores (out, in)
    reads_neighbours: bool = False  # it mixes in the token before
    output_norm: str | None = None  # the layer's norm between the MLP and the residual stream


_NORMED_MLP = Mlp(output_norm="post_feedforward_layernorm")


def _soft_cap(logits: torch.Tensor, config: Any) -> torch.Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _rwkv_classes() -> ModuleType:
    from .rwkv import RwkvModel

    return importlib.import_module(RwkvModel.__module__)


@dataclass(frozen=True)
class Family:
    """What sets one stock decoder apart. The defaults describe Llama."""

    model_type: str
    prefix: str  # of the stock config and base model: "Llama" for LlamaConfig and LlamaModel
    mlp: Mlp = Mlp()
    layers: str = "layers"
    final_norm: str = "norm"
    width_field: str = "intermediate_size"
    layer_class: Callable[[Any, int], str] | None = None  # by config and index; None means "<prefix>DecoderLayer"
    scale_logits: Callable[[torch.Tensor, Any], torch.Tensor] = lambda logits, config: logits
    adapter: Callable[[], ModuleType] | None = None  # holds subclasses, where the stock ones break the usual pattern

    @property
    def tapered_type(self) -> str:
        return f"tapered_{self.model_type}"

    def class_name(self, suffix: str) -> str:
        return f"Tapered{self.prefix}{suffix}"

    def is_available(self) -> bool:
        return self.model_type in transformers.CONFIG_MAPPING

    # Stock classes are looked up on demand, so that a checkpoint outlives the removal of some other family.
    def stock_config(self) -> Any:
        return transformers.CONFIG_MAPPING[self.model_type]

    def stock_model(self) -> Any:
        return self._adapted(transformers.MODEL_MAPPING[self.stock_config()])

    def stock_causal_lm(self) -> Any:
        return self._adapted(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[self.stock_config()])

    def _adapted(self, stock: type) -> Any:
        return stock if self.adapter is None else getattr(self.adapter(), stock.__name__)

    def stock_layer(self, config: Any, index: int) -> Any:
        name = self.layer_class(config, index) if self.layer_class else f"{self.prefix}DecoderLayer"
        return getattr(importlib.import_module(self.stock_model().__module__), name)


FAMILIES = {
    family.model_type: family
    for family in (
        Family("llama", "Llama"),
        Family("mistral", "Mistral"),
        Family("qwen2", "Qwen2"),
        Family("qwen3", "Qwen3"),
        Family("qwen3_5_text", "Qwen3_5Text", layer_class=lambda *_: "Qwen3_5DecoderLayer"),
        Family("gemma", "Gemma"),
        Family("gemma2", "Gemma2", _NORMED_MLP, scale_logits=_soft_cap),
        Family(
            "gemma3_text",
            "Gemma3Text",
            _NORMED_MLP,
            layer_class=lambda *_: "Gemma3DecoderLayer",
            scale_logits=_soft_cap,
        ),
        Family("olmo2", "Olmo2", _NORMED_MLP),
        Family("olmo3", "Olmo3", _NORMED_MLP),
        Family("phi3", "Phi3", Mlp(("gate_up_proj",))),
        Family("granite", "Granite", scale_logits=lambda logits, config: logits / config.logits_scaling),
        Family("smollm3", "SmolLM3"),
        Family("cohere", "Cohere", scale_logits=lambda logits, config: logits * config.logit_scale),
        Family("starcoder2", "Starcoder2", Mlp(("c_fc",), "c_proj")),
        Family(
            "gpt_neox",
            "GPTNeoX",
            Mlp(("dense_h_to_4h",), "dense_4h_to_h"),
            final_norm="final_layer_norm",
            layer_class=lambda *_: "GPTNeoXLayer",
        ),
        Family(
            "gpt2",
            "GPT2",
            Mlp(("c_fc",), "c_proj", transposed=True),
            layers="h",
            final_norm="ln_f",
            width_field="n_inner",
            layer_class=lambda *_: "GPT2Block",
        ),
        Family(
            "jamba",
            "Jamba",
            Mlp(name="feed_forward"),
            final_norm="final_layernorm",
            layer_class=lambda config, index: f"Jamba{config.layers_block_type[index].title()}DecoderLayer",
        ),
        Family(
            "rwkv",
            "Rwkv",
            Mlp(("key",), "value", name="feed_forward", reads_neighbours=True),
            layers="blocks",
            final_norm="ln_out",
            layer_class=lambda *_: "RwkvBlock",
            adapter=_rwkv_classes,
        ),
    )
}

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def family_of(config: dict[str, Any]) -> Family:
    """The family of a stock or tapered config, given as a dict."""
    model_type = str(config.get("model_type"))
    supported = f"Use a model of one of these types: {', '.join(sorted(FAMILIES))}."
    if any((config.get(field) or 1) > 1 for field in _EXPERT_COUNTS):
        raise TaperedError(f"This {model_type} model is a mixture of experts, and only dense MLPs taper. {supported}")
    if model_type in ("mamba", "mamba2", "falcon_mamba"):
        raise TaperedError("Pure Mamba has no MLP, so there is no width to taper. Use jamba with one expert.")
    if family := FAMILIES.get(model_type.removeprefix("tapered_")):
        return family
    raise TaperedError(f"The model type {model_type!r} is not supported. {supported}")


def family_with_class(name: str, suffix: str) -> Family | None:
    """The family whose tapered class of this kind is called `name`."""
    return next((family for family in FAMILIES.values() if family.class_name(suffix) == name), None)
