"""Tells PEFT about the tapered classes."""

from .lookup import DETECTED, FAMILIES, register

__all__ = ["register", "register_peft"]

# For the families that PEFT does not list: its choice for Llama, and the same projections when they are fused.
_FALLBACK_LORA_TARGETS = ["q_proj", "v_proj", "qkv_proj"]


def register_peft() -> None:
    """Each method finds its default targets by model type. A tapered type gets its stock family's."""
    from peft.tuners.adaption_prompt.config import TRANSFORMERS_MODEL_CONFIG
    from peft.utils import constants

    tables = [table for name, table in vars(constants).items() if name.startswith("TRANSFORMERS_MODELS_TO_")]
    for table in (*tables, TRANSFORMERS_MODEL_CONFIG):
        table.update({f"tapered_{name}": table[name] for name in FAMILIES | DETECTED if name in table})
    for name in FAMILIES | DETECTED:
        constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(
            f"tapered_{name}", _FALLBACK_LORA_TARGETS
        )
