"""LoRA on every linear layer, with DWA trained beside it."""

from pathlib import Path

from ..aliases import Model
from ..errors import check_count, require


def add_adapters(model: Model, rank: int) -> Model:
    peft = require("peft", extra="lora")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=check_count("lora_rank", rank),
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=model.config.family.mlp.transposed,
        modules_to_save=None if model.base_model.dwa is None else ["dwa"],
    )
    return peft.get_peft_model(model, settings)


def merge_adapters(model: Model, adapter: Path) -> Model:
    return require("peft", extra="lora").PeftModel.from_pretrained(model, str(adapter)).merge_and_unload()
