"""The supported stock families. Adding one takes a row in `FAMILIES`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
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


def _soft_cap(logits: torch.Tensor, config: Any) -> torch.Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else torch.tanh(logits / cap) * cap


@dataclass(frozen=True)
class Family:
    """What sets one stock decoder apart. The defaults describe Llama."""

    model_type: str
    prefix: str  # of the stock config and base model: "Llama" for LlamaConfig and LlamaModel
    mlp: Mlp = Mlp()  # noqa: RUF009 (frozen)
    layers: str = "layers"
    final_norm: str = "norm"
    width_field: str = "intermediate_size"
    layer_class: Callable[[Any, int], str] | None = None  # by config and index; None means "<prefix>DecoderLayer"
    scale_logits: Callable[[torch.Tensor, Any], torch.Tensor] = lambda logits, config: logits
    # The factor on the MLP's output as it joins the residual stream; None where a norm or a gate comes between.
    residual_scale: Callable[[Any], float] | None = lambda config: 1.0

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
        return transformers.MODEL_MAPPING[self.stock_config()]

    def stock_causal_lm(self) -> Any:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[self.stock_config()]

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
        Family("gemma2", "Gemma2", scale_logits=_soft_cap, residual_scale=None),
        Family(
            "gemma3_text",
            "Gemma3Text",
            layer_class=lambda *_: "Gemma3DecoderLayer",
            scale_logits=_soft_cap,
            residual_scale=None,
        ),
        Family("olmo2", "Olmo2", residual_scale=None),
        Family("olmo3", "Olmo3", residual_scale=None),
        Family("phi3", "Phi3", Mlp(("gate_up_proj",))),
        Family(
            "granite",
            "Granite",
            scale_logits=lambda logits, config: logits / config.logits_scaling,
            residual_scale=lambda config: config.residual_multiplier,
        ),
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
    )
}

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def family_of(config: dict[str, Any]) -> Family:
    """The family of a stock or tapered config, given as a dict."""
    model_type = str(config.get("model_type"))
    supported = f"Use a model of one of these types: {', '.join(sorted(FAMILIES))}."
    if any((config.get(field) or 1) > 1 for field in _EXPERT_COUNTS):
        raise TaperedError(f"This {model_type} model is a mixture of experts, and only dense MLPs taper. {supported}")
    if family := FAMILIES.get(model_type.removeprefix("tapered_")):
        return family
    raise TaperedError(f"The model type {model_type!r} is not supported. {supported}")


def family_with_class(name: str, suffix: str) -> Family | None:
    """The family whose tapered class of this kind is called `name`."""
    return next((family for family in FAMILIES.values() if family.class_name(suffix) == name), None)
