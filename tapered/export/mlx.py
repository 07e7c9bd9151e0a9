"""mlx-lm. Its OpenELM takes any widths and needs no code, so that is used wherever it is the same model."""

from pathlib import Path

from ..aliases import Config, Model
from ..configuration.hidden_size import head_size
from ..errors import TaperedError
from .foreign import Foreign, stock_fields
from .layouts import joined, refuse_lacking, rope_type, sliding_layers, sliding_period, stored_tensors
from .padding import LEAST_WIDTH, kv_heads_of, padded, padding_cost, query_heads, stock_kv_heads

# The kinds of RoPE that mlx-lm's model of each family has.
_SCALED = ("default", "linear", "llama3", "yarn")
_FAMILIES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite", "olmo2", "gemma3_text"), _SCALED),
    "phi3": ("default", "longrope"),
}
_OPENELM_NAMES = {
    "model.embed_tokens": "model.token_embeddings",
    "model.": "transformer.",
    "self_attn": "attn",
    "o_proj": "out_proj",
    "mlp.gate_up_proj": "ffn.proj_1",
    "mlp.down_proj": "ffn.proj_2",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
_FIX = "Use --format transformers, which pads."


def check_mlx(config: Config) -> None:
    """Refuse a model that mlx-lm cannot run."""
    family = config.family.model_type
    if family not in _FAMILIES:
        raise TaperedError(f"The MLX export takes {', '.join(_FAMILIES)}, not {family}. {_FIX}")
    is_gemma = family == "gemma3_text"
    activation = config.hidden_activation if is_gemma else config.hidden_act
    lacking = {
        f"the activation {activation}": activation != ("gelu_pytorch_tanh" if is_gemma else "silu"),
        f"RoPE of type {rope_type(config)}": rope_type(config) not in _FAMILIES[family],
        "sliding-window attention": family not in ("gemma3_text", "phi3") and any(sliding_layers(config)),
        "windows in this order": is_gemma and sliding_period(config) is None,
        "no layer with full attention": is_gemma and "full_attention" not in config.layer_types,
        "capped logits": getattr(config, "final_logit_softcapping", None),
        "attention biases": family in ("qwen3", "gemma3_text") and config.attention_bias,
    }
    refuse_lacking(f"mlx-lm's {family}", lacking, "Run it through transformers.")


def as_mlx(model: Model, work: Path | None = None) -> Foreign:
    """mlx-lm has no layer without a block, and only OpenELM has heads for each layer."""
    widths = [width or LEAST_WIDTH for width in model.config.widths]
    is_plain = rope_type(model.config) == "default" and not any(sliding_layers(model.config))
    has_biases = any("bias" in name for name in stored_tensors(model))
    if model.config.family.model_type in ("llama", "mistral", "qwen3") and is_plain and not has_biases:
        return _as_openelm(model, padded(model, widths, [max(1, count) for count in kv_heads_of(model.config)], work))

    held = padded(model, widths, stock_kv_heads(model.config), work)
    config = held.config
    tensors = stored_tensors(held)
    fields = stock_fields(held)
    fields |= {"model_file": "mlx_tapered.py", "mlp_widths": config.widths, "mlp_output": config.family.mlp.output}
    note = f"mlx-lm runs it in its own {config.family.model_type} model, which a short file gives the real widths."
    cost = padding_cost(model, held)
    if cost is not None:
        note += f" Every layer is padded with zeros to all its heads, and to an MLP: {cost}."
    if config.family.model_type == "phi3" and any(sliding_layers(config)):
        note += f" It has no sliding window there, so keep texts within the window's {config.sliding_window:,} tokens."
    if rope_type(config) == "longrope":
        note += " It uses RoPE's factors for long texts at every length, as it does for the source."
    note += _quantising(config)
    return Foreign(fields, tensors, note, "mlx_lm.server --model {} --trust-remote-code", "mlx_tapered.py")


def _quantising(config: Config) -> str:
    """mlx-lm passes over a matrix whose rows do not fill its groups, and says nothing."""
    if any(width % 32 for width in config.widths):
        return " Its quantiser will skip some MLPs: for that, convert with --multiple-of 32."
    if any(width % 64 for width in config.widths):
        return " To quantise it, give --q-group-size 32."
    return ""


def _as_openelm(model: Model, held: Model) -> Foreign:
    config = held.config
    tensors = joined(stored_tensors(held), ("q_proj", "k_proj", "v_proj"), "qkv_proj")
    tensors = joined(tensors, ("gate_proj", "up_proj"), "gate_up_proj")
    for old, new in _OPENELM_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    fields = {name: getattr(config, name) for name in ("vocab_size", "rms_norm_eps", "bos_token_id", "eos_token_id")}
    fields |= {
        "model_type": "openelm",
        "model_dim": config.hidden_size,
        "head_dim": head_size(config),
        "num_transformer_layers": config.num_hidden_layers,
        "num_query_heads": query_heads(config, kv_heads_of(config)),
        "num_kv_heads": kv_heads_of(config),
        "ffn_multipliers": [width / config.hidden_size for width in config.widths],
        "ffn_dim_divisor": 1,
        "normalize_qk_projections": config.family.model_type == "qwen3",
        "share_input_output_layers": config.tie_word_embeddings,
        "rope_freq_constant": config.rope_parameters["rope_theta"],
        "max_context_length": config.max_position_embeddings,
    }
    cost = padding_cost(model, held)
    padding = " and no padding" if cost is None else f", and a small block of zeros for each that it lacks: {cost}"
    note = f"mlx-lm runs it in its own OpenELM model, with the real widths{padding}.{_quantising(config)}"
    return Foreign(fields, tensors, note, "mlx_lm.server --model {}")
