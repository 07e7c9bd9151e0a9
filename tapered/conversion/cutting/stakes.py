"""What is at stake in each neuron: how much the predictions hang on it, at the tokens where it fires.

A fit judges every error by one metric, an average over all tokens. But a neuron that holds a rare fact fires exactly
when its direction matters, and so is worth far more than that average says. Healing does not bring such facts back.
"""

from collections.abc import Collection

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...aliases import Model
from ...progress import progress
from ...surgery.neurons import Neurons
from ..head import Head
from ..probe import probe_of_predictions
from ..streaming import LayerStream, require_finite, working_copy

_PRIOR_SHARE = 0.01  # of the median neuron's harm. For a neuron far below it, the text proves nothing either way


def stakes_of(activations: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """From a probe's gradient at the activations `(..., neurons)`. The stakes of several batches add up."""
    return (activations.float() * gradient.float()).square().flatten(0, -2).sum(0)


def cost_factors(stakes: torch.Tensor, gram: torch.Tensor, outgoing: torch.Tensor) -> torch.Tensor:
    """For each column, its neuron's stake over what the metric predicts, so that a usual neuron has about 1.

    `gram` is not damped yet, and `outgoing` is in the metric.
    """
    width = len(stakes)
    predicted = (gram.diagonal() * outgoing.square().sum(0))[:width]
    found, predicted = (each / each.median().clamp(min=1e-30) for each in (stakes.to(gram), predicted))
    factors = (found + _PRIOR_SHARE) / (predicted + _PRIOR_SHARE)
    return nn.functional.pad(factors.nan_to_num(1.0, 1.0), (0, len(gram) - width), value=1.0)


def streamed_stakes(
    model: Model, stream: LayerStream, indices: Collection[int], final_norm: nn.Module, head: Head
) -> tuple[dict[int, torch.Tensor], torch.Tensor]:
    """The stakes in the MLPs of these layers, and the model's last states, normed, as `(tokens, hidden)`.

    Each batch goes from the stream's depth to the head and back, with one layer on the device at a time. The stream
    does not move. A mixture's experts get no stakes, since each sees too few tokens.
    """
    layers = model.base_model.decoder_layers
    spec = model.config.family.mlp
    compute = stream.compute
    watched = {index for index in indices if not spec.has_experts(layers[index])}
    stakes: dict[int, torch.Tensor] = {}

    def run(index: int, state: torch.Tensor) -> torch.Tensor:
        def watch(module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            activations = args[0].detach()

            def add(gradient: torch.Tensor) -> None:
                stakes[index] = stakes.get(index, 0) + stakes_of(activations, gradient).cpu()

            if args[0].requires_grad:  # it does once the backward pass runs the layer again
                args[0].register_hook(add)

        layer = working_copy(layers[index], compute)
        if index in watched:
            Neurons(layer, spec).output.register_forward_pre_hook(watch)
        return require_finite(stream.call(layer, state, index), index).cpu()

    predictions = []
    for batch in progress("Weighing neurons", range(len(stream.states)), unit="batch"):
        state, depth_pass = stream.copy_of_batch(batch)
        with torch.set_grad_enabled(bool(watched)):
            state.requires_grad_()
            for index in range(stream.depth, len(layers)):
                # The reentrant form keeps nothing of a layer but its input.
                output = checkpoint(run, index, state, use_reentrant=True) if watched else run(index, state)
                state = depth_pass.advance(index + 1, output)
            normed = final_norm(state.to(compute.device)).flatten(0, 1)
            if watched:
                probe_of_predictions(normed, head.logits).backward()
        predictions.append(normed.detach().to("cpu", compute.dtype))
    return stakes, torch.cat(predictions)
