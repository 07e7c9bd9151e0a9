"""Removing whole layers, for a size that narrower MLPs alone cannot give."""

from collections.abc import Sequence

import torch

from ...aliases import Model
from ...configuration.sizes import with_layers
from ...inference.streaming import streamed
from ...progress import progress
from ...surgery.rebuilding import load_weights


@torch.no_grad()
def removal_order(model: Model, batches: Sequence[torch.Tensor], device: torch.device) -> list[int]:
    """The inner layers' indices, from the one that turns the residual stream least, as in ShortGPT."""
    body, layers = model.base_model, model.config.num_hidden_layers
    likeness = torch.zeros(layers)
    with streamed(model, device):
        for ids in progress("Ranking layers", batches, unit="batch", delay=2):
            depth_pass = body.new_pass(layers, keep=range(layers + 1))
            body(ids.to(device), depth_pass=depth_pass, use_cache=False)
            for index in range(layers):
                before, after = depth_pass.states[index], depth_pass.states[index + 1]
                likeness[index] += torch.cosine_similarity(before, after, dim=-1).sum().cpu()
    return (likeness[1:-1].argsort(descending=True, stable=True) + 1).tolist()


def keep_layers(model: Model, kept: Sequence[int]) -> Model:
    """A model of only the layers at these indices, which shares their storage."""
    if len(kept) == model.config.num_hidden_layers:
        return model
    prefix = f"{model.base_model_prefix}.{model.config.family.layers}."
    weights = {name: weight for name, weight in model.state_dict().items() if not name.startswith(prefix)}
    for new, old in enumerate(kept):
        weights |= model.base_model.decoder_layers[old].state_dict(prefix=f"{prefix}{new}.")
    return load_weights(type(model), with_layers(model.config, kept), weights, like=model)
