"""Finds a layer's blocks. A new kind of unit within a layer is added here."""

from typing import Any

from torch import nn

from ..aliases import Model
from ..configuration.model_shape import Kind, LayerShape, ModelShape
from ..modeling.family_tapered import Family, Mlp
from .attention import AttentionGroups
from .experts import Experts
from .neurons import Neurons
from .units import Block

Blocks = dict[Kind, Block[Any]]


def mlp_block(layer: nn.Module, spec: Mlp) -> Block[Neurons]:
    """The layer's MLP, or its routed experts."""
    if spec.has_experts(layer):
        return Experts(layer, spec)
    neurons = Neurons(layer, spec)
    return Block(layer, spec, [neurons], neurons.output)


def blocks_in(layer: nn.Module, family: Family, shape: LayerShape) -> Blocks:
    """The blocks that a layer of this shape has."""
    blocks: Blocks = {}
    if shape.counts[Kind.MLP]:
        blocks[Kind.MLP] = mlp_block(layer, family.mlp)
    if family.attention is not None and shape.counts[Kind.ATTENTION]:
        groups = AttentionGroups(layer, family.attention, shape.counts[Kind.ATTENTION])
        blocks[Kind.ATTENTION] = Block(layer, family.attention, [groups], groups.output)
    return blocks


def blocks_of(model: Model) -> list[Blocks]:
    """For each layer, the blocks that it has."""
    shapes = ModelShape.of(model.config).layers
    layers = model.base_model.decoder_layers
    return [blocks_in(layer, model.config.family, shape) for layer, shape in zip(layers, shapes, strict=True)]
