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
from ..head import matrix_power
from ..healing.matching import STATE_WEIGHT, informed_positions, matched_depths, states_at
from ..streaming import BATCH_TOKENS
from . import surgeon
from .neurons import Neurons

_TEMPERATURE = 2.0  # a tuned model is so sure of its training rows that most tokens would seem to need nothing
_HEAVIEST_TOKENS = 0.9  # the quantile at which tokens' weights are capped, or a handful would decide the fit
_METRIC_FLOOR = 0.02

ChooseWidths = Callable[[list[torch.Tensor]], list[int]]


@dataclass
class _Statistics:
    gram: torch.Tensor  # of the activations, each token weighted by the size of its gradient
    directions: torch.Tensor  # the covariance of the gradients, at any scale

    def add(self, active: torch.Tensor, gradient: torch.Tensor) -> None:
        active = nn.functional.pad(active.float(), (0, len(self.gram) - active.shape[1]), value=1.0)  # the bias
        size = gradient.norm(dim=-1, keepdim=True).clamp(min=1e-15)
        capped = size.clamp(max=size.quantile(_HEAVIEST_TOKENS))
        weight = capped * (size.norm() / capped.norm())
        active, gradient = active * weight, gradient * (weight / size)
        self.gram += (active.T @ active).cpu()
        self.directions += (gradient.T @ gradient).cpu()


def cut(model: Model, rows: Examples, choose: ChooseWidths, compute: Compute) -> None:
    """Resize a float32 model in place. `choose` gets each layer's costs, in the order of removal, and gives widths."""
    model.eval().requires_grad_(False)
    layers = [Neurons(layer, model.config.family.mlp) for layer in model.base_model.decoder_layers]
    shapes = [layer.outgoing().shape for layer in layers]
    seen = [_Statistics(torch.zeros(columns, columns), torch.zeros(hidden, hidden)) for hidden, columns in shapes]
    for group in progress("Weighing neurons", rows.batches(BATCH_TOKENS), unit="batch", leave=False):
        _observe(model, layers, seen, {name: x.to(compute.device) for name, x in rows.batch(group).items()}, compute)

    ranked = []
    for layer, stats in zip(progress("Ranking neurons", layers, unit="layer", leave=False), seen, strict=True):
        gram, directions = stats.gram.to(compute.device), stats.directions.to(compute.device)
        inverse = surgeon.damp(gram, rows.token_count)
        metric = matrix_power(directions / directions.trace().clamp(min=1e-30), 0.5, _METRIC_FLOOR)
        ranked.append(surgeon.removal_order(inverse, metric @ layer.outgoing(), layer.width, layer.width))
        stats.gram = gram.cpu()

    model.config.intermediate_size = widths = choose([costs.cpu() for _, costs in ranked])
    for layer, stats, (order, _), width in zip(layers, seen, ranked, widths, strict=True):
        if width < layer.width:
            kept, outgoing = surgeon.refit(stats.gram.to(compute.device), layer.outgoing(), order[:-width])
            layer.keep(kept[kept < layer.width], outgoing)
        elif width > layer.width:
            layer.grow(width)


def _observe(model: Model, layers: list[Neurons], seen: list[_Statistics], batch: Batch, compute: Compute) -> None:
    ids, scored = batch["input_ids"][:, :-1], batch["labels"][:, 1:] != IGNORED
    informed, inputs, outputs = informed_positions(scored), [], []

    def note(_: nn.Module, args: tuple[torch.Tensor], output: torch.Tensor) -> None:
        inputs.append(args[0].detach())
        outputs.append(output.requires_grad_())

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.output.register_forward_hook(note))
        full = model.config.num_hidden_layers
        with compute.autocast():
            hidden = model.base_model(ids, exit_depth=full, use_cache=False, output_hidden_states=True).hidden_states
            logits = model.head_logits(hidden[-1][scored]).float()
        states = states_at(hidden, matched_depths(full), informed)
        gradients = torch.autograd.grad(_probe(logits, states), outputs)
    for stats, active, gradient in zip(seen, inputs, gradients, strict=True):
        stats.add(active[informed], gradient[informed].float())


def _probe(logits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """A random sum, whose gradient's covariance is the Gauss-Newton curvature of the two terms that healing lowers."""
    chances = (logits.detach() / _TEMPERATURE).softmax(-1)
    noise = chances.sqrt() * (2 * torch.randint(2, logits.shape, dtype=torch.int8) - 1).to(logits)
    noise -= chances * noise.sum(-1, keepdim=True)
    share = 2 * STATE_WEIGHT * len(logits) / states.shape[:2].numel()
    relative = states / states.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6)
    return (noise * logits).sum() + share**0.5 * (relative * torch.randn(states.shape).to(states)).sum()
