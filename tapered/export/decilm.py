"""vLLM's own DeciLM class, which is Llama with settings for each layer."""

from ..aliases import Config, Model
from ..errors import TaperedError
from .foreign import Foreign, stock_fields
from .layouts import refuse_lacking, sliding_layers, split, stored_tensors

_FAMILIES = ("llama", "mistral", "qwen2", "phi3")
_FIX = "vLLM runs the checkpoint itself at its real widths: vllm serve MODEL --trust-remote-code"


def check_decilm(config: Config) -> None:
    if (family := config.family.model_type) not in _FAMILIES:
        raise TaperedError(f"DeciLM has the layers of {', '.join(_FAMILIES)}, not {family}. {_FIX}")
    refuse_lacking("DeciLM", {f"the activation {config.hidden_act}": config.hidden_act != "silu"}, _FIX)


def as_decilm(model: Model) -> Foreign:
    config, tensors = model.config, stored_tensors(model)
    heads, shared = config.num_attention_heads, config.num_key_value_heads
    tensors = split(tensors, "qkv_proj", ("q_proj", "k_proj", "v_proj"), (heads, shared, shared))
    tensors = split(tensors, "gate_up_proj", ("gate_proj", "up_proj"), (1, 1))
    attention, slides = {"no_op": False, "n_heads_in_group": heads // shared}, sliding_layers(config)
    fields = stock_fields(model) | {
        "model_type": "nemotron-nas",
        "architectures": ["DeciLMForCausalLM"],
        "auto_map": {"AutoConfig": "decilm_tapered.DeciLMConfig"},
        "block_configs": [
            {"attention": attention, "ffn": {"no_op": False, "intermediate_size": w}} for w in config.widths
        ],
        "qkv_bias": any(name.endswith("q_proj.bias") for name in tensors),
        "sliding_window": config.sliding_window if any(slides) else None,
        "layer_types": ["sliding_attention" if has_window else "full_attention" for has_window in slides],
    }
    note = "vLLM runs it in its own DeciLM class, with the real widths and no padding."
    return Foreign(fields, tensors, note, "vllm serve {} --trust-remote-code", "decilm_tapered.py")
