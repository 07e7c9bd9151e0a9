"""Tells transformers and PEFT about the tapered classes, so that no checkpoint's own code has to run."""

import importlib.util

import transformers

from .configuration import AUTO_CLASSES, config_class
from .families import FAMILIES, Family
from .modeling import model_class

# For the families that PEFT does not list: its choice for Llama, and the same projections when they are fused.
_FALLBACK_LORA_TARGETS = ["q_proj", "v_proj", "qkv_proj"]


def register() -> None:
    families = [family for family in FAMILIES.values() if family.is_available()]
    for family in families:
        config = config_class(family)
        transformers.AutoConfig.register(family.tapered_type, config, exist_ok=True)
        for auto_class, suffix in AUTO_CLASSES.items():
            getattr(transformers, auto_class).register(config, model_class(family, suffix), exist_ok=True)
    if importlib.util.find_spec("peft"):
        _register_lora_targets(families)


def _register_lora_targets(families: list[Family]) -> None:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets

    for family in families:
        targets[family.tapered_type] = targets.get(family.model_type, _FALLBACK_LORA_TARGETS)
