"""One cut of every MLP, by what each neuron is worth to the answers.

The harm of an error e in an MLP's output is about the sum over tokens of (g . e)^2, where g is a random gradient whose
covariance is the loss's curvature. Splitting g into its size and its direction gives a weight for each token and one
metric for all, which is the form that Optimal Brain Surgeon solves exactly. The costs of all layers are then in one
unit, and compare directly.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ...aliases import Model
from ...data.examples import IGNORED, Batch, Examples
from ...devices import Compute
from ...progress import progress
from ...surgery.neurons import Experts, Neurons, has_experts, neurons_of
from ..head import matrix_power
from ..healing.matching import STATE_WEIGHT, informed_positions, matched_depths, states_at
from ..streaming import BATCH_TOKENS
from . import surgeon
from .routing import expert_tokens

_TEMPERATURE = 2.0  # a tuned model is so sure of its training rows that most tokens would seem to need nothing
_HEAVIEST_TOKENS = 0.9  # the quantile at which tokens' weights are capped, or a handful would decide the fit
_METRIC_FLOOR = 0.02

ChooseWidths = Callable[[list[torch.Tensor]], list[int]]


@dataclass
class _Statistics:
    gram: torch.Tensor  # of the activations, each token weighted by the size of its gradient
    directions: torch.Tensor  # the covariance of the gradients, at any scale
    tokens: int = 0

    @classmethod
    def empty(cls, hidden: int, columns: int) -> "_Statistics":
        return cls(torch.zeros(columns, columns), torch.zeros(hidden, hidden))

    def rank(self, neurons: Neurons, compute: Compute) -> tuple[torch.Tensor, torch.Tensor]:
        gram, directions = self.gram.to(compute.device), self.directions.to(compute.device)
        inverse = surgeon.damp(gram, self.tokens)
        metric = matrix_power(directions / directions.trace().clamp(min=1e-30), 0.5, _METRIC_FLOOR)
        self.gram = gram.cpu()
        return surgeon.removal_order(inverse, metric @ neurons.outgoing(), neurons.width, neurons.width)

    def add(self, active: torch.Tensor, gradient: torch.Tensor) -> None:
        active = nn.functional.pad(active.float(), (0, len(self.gram) - active.shape[1]), value=1.0)  # the bias
        size = gradient.norm(dim=-1, keepdim=True).clamp(min=1e-15)
        capped = size.clamp(max=size.quantile(_HEAVIEST_TOKENS))
        weight = capped * (size.norm() / capped.norm())
        active, gradient = active * weight, gradient * (weight / size)
        self.tokens += len(active)
        self.gram += (active.T @ active).cpu()
        self.directions += (gradient.T @ gradient).cpu()


def cut(model: Model, rows: Examples, choose: ChooseWidths, compute: Compute) -> None:
    """Resize a float32 model in place. `choose` gets each layer's costs, in the order of removal, and gives widths."""
    model.eval().requires_grad_(False)
    layers, spec = model.base_model.decoder_layers, model.config.family.mlp
    parts = [list(neurons_of(layer, spec)) for layer in layers]  # one for a dense layer, or else its experts
    seen = [[_Statistics.empty(*neurons.outgoing().shape) for neurons in own] for own in parts]
    for group in progress("Weighing neurons", rows.batches(BATCH_TOKENS), unit="batch", leave=False):
        batch = {name: x.to(compute.device) for name, x in rows.batch(group).items()}
        _observe(model, parts, seen, batch, compute, len(group) / len(rows))

    ranked = [
        [stats.rank(neurons, compute) for neurons, stats in zip(own, own_seen, strict=True)]
        for own, own_seen in zip(progress("Ranking neurons", parts, unit="layer", leave=False), seen, strict=True)
    ]
    model.config.intermediate_size = widths = choose(
        [torch.stack([costs for _, costs in own]).sum(0).cpu() for own in ranked]
    )
    for layer, own_seen, own_ranks, width in zip(layers, seen, ranked, widths, strict=True):
        for neurons, stats, (order, _) in zip(neurons_of(layer, spec), own_seen, own_ranks, strict=True):
            if width < neurons.width:
                kept, outgoing = surgeon.refit(stats.gram.to(compute.device), neurons.outgoing(), order[:-width])
                neurons.keep(kept[kept < neurons.width], outgoing)
            elif width > neurons.width:
                neurons.grow(width)


def _observe(
    model: Model,
    parts: list[list[Neurons]],
    seen: list[list[_Statistics]],
    batch: Batch,
    compute: Compute,
    share: float,
) -> None:
    """`share` is this batch's of all the rows."""
    ids, scored, spec = batch["input_ids"][:, :-1], batch["labels"][:, 1:] != IGNORED, model.config.family.mlp
    informed, inputs, outputs = informed_positions(scored), [], []

    def note(_: nn.Module, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        inputs.append([given.detach().flatten(0, -2)[informed.flatten()] for given in args])
        outputs.append(output.requires_grad_())

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer, own in zip(model.base_model.decoder_layers, parts, strict=True):
            last = Experts(layer, spec).stacked if has_experts(layer, spec) else own[0].output
            hooks.enter_context(last.register_forward_hook(note))
        full = model.config.num_hidden_layers
        with compute.autocast():
            hidden = model.base_model(ids, exit_depth=full, use_cache=False, output_hidden_states=True).hidden_states
            logits = model.head_logits(hidden[-1][scored]).float()
        states = states_at(hidden, matched_depths(full), informed)
        gradients = torch.autograd.grad(_probe(logits, states), outputs)
    for own, own_seen, (given, *routing), gradient in zip(parts, seen, inputs, gradients, strict=True):
        gradient = gradient.flatten(0, -2)[informed.flatten()].float()
        if not routing:
            own_seen[0].add(given, gradient)
            continue
        for index, (neurons, stats) in enumerate(zip(own, own_seen, strict=True)):
            rows, weights = expert_tokens(routing[0], routing[1], index, max(1, share * neurons.width))
            stats.add(neurons.mlp.activations(given[rows].float()), gradient[rows] * weights)


def _probe(logits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """A random sum, whose gradient's covariance is the Gauss-Newton curvature of the two terms that healing lowers."""
    chances = (logits.detach() / _TEMPERATURE).softmax(-1)
    noise = chances.sqrt() * (2 * torch.randint(2, logits.shape, dtype=torch.int8) - 1).to(logits)
    noise -= chances * noise.sum(-1, keepdim=True)
    share = 2 * STATE_WEIGHT * len(logits) / states.shape[:2].numel()
    relative = states / states.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6)
    return (noise * logits).sum() + share**0.5 * (relative * torch.randn(states.shape).to(states)).sum()
