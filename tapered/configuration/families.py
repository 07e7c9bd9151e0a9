"""The supported stock families: one for each file of modeling/ that is named after a model type."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ..modeling.configuration_tapered import AUTO_CLASSES, Family, TaperedConfigMixin, TaperedError


@dataclass(frozen=True)
class Mlp:
    """Where a layer keeps its MLP, and which projections lead into and out of the neurons."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    name: str = "mlp"
    transposed: bool = False  # Conv1D stores (in, out), where Linear stores (out, in)
    reads_neighbours: bool = False  # it mixes in the token before
    output_norm: str | None = None  # the layer's norm between the MLP and the residual stream


_UNLIKE_LLAMA = {
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2", "olmo3"), Mlp(output_norm="post_feedforward_layernorm")),
    "phi3": Mlp(("gate_up_proj",)),
    "starcoder2": Mlp(("c_fc",), "c_proj"),
    "gpt_neox": Mlp(("dense_h_to_4h",), "dense_4h_to_h"),
    "gpt2": Mlp(("c_fc",), "c_proj", transposed=True),
    "jamba": Mlp(name="feed_forward"),
    "rwkv": Mlp(("key",), "value", name="feed_forward", reads_neighbours=True),
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def _load(model_type: str) -> Family:
    defined = vars(importlib.import_module(f"..modeling.{model_type}_tapered", __package__)).values()
    family = next(value.family for value in defined if TaperedConfigMixin in getattr(value, "__bases__", ()))
    family.mlp = _UNLIKE_LLAMA.get(model_type, Mlp())
    return family


_NAMES = (file.stem.removesuffix("_tapered") for file in Path(__file__).parents[1].glob("modeling/*_tapered.py"))
FAMILIES = {name: _load(name) for name in sorted(_NAMES) if name in transformers.CONFIG_MAPPING}


def family_of(config: dict[str, Any]) -> Family:
    """The family of a stock or tapered config, given as a dict."""
    model_type = str(config.get("model_type"))
    supported = f"Use a model of one of these types: {', '.join(FAMILIES)}."
    if any((config.get(field) or 1) > 1 for field in _EXPERT_COUNTS):
        raise TaperedError(f"This {model_type} model is a mixture of experts, and only dense MLPs taper. {supported}")
    if model_type in ("mamba", "mamba2", "falcon_mamba"):
        raise TaperedError("Pure Mamba has no MLP, so there is no width to taper. Use jamba with one expert.")
    if family := FAMILIES.get(model_type.removeprefix("tapered_")):
        return family
    raise TaperedError(f"The model type {model_type!r} is not supported. {supported}")


def config_class(family: Family) -> type[TaperedConfigMixin]:
    return family.own_class("Config")


def model_class(family: Family, suffix: str) -> type[transformers.PreTrainedModel]:
    return family.own_class(suffix)


def family_with_class(name: str, suffix: str) -> Family | None:
    return next((family for family in FAMILIES.values() if family.class_name(suffix) == name), None)


def register() -> None:
    """Tell transformers' Auto classes about ours, so that no checkpoint's own code has to run."""
    for family in FAMILIES.values():
        config = config_class(family)
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto_class, suffix in AUTO_CLASSES.items():
            if model := family.own_class(suffix):
                getattr(transformers, auto_class).register(config, model, exist_ok=True)


def __getattr__(name: str) -> type:
    """`TaperedLlamaModel` and its siblings, each from its family's module."""
    for family in FAMILIES.values():
        if name.startswith(family.class_name("")) and hasattr(family.module, name):
            return getattr(family.module, name)
    raise AttributeError(f"tapered has no class {name!r}")


register()
