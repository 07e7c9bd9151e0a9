"""A decoder's layers as a whole: which have experts, whether some can go, and the config that is left if they do."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..modeling.configuration_tapered import Family, TaperedConfigMixin
from .parts import has_experts

# Where one of these is set, a layer's index is part of what the model computes.
_FIELDS_THAT_GO_BY_INDEX = (
    "dwa_period",
    "exit_lens",
    "exit_depth",
    "depth_sampler",
    "scale_attn_by_inverse_layer_idx",
)
# The lists with an entry for each layer whose names do not say "layer".
_OTHER_LISTS_BY_LAYER = ("intermediate_size", "stock_intermediate_size", "kv_heads")


def with_layers(config: PreTrainedConfig, kept: Sequence[int]) -> PreTrainedConfig:
    """A copy of a stock or tapered config that has only the layers at these indices, in every list by layer."""
    shorter = copy.deepcopy(config)
    for name, value in vars(config).items():
        is_named_so = "layer" in name or name in _OTHER_LISTS_BY_LAYER
        if is_named_so and isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(shorter, name, [copy.deepcopy(value[index]) for index in kept])
    shorter.num_hidden_layers = len(kept)
    return shorter


@dataclass(frozen=True)
class Stack:
    """Answers a `Family`'s questions about its layers. Each method takes a stock or a tapered config."""

    family: Family
    # For a family whose code may use a layer's index in any way: tries a stock config without some of its layers.
    survives_losing_layers: Callable[[PreTrainedConfig], bool] | None = None

    with_layers = staticmethod(with_layers)

    def can_lose_layers(self, config: PreTrainedConfig) -> bool:
        """Not if anything goes by a layer's index, or if the layers differ in more than their shapes and windows."""
        if any(getattr(config, name, None) for name in _FIELDS_THAT_GO_BY_INDEX):
            return False
        stock = _as_stock(config)
        kinds_of_layer = {tuple(layer.state_dict()) for layer in empty_layers(self.family, stock)}
        if len(kinds_of_layer) > 1:
            return False
        return self.survives_losing_layers is None or self.survives_losing_layers(stock)

    def expert_layers(self, config: PreTrainedConfig) -> list[int]:
        """The indices of the layers that route their tokens to experts."""
        if self.family.kind == "listed":  # they are all dense
            return []
        layers = empty_layers(self.family, _as_stock(config))
        return [index for index, layer in enumerate(layers) if has_experts(layer, self.family.mlp)]


def empty_layers(family: Family, stock: PreTrainedConfig) -> nn.ModuleList:
    """The layers that a stock config builds, with shapes and no storage."""
    with torch.device("meta"):
        body = family.stock_model()(copy.deepcopy(stock))
    return getattr(body, family.layers)


def _as_stock(config: PreTrainedConfig) -> PreTrainedConfig:
    return config.to_stock() if isinstance(config, TaperedConfigMixin) else config
