"""Shrinks one layer's MLP: select, refit, then tune what is left."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ...devices import Compute
from ...surgery.neurons import Experts, Mlp, Neurons, has_experts, neurons_of
from ..head import Head, matrix_power, norm_gain
from ..streaming import LayerStream
from ..tuning import token_batches, tune
from . import surgeon
from .routing import expert_tokens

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
    neurons, compute = Neurons(layer, spec), stream.compute
    columns, tokens = neurons.outgoing().shape[1], sum(state.shape[:2].numel() for state in stream.states)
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
            rows = slice(start, start := start + len(weights))
            seen.inputs[rows], seen.weights[rows] = given[neurons.mlp], weights
    return seen


def observed_parts(
    stream: LayerStream, layer: nn.Module, spec: Mlp, metric: torch.Tensor
) -> Iterator[tuple[Neurons, Observation]]:
    """The next layer's MLP, or each of its routed experts, with what it saw. Read it to the end, as `neurons_of`."""
    if not has_experts(layer, spec):
        yield Neurons(layer, spec), observe(stream, layer, spec, metric)
        return
    compute, given = stream.compute, list[list[torch.Tensor]]()
    with Experts(layer, spec).stacked.register_forward_pre_hook(lambda _, args: given.append([x.cpu() for x in args])):
        sizes = torch.cat([_token_weights(stream.call(layer, state)).cpu() for state in stream.states])
    inputs, chosen, gates = map(torch.cat, zip(*given, strict=True))
    given.clear()
    for index, neurons in enumerate(neurons_of(layer, spec)):
        rows, weights = expert_tokens(chosen, gates, index, neurons.width)
        order = torch.randperm(len(rows))  # tuning holds the last ones back
        seen, weights = inputs[rows[order]].float(), (weights * sizes[rows])[order]
        active = neurons.mlp.activations(seen.to(compute.device)) * weights.to(compute.device)
        yield neurons, Observation(seen, weights, active.T @ active, _output_metric(layer, spec, metric))


def _token_weights(output: torch.Tensor) -> torch.Tensor:
    """Norms make an error count relative to the state's size. This also keeps the few tokens with enormous
    activations from ruling the fit."""
    return 1 / output.flatten(0, 1).norm(dim=-1, keepdim=True).clamp(min=1e-6)


def _output_metric(layer: nn.Module, spec: Mlp, metric: torch.Tensor) -> torch.Tensor:
    return metric if spec.output_norm is None else metric * norm_gain(getattr(layer, spec.output_norm), metric)


def rank(neurons: Neurons, seen: Observation, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Damp the Gram matrix, and return the `count` cheapest neurons in order, with their costs."""
    inverse = surgeon.damp(seen.gram, len(seen.inputs))
    return surgeon.removal_order(inverse, seen.metric @ neurons.outgoing(), neurons.width, count)


def remove(neurons: Neurons, seen: Observation, gone: torch.Tensor) -> None:
    kept, outgoing = surgeon.refit(seen.gram, neurons.outgoing(), gone)
    neurons.keep(kept[kept < neurons.width], outgoing)


def shrink(stream: LayerStream, layer: nn.Module, spec: Mlp, metric: torch.Tensor, width: int) -> None:
    """Cut the stream's next layer to `width` neurons, in place."""
    for neurons, seen in observed_parts(stream, layer, spec, metric):
        _shrink_part(neurons, seen, width, stream.compute)


def _shrink_part(neurons: Neurons, seen: Observation, width: int, compute: Compute) -> None:
    original = copy.deepcopy(neurons.mlp)
    remove(neurons, seen, rank(neurons, seen, neurons.width - width)[0])
    del seen.gram
    if neurons.spec.reads_neighbours:  # tuning takes tokens out of their order
        return

    def error(rows: torch.Tensor | slice) -> torch.Tensor:
        inputs, weights = seen.inputs[rows].to(compute.device), seen.weights[rows].to(compute.device)
        with compute.autocast():
            difference = (neurons.mlp(inputs).float() - original(inputs).float()) * weights
            return (difference @ seen.metric.T).float().square().sum(-1).mean()

    batches, held_back = token_batches(len(seen.inputs), _BATCH_TOKENS)
    tune(relative_rates(neurons), batches, error, lambda: error(held_back).item())


def relative_rates(neurons: Neurons) -> dict[nn.Parameter, float]:
    projections = (*neurons.inputs, neurons.output)
    return {p: _RELATIVE_RATE * p.square().mean().sqrt().item() for module in projections for p in module.parameters()}
