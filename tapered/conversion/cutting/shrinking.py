"""Shrinks one layer's MLP: select, refit, then tune what is left."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ...devices import Compute
from ...modeling.family_tapered import Mlp
from ...surgery.blocks import mlp_block
from ...surgery.experts import Experts
from ...surgery.neurons import Neurons
from ...surgery.units import Block
from ..head import Head, matrix_power, norm_gain
from ..streaming import LayerStream
from ..tuning import token_batches, tune
from . import surgeon
from .routing import expert_tokens
from .stakes import cost_factors

_METRIC_FLOOR = 0.02  # later layers also read directions that the head ignores
_RELATIVE_RATE = 0.01  # Adam's step, as a share of a weight's typical size
_BATCH_TOKENS = 512


def error_metric(head: Head, final_norm: nn.Module, normed_states: torch.Tensor) -> torch.Tensor:
    """M, such that |M e|^2 is about the loss that an error e in the residual stream adds at the head."""
    curvature = head.curvature(normed_states)
    gain = norm_gain(final_norm, curvature)
    curvature = curvature * gain * gain[:, None]
    return matrix_power(curvature / curvature.diagonal().mean().clamp(min=1e-20), 0.5, _METRIC_FLOOR)


@dataclass
class Observation:
    """What an MLP saw of the calibration tokens."""

    inputs: torch.Tensor  # (tokens, hidden)
    weights: torch.Tensor  # (tokens, 1)
    gram: torch.Tensor  # of the weighted activations
    metric: torch.Tensor  # on the MLP's output


def observe(stream: LayerStream, layer: nn.Module, spec: Mlp, metric: torch.Tensor) -> Observation:
    """Run the stream's next layer, and gather its MLP's statistics."""
    neurons = Neurons(layer, spec)
    compute = stream.compute
    columns = neurons.outgoing().shape[1]
    tokens = sum(state.shape[:2].numel() for state in stream.states)
    seen = Observation(
        torch.empty(tokens, len(metric), dtype=compute.dtype),
        torch.empty(tokens, 1),
        torch.zeros(columns, columns, device=compute.device),
        _output_metric(layer, spec, metric),
    )
    given: dict[nn.Module, torch.Tensor] = {}

    def note(module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        given[module] = args[0].flatten(0, -2)

    start = 0
    with neurons.mlp.register_forward_pre_hook(note), neurons.output.register_forward_pre_hook(note):
        for state in stream.states:
            weights = _token_weights(stream.call(layer, state))
            active = nn.functional.pad(given[neurons.output], (0, columns - neurons.width), value=1.0)
            active = (active * weights).to(compute.dtype)
            seen.gram += active.T @ active
            rows = slice(start, start + len(weights))
            seen.inputs[rows] = given[neurons.mlp]
            seen.weights[rows] = weights
            start = rows.stop
    return seen


def observe_parts(stream: LayerStream, block: Block[Neurons], metric: torch.Tensor) -> Iterator[Observation]:
    """What each part of the next layer's MLP saw. They come one at a time, as a mixture may have hundreds."""
    layer = block.layer
    spec = block.spec
    assert isinstance(spec, Mlp)
    if not isinstance(block, Experts):
        yield observe(stream, layer, spec, metric)
        return

    calls: list[list[torch.Tensor]] = []
    with block.stacked.register_forward_pre_hook(lambda _, args: calls.append([given.cpu() for given in args])):
        token_weights = torch.cat([_token_weights(stream.call(layer, state)).cpu() for state in stream.states])
    inputs, chosen, gates = (torch.cat(pieces) for pieces in zip(*calls, strict=True))
    calls.clear()

    device = stream.compute.device
    for index, expert in enumerate(block.parts):
        rows, gate_weights = expert_tokens(chosen, gates, index, expert.width)
        order = torch.randperm(len(rows))  # tuning holds the last ones back
        routed = inputs[rows[order]].float()
        weights = (gate_weights * token_weights[rows])[order]
        active = expert.mlp.activations(routed.to(device)) * weights.to(device)
        yield Observation(routed, weights, active.T @ active, _output_metric(layer, spec, metric))


def _token_weights(output: torch.Tensor) -> torch.Tensor:
    """An error counts relative to the state's size, as norms make it. So no enormous activation rules the fit."""
    return 1 / output.flatten(0, 1).norm(dim=-1, keepdim=True).clamp(min=1e-6)


def _output_metric(layer: nn.Module, spec: Mlp, metric: torch.Tensor) -> torch.Tensor:
    return metric if spec.output_norm is None else metric * norm_gain(getattr(layer, spec.output_norm), metric)


def rank(
    neurons: Neurons, seen: Observation, count: int, stakes: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Damp the Gram matrix, and return the `count` cheapest neurons in order, with their costs."""
    outgoing = seen.metric @ neurons.outgoing()
    factors = None if stakes is None else cost_factors(stakes, seen.gram, outgoing)
    inverse = surgeon.damp(seen.gram, len(seen.inputs))
    return surgeon.removal_order(inverse, outgoing, neurons.width, count, factors)


def remove(neurons: Neurons, seen: Observation, gone: torch.Tensor) -> None:
    """Remove these neurons, and refit the others."""
    surgeon.remove_units(neurons, seen.gram, gone)


def shrink(
    stream: LayerStream,
    layer: nn.Module,
    spec: Mlp,
    metric: torch.Tensor,
    width: int,
    stakes: torch.Tensor | None = None,
) -> None:
    """Cut the stream's next layer to `width` neurons, in place."""
    block = mlp_block(layer, spec)
    for neurons, seen in zip(block.parts, observe_parts(stream, block, metric), strict=True):
        _shrink_part(neurons, seen, width, stakes, stream.compute)
    block.write_back()


def _shrink_part(
    neurons: Neurons, seen: Observation, width: int, stakes: torch.Tensor | None, compute: Compute
) -> None:
    original = copy.deepcopy(neurons.mlp)
    gone, _ = rank(neurons, seen, neurons.width - width, stakes)
    remove(neurons, seen, gone)
    del seen.gram
    if neurons.spec.reads_neighbours:  # tuning takes tokens out of their order
        return

    def error(rows: torch.Tensor | slice) -> torch.Tensor:
        inputs = seen.inputs[rows].to(compute.device)
        weights = seen.weights[rows].to(compute.device)
        with compute.autocast():
            difference = (neurons.mlp(inputs).float() - original(inputs).float()) * weights
            return (difference @ seen.metric.T).float().square().sum(-1).mean()

    batches, held_back = token_batches(len(seen.inputs), _BATCH_TOKENS)
    tune(relative_rates(neurons), batches, error, lambda: error(held_back).item())


def relative_rates(neurons: Neurons) -> dict[nn.Parameter, float]:
    """A learning rate for each of the MLP's weights, in proportion to its typical size."""
    rates = {}
    for projection in (*neurons.inputs, neurons.output):
        for parameter in projection.parameters():
            rates[parameter] = _RELATIVE_RATE * parameter.square().mean().sqrt().item()
    return rates
