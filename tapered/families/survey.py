"""`tapered families`: which of the installed transformers' model types are supported, and why the others are not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..errors import TaperedError
from ..progress import progress
from .configs import expert_layers, is_multimodal
from .detecting.trials import Unsupported, trial
from .lookup import as_tapered_config


@dataclass(frozen=True)
class Verdict:
    model_type: str
    kind: str | None  # "dense", "mixture of experts" or "multimodal", or None if it is refused
    reason: str | None = None


@dataclass(frozen=True)
class Survey:
    verdicts: list[Verdict]

    def to_dict(self) -> dict[str, Any]:
        return {"transformers": transformers.__version__} | asdict(self)

    def __str__(self) -> str:
        lines = []
        for verdict in self.verdicts:
            outcome = f"supported: {verdict.kind}" if verdict.kind else f"refused: {verdict.reason}"
            lines.append(f"{verdict.model_type:<28} {outcome}")
        counts = Counter(verdict.kind or "refused" for verdict in self.verdicts)
        totals = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        return "\n".join([*lines, f"transformers {transformers.__version__}: {totals}"])


def supported_families(model_types: Sequence[str] = ()) -> Survey:
    """Check each of these model types at its default config. With none, check every causal and image-text type."""
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    names = model_types or sorted(name for name in known if name in modeling_auto.CONFIG_MAPPING_NAMES)
    return Survey([_verdict(name) for name in progress("Checking", names, unit="type", delay=2)])


def _example_config(model_type: str) -> transformers.PreTrainedConfig:
    """The default, with what some leave for each checkpoint to give, and do not run without."""
    settings = {"num_experts": 1} if model_type == "jamba" else {}
    config = transformers.CONFIG_MAPPING[model_type](**settings)
    text = config.text_config if is_multimodal(config) else config
    for name in ("head_dim", "num_key_value_heads", "num_experts_per_tok"):
        is_left_open = name in vars(text) and vars(text)[name] is None
        if is_left_open:
            setattr(text, name, text.hidden_size // text.num_attention_heads if name == "head_dim" else 2)
    return config


def _verdict(model_type: str) -> Verdict:
    try:
        with trial(model_type):
            return Verdict(model_type, _kind(model_type))
    except Unsupported as error:
        return Verdict(model_type, None, error.reason.rstrip("."))


def _kind(model_type: str) -> str:
    if model_type not in transformers.CONFIG_MAPPING:
        raise TaperedError("this transformers does not have it")
    config = _example_config(model_type)
    text = as_tapered_config(config)
    if is_multimodal(config):
        return "multimodal"
    return "mixture of experts" if expert_layers(text) else "dense"
