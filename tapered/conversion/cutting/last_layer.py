"""Tunes the last layer's MLP on the real loss, which there costs only one MLP and the head."""

import torch
from torch import nn

from ...aliases import Config
from ...surgery.neurons import Neurons
from ..head import Head
from ..streaming import LayerStream
from ..tuning import token_batches, tune
from .shrinking import relative_rates

_BATCH_TOKENS = 256


def match_predictions(
    stream: LayerStream, layer: nn.Module, config: Config, final_norm: nn.Module, head: Head, source: torch.Tensor
) -> None:
    """Lower the divergence from the source's normed states `source`. It makes up for part of every earlier cut too.

    The stream ends past the layer, on its untuned output.
    """
    spec = config.family.mlp
    compute = stream.compute
    neurons = Neurons(layer, spec)
    output_norm = nn.Identity() if spec.output_norm is None else getattr(layer, spec.output_norm)
    gain = getattr(config, "residual_multiplier", 1.0) * stream.direct_weight()

    def update(inputs: torch.Tensor) -> torch.Tensor:
        with compute.autocast():
            return gain * output_norm(neurons.mlp(inputs.to(compute.device))).float()

    # The last state is the MLP's update plus a rest that tuning cannot change, so tokens can be taken in any order.
    seen: list[torch.Tensor] = []
    with neurons.mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].cpu())):
        stream.advance(layer)
    rest = torch.cat([state - update(x).cpu() for state, x in zip(stream.states, seen, strict=True)]).flatten(0, 1)
    inputs = torch.cat(seen).flatten(0, 1)
    seen.clear()

    def normed(rows: torch.Tensor | slice) -> torch.Tensor:
        return final_norm(rest[rows].to(compute.device) + update(inputs[rows]))

    def surrogate(rows: torch.Tensor) -> torch.Tensor:
        state = normed(rows)
        return (state * (head.mean_embedding(state.detach()) - head.mean_embedding(source[rows]))).sum() / len(rows)

    batches, held_back = token_batches(len(inputs), _BATCH_TOKENS)
    tune(relative_rates(neurons), batches, surrogate, lambda: head.divergence(normed(held_back), source[held_back]))
