"""A mixture's routed experts, each as a dense MLP. The router and any shared expert are not touched."""

import copy
from typing import Any

import torch
from torch import nn

from ..modeling.detected_tapered import GROUPED_KERNEL_MULTIPLE
from ..modeling.family_tapered import Mlp
from .neurons import Neurons
from .units import Block

_PROJECTIONS = ("gate_up_proj", "down_proj")


class _Expert(nn.Module):
    """One slice of the stacked weights, which it shares until it is changed."""

    def __init__(self, stacked: Any, index: int) -> None:
        super().__init__()
        self.act_fn = stacked.act_fn
        self.gate_up_proj = _linear(stacked.gate_up_proj[index])
        self.down_proj = _linear(stacked.down_proj[index])

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activations(tokens))

    def activations(self, tokens: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up_proj(tokens).chunk(2, dim=-1)
        return self.act_fn(gate) * up


def _linear(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return linear


class Experts(Block[Neurons]):
    """The MLP block of a layer that routes its tokens. transformers keeps all its experts' weights in two stacks."""

    def __init__(self, layer: nn.Module, spec: Mlp) -> None:
        self.stacked: Any = getattr(layer, spec.name).experts
        experts = [_Expert(self.stacked, index) for index in range(len(self.stacked.down_proj))]
        parts = [Neurons(nn.ModuleDict({"mlp": expert}), Mlp(("gate_up_proj",))) for expert in experts]
        super().__init__(layer, spec, parts, self.stacked)

    def write_back(self) -> None:
        for name in _PROJECTIONS:
            weights = torch.stack([getattr(expert.mlp, name).weight.detach() for expert in self.parts])
            setattr(self.stacked, name, nn.Parameter(weights, requires_grad=False))
        self.stacked.intermediate_dim = self.count
        if self.count % GROUPED_KERNEL_MULTIPLE:  # as a model that is built with this width does
            self.stacked.config = copy.copy(self.stacked.config)
            self.stacked.config._experts_implementation = "eager"
