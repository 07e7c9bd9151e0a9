"""What an export adds so that transformers 4, and the runtimes that read its config, get the same model."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..checkpoint.contents import TOKENIZER_CONFIG
from ..checkpoint.repository import read_json, update_json
from .layouts import sliding_period


def older_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """They ignore `rope_parameters`, and would silently use a default."""
    fields: dict[str, Any] = {"torch_dtype": str(config.dtype).removeprefix("torch.")}
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return fields
    full = dict(rope.get("full_attention", rope))
    if "rope_theta" not in full:  # kinds of layer that only transformers 5 has
        return fields
    fields["rope_theta"] = full.pop("rope_theta")
    if "partial_rotary_factor" in full:
        fields["partial_rotary_factor"] = full.pop("partial_rotary_factor")
    if full["rope_type"] == "longrope":  # Phi-3 refuses any other field, and has the original length beside it
        rest = {name: value for name, value in full.items() if "factor" in name}
        fields["rope_scaling"] = {"type": "longrope"} | rest
    elif full["rope_type"] != "default":
        fields["rope_scaling"] = full
    if config.model_type == "gpt_neox":
        fields |= {"rotary_emb_base": fields["rope_theta"], "rotary_pct": fields["partial_rotary_factor"]}
    if config.model_type == "gemma3_text":
        fields["rope_local_base_freq"] = rope.get("sliding_attention", full | fields)["rope_theta"]
        period = sliding_period(config)
        if period is not None:
            fields["sliding_window_pattern"] = period
    return fields


def make_tokenizer_portable(folder: Path) -> list[str]:
    """transformers 5 saves two settings in a way that 4 fails on. Both read the older way alike."""
    path = folder / TOKENIZER_CONFIG
    if not path.exists():
        return []
    settings = read_json(path)
    changes: dict[str, Any] = {}
    removed = []
    if settings.get("tokenizer_class") == "TokenizersBackend":
        changes["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        changes["additional_special_tokens"] = settings["extra_special_tokens"]
        removed.append("extra_special_tokens")
    if not changes:
        return []
    update_json(path, changes, removed)
    return [f"{TOKENIZER_CONFIG} has its {' and '.join(changes)} in the form that transformers 4 reads too."]
