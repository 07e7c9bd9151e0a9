"""Adds units that change no output. A conversion adds them to be trained, and an export as padding."""

import torch

from ...aliases import Model
from ...configuration.model_shape import Kind, ModelShape
from ...devices import CPU, Compute
from ...surgery.blocks import blocks_in, blocks_of
from ...surgery.rebuilding import reshaped
from ..streaming import WeightStore, store_block, working_copy


@torch.no_grad()
def grown(model: Model, shape: ModelShape, store: WeightStore, trainable: bool = True) -> Model:
    """`model` with the units that `shape` has, which has as many layers, and nowhere fewer units."""
    before = ModelShape.of(model.config)
    after = before
    for kind in shape.kinds:
        after = after.with_counts(kind, shape.counts(kind))
    if after == before:
        return model
    _grow_blocks(model, after, store, trainable)
    result = reshaped(model, after, store.tensors)

    # A block that was not there has started afresh, and must add nothing yet.
    for old, blocks in zip(before.layers, blocks_of(result), strict=True):
        for kind, block in blocks.items():
            if old.counts[kind] == 0:
                silenced = block.last_module if trainable else getattr(block.layer, block.spec.name)
                for parameter in silenced.parameters():
                    parameter.zero_()
    return result


def grow_layers(model: Model, widths: list[int], store: WeightStore, trainable: bool = True) -> None:
    """Put the weights of each MLP that is to be wider into `store`."""
    _grow_blocks(model, ModelShape.of(model.config).with_counts(Kind.MLP, widths), store, trainable)


def _grow_blocks(model: Model, shape: ModelShape, store: WeightStore, trainable: bool) -> None:
    before = ModelShape.of(model.config)
    for index, (old, new) in enumerate(zip(before.layers, shape.layers, strict=True)):
        growing = [kind for kind, count in old.counts.items() if 0 < count < new.counts[kind]]
        if not growing:
            continue
        layer = working_copy(model.base_model.decoder_layers[index], Compute(CPU))
        blocks = blocks_in(layer, model.config.family, old)
        for kind in growing:
            for part in blocks[kind].parts:
                part.grow(new.counts[kind], trainable)
            blocks[kind].write_back()
            store_block(model, index, layer, blocks[kind].spec.name, store)
