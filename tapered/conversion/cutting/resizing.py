"""Gives every layer its new width, fitting each on what the layers already cut pass to it."""

import copy
import warnings
from pathlib import Path

import torch

from ...aliases import Config, Model
from ...devices import CPU, Compute
from ...errors import TaperedError
from ...progress import progress
from ...surgery.neurons import has_experts, neurons_of
from ...surgery.rebuilding import rebuild
from ..calibration import Text
from ..head import Head
from ..streaming import LayerStream, WeightStore, working_copy
from .last_layer import match_predictions
from .shrinking import error_metric, shrink


@torch.no_grad()
def resize(source: Model, target: Config, text: Text, compute: Compute, work: Path | None) -> Model:
    """`source` at the widths of `target`. With a `work` folder, the changed weights wait on disk."""
    store = WeightStore(work)
    if cut := [old for old, new in zip(source.config.widths, target.widths, strict=True) if new < old]:
        windows = text.calibration()
        if windows.numel() < 2 * max(cut):
            warnings.warn(
                f"{windows.numel():,} calibration tokens are few for {max(cut):,} neurons. "
                "More text, or a larger --samples, would give a better model.",
                stacklevel=1,
            )
        shrink_layers(source, target.widths, windows, compute, store)
    torch.manual_seed(text.options.seed)
    grow_layers(source, target.widths, store)
    return rebuild(source, copy.deepcopy(target), store.tensors)


def final_norm_of(model: Model, compute: Compute) -> torch.nn.Module:
    return working_copy(getattr(model.base_model, model.config.family.final_norm), compute)


def run_through(model: Model, stream: LayerStream, stop: int, title: str) -> None:
    """Move the stream through the model's own layers, up to depth `stop`."""
    layers = list(model.base_model.decoder_layers)[stream.depth : stop]
    for layer in progress(title, layers, unit="layer") if layers else ():
        stream.advance(working_copy(layer, stream.compute))


def store_mlp(model: Model, index: int, layer: torch.nn.Module, store: WeightStore) -> None:
    """Round a working layer's MLP to the model's dtype, so that later fits see what is saved, and store it."""
    family = model.config.family
    prefix = f"{model.base_model_prefix}.{family.layers}.{index}.{family.mlp.name}."
    weights = getattr(layer, family.mlp.name).state_dict(prefix=prefix)
    saved = getattr(model.base_model.decoder_layers[index], family.mlp.name).state_dict(prefix=prefix)
    rounded = {name: weight.to(saved[name].dtype) for name, weight in weights.items()}  # a router's bias may be float32
    for name, weight in rounded.items():
        if not weight.isfinite().all():
            raise TaperedError(f"{name} is not finite in {model.dtype}. Check the source, or save it in bfloat16.")
        weights[name].copy_(weight)
    store.add(rounded)


def grow_layers(model: Model, widths: list[int], store: WeightStore, trainable: bool = True) -> None:
    for index, (old, new) in enumerate(zip(model.config.widths, widths, strict=True)):
        if new > old:
            layer = working_copy(model.base_model.decoder_layers[index], Compute(CPU))
            for neurons in neurons_of(layer, model.config.family.mlp):
                neurons.grow(new, trainable)
            store_mlp(model, index, layer, store)


def shrink_layers(model: Model, widths: list[int], windows: torch.Tensor, compute: Compute, store: WeightStore) -> None:
    layers, spec = model.base_model.decoder_layers, model.config.family.mlp
    cut = [index for index, (old, new) in enumerate(zip(model.config.widths, widths, strict=True)) if new < old]
    final_norm = final_norm_of(model, compute)

    stream = LayerStream(model, windows, compute)
    run_through(model, stream, cut[0], "Running the layers before the first cut")
    source = stream.fork()
    run_through(model, source, len(layers), "Running the rest of the source")
    predictions = source.normed(final_norm)
    del source
    metric = error_metric(Head(model, compute), final_norm, predictions)

    for index in progress("Shrinking", range(cut[0], cut[-1] + 1), unit="layer"):
        layer = working_copy(layers[index], compute)
        if index in cut:
            shrink(stream, layer, spec, metric, widths[index])
            if index == len(layers) - 1 and not spec.reads_neighbours and not has_experts(layer, spec):
                match_predictions(stream, layer, model.config, final_norm, Head(model, compute), predictions)
            store_mlp(model, index, layer, store)
        if index < cut[-1]:
            stream.advance(layer)
