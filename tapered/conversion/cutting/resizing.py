"""Narrows MLPs a layer at a time, fitting each on what the layers already cut pass to it."""

import torch

from ...aliases import Model
from ...devices import Compute
from ...progress import progress
from ..head import Head
from ..streaming import LayerStream, WeightStore, store_block, working_copy
from .last_layer import match_predictions
from .shrinking import error_metric, shrink
from .stakes import streamed_stakes


def final_norm_of(model: Model, compute: Compute) -> torch.nn.Module:
    """A working copy of the model's final norm."""
    return working_copy(getattr(model.base_model, model.config.family.final_norm), compute)


def run_through(model: Model, stream: LayerStream, stop: int, title: str) -> None:
    """Move the stream through the model's own layers, up to depth `stop`."""
    layers = list(model.base_model.decoder_layers)[stream.depth : stop]
    if not layers:
        return
    for layer in progress(title, layers, unit="layer"):
        stream.advance(working_copy(layer, stream.compute))


def store_mlp(model: Model, index: int, layer: torch.nn.Module, store: WeightStore) -> None:
    """Store the MLP of a working layer, in the model's dtype."""
    store_block(model, index, layer, model.config.family.mlp.name, store)


def shrink_layers(model: Model, widths: list[int], windows: torch.Tensor, compute: Compute, store: WeightStore) -> None:
    """Put the weights of each MLP that is to be narrower into `store`."""
    layers = model.base_model.decoder_layers
    spec = model.config.family.mlp
    cut = [index for index, (old, new) in enumerate(zip(model.config.widths, widths, strict=True)) if new < old]
    final_norm = final_norm_of(model, compute)

    stream = LayerStream(model, windows, compute)
    run_through(model, stream, cut[0], "Running the layers before the first cut")
    head = Head(model, compute)
    stakes, predictions = streamed_stakes(model, stream, cut, final_norm, head)
    metric = error_metric(head, final_norm, predictions)
    del head  # it leaves the device to the layers

    for index in progress("Shrinking", range(cut[0], cut[-1] + 1), unit="layer"):
        layer = working_copy(layers[index], compute)
        if index in cut:
            shrink(stream, layer, spec, metric, widths[index], stakes.get(index))
            if index == len(layers) - 1 and not spec.reads_neighbours and not spec.has_experts(layer):
                match_predictions(stream, layer, model.config, final_norm, Head(model, compute), predictions)
            store_mlp(model, index, layer, store)
        if index < cut[-1]:
            stream.advance(layer)
