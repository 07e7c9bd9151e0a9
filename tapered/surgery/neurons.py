"""An MLP as a set of neurons, whatever way its family lays out the weights."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..families.parts import Mlp, has_experts


class Neurons:
    """Reads and changes the MLP of a layer in place."""

    def __init__(self, layer: nn.Module, spec: Mlp) -> None:
        self.spec = spec
        self.mlp: Any = getattr(layer, spec.name)
        self.inputs = [getattr(self.mlp, name) for name in spec.inputs]
        self.output = getattr(self.mlp, spec.output)

    @property
    def width(self) -> int:
        return self._matrix(self.output).shape[1]

    def outgoing(self) -> torch.Tensor:
        """`(hidden, width)`, and one more column for the bias if there is one: a neuron that is always 1."""
        weight, bias = self._matrix(self.output), self.output.bias
        return weight if bias is None else torch.cat([weight, bias[:, None]], dim=1)

    def keep(self, kept: torch.Tensor, outgoing: torch.Tensor) -> None:
        """Drop all neurons but `kept`, and give those the weights `outgoing`, laid out as the method of that name's."""
        for projection in self.inputs:
            weight, bias = (None if t is None else t[:, kept] for t in self._by_neuron(projection))
            self._assign(projection, weight, bias)
        bias = None if self.output.bias is None else outgoing[:, -1]
        self._assign(self.output, outgoing[:, : len(kept)], bias)

    def grow(self, width: int, trainable: bool = True) -> None:
        """Add neurons that change no output, since their outgoing weights are zero.

        With zero incoming weights too they would never get a gradient, so `trainable` ones get random weights there.
        """
        added = width - self.width
        for projection in self.inputs:
            weight, bias = self._by_neuron(projection)
            fresh = weight.new_zeros(len(weight), added, weight.shape[2])
            if trainable:
                fresh += torch.randn(fresh.shape).to(weight) * weight.square().mean((1, 2), keepdim=True).sqrt()
            bias = None if bias is None else nn.functional.pad(bias, (0, added))
            self._assign(projection, torch.cat([weight, fresh], dim=1), bias)
        self._assign(self.output, nn.functional.pad(self._matrix(self.output), (0, added)), self.output.bias)

    def _matrix(self, projection: Any) -> torch.Tensor:
        return projection.weight.detach().T if self.spec.transposed else projection.weight.detach()

    def _by_neuron(self, projection: Any) -> tuple[torch.Tensor, Any]:
        """`(parts, width, hidden)` and `(parts, width)`. A fused gate and up projection has two parts."""
        bias = None if projection.bias is None else projection.bias.detach().view(-1, self.width)
        return self._matrix(projection).unflatten(0, (-1, self.width)), bias

    def _assign(self, projection: Any, weight: Any, bias: torch.Tensor | None) -> None:
        matrix = weight.flatten(0, -2)
        if self.spec.transposed:
            projection.nf, projection.nx = matrix.shape
        else:
            projection.out_features, projection.in_features = matrix.shape
        projection.weight = nn.Parameter((matrix.T if self.spec.transposed else matrix).contiguous(), False)
        if bias is not None:
            projection.bias = nn.Parameter(bias.flatten().contiguous(), False)


class _Expert(nn.Module):
    def __init__(self, stacked: Any, index: int) -> None:
        super().__init__()
        self.act_fn = stacked.act_fn
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(stacked, name)[index].detach()
            setattr(self, name, linear := nn.Linear(weight.shape[1], len(weight), bias=False, device="meta"))
            linear.weight = nn.Parameter(weight, False)

    def forward(self: Any, tokens: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activations(tokens))

    def activations(self: Any, tokens: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up_proj(tokens).chunk(2, dim=-1)
        return self.act_fn(gate) * up


class Experts:
    """A layer's routed experts, each as a dense MLP of its own. The router and any shared expert are not touched."""

    def __init__(self, layer: nn.Module, spec: Mlp) -> None:
        self.stacked: Any = getattr(layer, spec.name).experts

    def one(self, index: int) -> Neurons:
        return Neurons(nn.ModuleDict({"mlp": _Expert(self.stacked, index)}), Mlp(("gate_up_proj",)))

    def each(self) -> list[Neurons]:
        return [self.one(index) for index in range(len(self.stacked.down_proj))]

    def replace(self, experts: list[Neurons]) -> None:
        """With some that all have one width."""
        for name in ("gate_up_proj", "down_proj"):
            weights = torch.stack([getattr(expert.mlp, name).weight.detach() for expert in experts])
            setattr(self.stacked, name, nn.Parameter(weights, False))
        self.stacked.intermediate_dim = experts[0].width
        if experts[0].width % 8:  # as a model that is built with this width does
            self.stacked.config = copy.copy(self.stacked.config)
            self.stacked.config._experts_implementation = "eager"


def neurons_of(layer: nn.Module, spec: Mlp) -> Iterator[Neurons]:
    """The layer's MLP, or each of its routed experts. Changes to those reach the layer once all have been given."""
    if not has_experts(layer, spec):
        yield Neurons(layer, spec)
        return
    yield from (each := (experts := Experts(layer, spec)).each())
    experts.replace(each)
