"""Which of llama.cpp's architectures runs a model exactly, and the settings that it reads."""

import math
from dataclasses import dataclass
from typing import Any

from ..aliases import Config
from ..configuration.hidden_size import head_size
from ..errors import TaperedError, require
from .layouts import refuse_lacking, rope_type, sliding_layers, sliding_period
from .padding import kv_heads_of, query_heads

_FIX = "Use --format transformers."
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_YARN_FIELDS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


@dataclass(frozen=True)
class Architecture:
    name: str
    has_widths: bool = False  # it reads a width, and numbers of heads, for each layer
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    activations: tuple[str, ...] = ("silu",)
    rotates_neighbours: bool = False  # where transformers pairs the two halves of a head
    windows: str = "none"  # "periodic", or "ignored" where published models have one and llama.cpp does not
    head: str = "either"  # or "tied", or "separate"
    has_biases: bool = False  # in attention
    has_empty_attention: bool = False  # a layer may have none


_DECI = Architecture(
    "deci",
    has_widths=True,
    ropes=("default", "linear", "yarn", "llama3"),
    rotates_neighbours=True,
    has_biases=True,
    has_empty_attention=True,
)
_OLMO = Architecture("olmo2", windows="periodic", head="separate")
# For each family, in order of preference.
_CHOICES = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), (_DECI,)),
    "qwen3": (Architecture("openelm", True, ("default",), head="tied"), Architecture("qwen3")),
    "gemma": (Architecture("gemma", activations=_GELUS, head="tied"),),
    "gemma2": (Architecture("gemma2", ropes=("default",), activations=_GELUS, windows="periodic", head="tied"),),
    "gemma3_text": (Architecture("gemma3", activations=_GELUS, windows="periodic"),),
    "phi3": (Architecture("phi3", ropes=("default", "longrope"), windows="ignored"),),
    "granite": (Architecture("granite", rotates_neighbours=True, has_biases=True),),
    "smollm3": (Architecture("smollm3", rotates_neighbours=True),),
    **dict.fromkeys(("olmo2", "olmo3"), (_OLMO,)),
    "cohere": (Architecture("command-r", head="tied"),),
    "starcoder2": (Architecture("starcoder2", activations=_GELUS, windows="ignored", has_biases=True),),
    "gpt_neox": (Architecture("gptneox", activations=_GELUS, head="separate", has_biases=True),),
    "gpt2": (Architecture("gpt2", activations=_GELUS, has_biases=True),),
}


def choose_architecture(config: Config) -> Architecture:
    """The first of the family's architectures that has all that the model needs."""
    family = config.family.model_type
    if family not in _CHOICES:
        raise TaperedError(f"The GGUF export takes {', '.join(_CHOICES)}, not {family}. {_FIX}")
    for choice in _CHOICES[family]:
        lacking = _lacking(config, choice)
        if not any(lacking.values()):
            break
    refuse_lacking(f"llama.cpp's {choice.name} architecture", lacking, _FIX)
    return choice


def architecture_for(config: Config) -> str:
    """llama.cpp's name for the architecture that runs this model exactly."""
    return choose_architecture(config).name


def _field(config: Config, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _rope(config: Config, kind: str = "full_attention") -> dict[str, Any]:
    rope = _field(config, "rope_parameters") or {}
    return rope.get(kind, rope)


def _is_usual_yarn(rope: dict[str, Any]) -> bool:
    usual = {"beta_fast": 32, "beta_slow": 1, "attention_factor": 1 + 0.1 * math.log(rope["factor"]), "truncate": True}
    given = {name: value for name, value in rope.items() if name not in _YARN_FIELDS and value is not None}
    return all(name in usual and math.isclose(value, usual[name], rel_tol=1e-4) for name, value in given.items())


def _lacking(config: Config, choice: Architecture) -> dict[str, object]:
    activation = _field(config, "hidden_activation", "hidden_act", "activation_function")
    has_biases = _field(config, "attention_bias", "use_bias")
    rope = _rope(config)
    window_rope = _rope(config, "sliding_attention")
    scales_window_rope = window_rope is not rope and window_rope.get("rope_type", "default") != "default"
    is_periodic = choice.windows == "periodic" and hasattr(config, "layer_types")
    rotated = getattr(config, "no_rope_layers", ())
    return {
        f"the activation {activation}": activation not in choice.activations,
        f"RoPE of type {rope_type(config)}": rope_type(config) not in choice.ropes,
        "these YaRN settings": rope_type(config) == "yarn" and not _is_usual_yarn(rope),
        "scaled RoPE in its windows": is_periodic and scales_window_rope,
        "sliding-window attention": choice.windows == "none" and any(sliding_layers(config)),
        "windows in this order": is_periodic and sliding_period(config) is None,
        "layers without RoPE in this order": any(bool(has) != ((i + 1) % 4 > 0) for i, has in enumerate(rotated)),
        "attention biases": has_biases and not choice.has_biases,
        "layers without biases": has_biases is False and choice.name in ("starcoder2", "gptneox"),
        "separate head, which an untied model or a folded lens needs": choice.head == "tied"
        and not config.tie_word_embeddings,
        "norms on queries and keys": choice.name == "command-r" and config.use_qk_norm,
        "capped attention": choice.name == "gemma3" and config.attn_logit_softcapping,
        "this scaling of attention": choice.name == "gpt2"
        and (config.scale_attn_by_inverse_layer_idx or not config.scale_attn_weights),
    }


def context_length(config: Config, choice: Architecture) -> int:
    """Within its window, a layer that has one is the same as a layer that has none."""
    is_capped = choice.windows == "ignored" and any(sliding_layers(config))
    return config.sliding_window if is_capped else config.max_position_embeddings


def add_settings(writer: Any, config: Config, choice: Architecture) -> None:
    """`config` has been padded to a shape that the architecture holds."""

    def by_layer(values: list[int]) -> int | list[int]:
        return values if choice.has_widths else values[0]

    kv_heads = kv_heads_of(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length(config, choice))
    writer.add_embedding_length(config.hidden_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_feed_forward_length(by_layer(config.widths))
    writer.add_head_count(by_layer(query_heads(config, kv_heads)))
    writer.add_head_count_kv(by_layer(kv_heads))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    if hasattr(config, "rms_norm_eps"):
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(_field(config, "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"))
    if _rope(config):
        _add_rope(writer, config)
    if choice.windows == "periodic" and hasattr(config, "layer_types"):
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(sliding_period(config))
        writer.add_rope_freq_base_swa(_rope(config, "sliding_attention").get("rope_theta", 1e4))
    if choice.name in ("gemma2", "gemma3"):
        uncapped = 1e6 if choice.name == "gemma2" else 0.0  # that one always caps
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or uncapped)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or uncapped)
    elif choice.name == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    elif choice.name == "command-r":
        writer.add_logit_scale(config.logit_scale)
    elif choice.name == "gptneox":
        writer.add_parallel_residual(config.use_parallel_residual)


def _add_rope(writer: Any, config: Config) -> None:
    rope = _rope(config)
    kind = rope_type(config)
    kinds = require("gguf", extra="gguf").RopeScalingType
    original: Any = rope.get("original_max_position_embeddings")
    writer.add_rope_dimension_count(int(head_size(config) * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(kinds[kind.upper()])
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "longrope":
        factor = rope.get("factor") or config.max_position_embeddings / original
        usual = math.sqrt(1 + math.log(max(1, factor)) / math.log(original))
        writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)
