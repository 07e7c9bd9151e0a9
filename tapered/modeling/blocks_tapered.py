"""Gives a stock layer's blocks another size, or leaves them out."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from .family_tapered import Attention, Axis, Mlp

# The names under which stock attention modules keep their numbers of heads.
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


class EmptyMlp(nn.Module):
    """Stands where a layer has no MLP, and adds nothing to the state."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros_like(hidden_states)


class EmptyAttention(nn.Module):
    """Stands where a layer has no attention, and adds nothing to the state."""

    def __init__(self, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        # Masks and positions ask one layer's cache how long the sequence is, and that may be this one. So it caches a
        # single number for each token.
        for given in (*args, *kwargs.values()):
            if isinstance(given, Cache):
                batch, tokens, _ = hidden_states.shape
                placeholder = hidden_states.new_zeros(batch, 1, tokens, 1)
                given.update(placeholder, placeholder, self.layer_idx)
                break
        return torch.zeros_like(hidden_states), None


class LayerConfig:
    """The model's config as one layer's attention sees it: with that layer's numbers of heads."""

    def __init__(self, shared: PreTrainedConfig, kv_heads: int) -> None:
        self.shared = shared
        self.num_key_value_heads = kv_heads
        self.num_attention_heads = shared.num_attention_heads // shared.num_key_value_heads * kv_heads

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # asked for while a copy is still empty
            raise AttributeError(name)
        return getattr(self.shared, name)


def leave_out_mlp(layer: nn.Module, mlp: Mlp) -> None:
    """Remove the layer's MLP, with its norms."""
    setattr(layer, mlp.name, EmptyMlp())
    for name in mlp.norms:
        setattr(layer, name, nn.Identity())


def leave_out_attention(layer: nn.Module, attention: Attention, index: int) -> None:
    """Remove the attention of the layer at `index`, with its norms."""
    setattr(layer, attention.name, EmptyAttention(index))
    for name in attention.norms:
        setattr(layer, name, nn.Identity())


def resize_mlp(layer: nn.Module, mlp: Mlp, width: int) -> list[nn.Module]:
    """Give the MLP, or the routed experts, blank weights of this width. Returns the modules that hold them."""
    modules = _resize(mlp.axes(layer), mlp.width(layer), width)
    if mlp.has_experts(layer):
        getattr(layer, mlp.name).experts.intermediate_dim = width
    return modules


def resize_attention(
    layer: nn.Module, attention: Attention, config: PreTrainedConfig, kv_heads: int
) -> list[nn.Module]:
    """Give a stock attention blank weights for this many key-value heads. Returns the modules that hold them."""
    module = getattr(layer, attention.name)
    for name in _HEAD_COUNTS:
        if hasattr(module, name):
            setattr(module, name, getattr(module, name) // config.num_key_value_heads * kv_heads)
    module.config = LayerConfig(config, kv_heads)
    return _resize(attention.axes(layer), config.num_key_value_heads, kv_heads)


def _resize(axes: list[Axis], old_count: int, new_count: int) -> list[nn.Module]:
    modules = []
    for axis in axes:
        weight = getattr(axis.module, axis.name)
        shape = list(weight.shape)
        shape[axis.dimension] = shape[axis.dimension] // old_count * new_count
        setattr(axis.module, axis.name, nn.Parameter(weight.new_empty(shape)))
        if isinstance(axis.module, nn.Linear):
            axis.module.out_features, axis.module.in_features = axis.module.weight.shape
        if axis.module not in modules:
            modules.append(axis.module)
    return modules
