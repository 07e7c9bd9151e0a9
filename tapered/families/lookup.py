"""The supported stock families: one for each file of modeling/ named after a model type, and those detected."""

import copy
import importlib
import sys
from typing import Any

import torch
import transformers

from ..modeling.configuration_tapered import AUTO_CLASSES, Family, TaperedConfigMixin, TaperedError
from .listed import FAMILIES

DETECTED: dict[str, Family] = {}  # those that have been met, and have passed their self-check


def is_multimodal(config: Any) -> bool:
    """For a config, or its fields."""
    return (config if isinstance(config, dict) else vars(config)).get("text_config") is not None


def text_part(config: transformers.PreTrainedConfig) -> Any:
    if not is_multimodal(config):
        return config
    text = copy.deepcopy(config.text_config)
    # The whole model has the last word on these.
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    text.dtype = config.dtype or text.dtype
    return text


def stock_config_of(fields: dict[str, Any]) -> transformers.PreTrainedConfig:
    """From the fields of a stock or tapered config, which may be of a family that has not been met yet."""
    model_type = str(fields.get("model_type"))
    own = {"model_type", "auto_map", "stock_intermediate_size", *TaperedConfigMixin.__annotations__}
    settings = {k: v for k, v in copy.deepcopy(fields).items() if k not in own or not model_type.startswith("tapered_")}
    if model_type.startswith("tapered_") and fields.get("stock_intermediate_size") is not None:
        settings["intermediate_size"] = fields["stock_intermediate_size"]
    if is_multimodal(fields) and str(fields["text_config"].get("model_type")).startswith("tapered_"):
        settings["text_config"] = stock_config_of(fields["text_config"])
    if (stock_type := model_type.removeprefix("tapered_").partition("_with_")[0]) not in transformers.CONFIG_MAPPING:
        raise TaperedError(
            f"transformers {transformers.__version__} has no model type {stock_type!r}. Upgrade it, or for an "
            "architecture of your own, name its classes in an auto_map, or call tapered.register_family first."
        )
    try:
        return transformers.CONFIG_MAPPING[stock_type].from_dict(settings)
    except Exception as error:  # each config checks its fields in its own way
        raise TaperedError(
            f"This {stock_type} config is invalid: {str(error.__cause__ or error)[:300]} Correct it."
        ) from error


def family_of(config: dict[str, Any]) -> Family:
    """The family of a stock or tapered config, given as a dict. For a multimodal one, that of its text decoder."""
    model_type = str(config.get("model_type")).removeprefix("tapered_")
    if config.get("per_layer_config"):
        raise TaperedError(
            "This config has a per_layer_config, which tapered does not read. If it only sets widths, give those as "
            "a list in a tapered config's intermediate_size."
        )
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise TaperedError("This model attends to later tokens, so its losses on text mean nothing. Use a causal one.")
    if model_type in ("mamba", "mamba2", "falcon_mamba"):
        raise TaperedError("Pure Mamba has no MLP, so there is no width to taper. Use jamba with one expert.")
    if model_type == "jamba" and (config.get("num_experts") or 1) > 1:
        raise TaperedError("This jamba model is a mixture of experts, and only its dense form tapers. Use one expert.")
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    if is_registered(model_type):
        return DETECTED[model_type]
    from .detecting import decoders, multimodal  # they build on this module

    if is_multimodal(stock := stock_config_of(config)):
        return multimodal.multimodal_class(stock).text_class.family
    return decoders.detected_family(stock)


def family_for(config: transformers.PreTrainedConfig) -> Family:
    """A config's class tells apart users' families that have one name."""
    from .registered.registering import registered_family  # it builds on this module

    return registered_family(config) or family_of(config.to_dict())


def is_registered(model_type: str) -> bool:
    """Whether `register_family` has given this name to a user's family."""
    return model_type in DETECTED and DETECTED[model_type].kind == "registered"


def as_family_config(config: transformers.PreTrainedConfig, family: Any) -> TaperedConfigMixin:
    """A config of the family's class that describes the same model as a stock or tapered one."""
    fields = config.to_dict()
    is_stock = fields.pop("model_type") == family.model_type
    if is_stock and family.kind != "listed":  # no field need hold the widths, so they are measured
        with torch.device("meta"):
            layers = getattr(family.stock_model()(copy.deepcopy(config)), family.layers)
        fields["stock_intermediate_size"] = fields.get("intermediate_size")
        fields["intermediate_size"] = [family.width_of(layer) for layer in layers]
    elif is_stock and family.width_field != "intermediate_size":
        fields.pop("intermediate_size", None)  # a stray key that the stock model ignores
    fields.pop("architectures", None)
    return config_class(family).from_dict(fields, attn_implementation=config._attn_implementation)


def stock_causal_class(family: Family) -> Any:
    return (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(family.stock_config(), None)
        or family.tapered_class("ForCausalLM").__bases__[1]
    )


def config_class(family: Family) -> type[TaperedConfigMixin]:
    return family.tapered_class("Config")


def model_class(family: Family, suffix: str) -> type[transformers.PreTrainedModel]:
    return family.tapered_class(suffix)


def family_with_class(name: str, suffix: str) -> Family | None:
    return next((family for family in FAMILIES.values() if family.class_name(suffix) == name), None)


def register() -> None:
    """Tell transformers' Auto classes about ours, so that no checkpoint's own code has to run."""
    for family in FAMILIES.values():
        register_family_classes(family)


def register_family_classes(family: Family, by_name: bool = True) -> None:
    config = config_class(family)
    if by_name:
        transformers.AutoConfig.register(config.model_type, config, exist_ok=True)
    for auto_class, suffix in AUTO_CLASSES.items():
        if model := family.tapered_class(suffix):
            getattr(transformers, auto_class).register(config, model, exist_ok=True)
    if family.model_type in DETECTED and "peft" in sys.modules:
        importlib.import_module("..families.registration", __package__).register_peft()


def __getattr__(name: str) -> type:
    """`TaperedLlamaModel` and its siblings, each from its family's module."""
    for family in (FAMILIES | DETECTED).values():
        if name.startswith(family.class_name("")) and hasattr(family.module, name):
            return getattr(family.module, name)
    raise AttributeError(f"tapered has no class {name!r}")


register()
