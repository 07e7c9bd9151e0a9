"""The two published one-pass baselines: pruning by activation size (Minitron) and by FLAP's score."""

import functools
from typing import Any

import torch

from tapered.surgery.neurons import Neurons


@torch.no_grad()
def activation_moments(model: Any, windows: torch.Tensor) -> list[torch.Tensor]:
    """For each layer, every neuron's mean and mean square, as `(2, width)`."""
    moments = [torch.zeros(2, width, device=model.device) for width in model.config.widths]

    def add(total: torch.Tensor, _: Any, args: tuple[torch.Tensor, ...]) -> None:
        total += torch.stack([args[0].float().sum((0, 1)), args[0].float().square().sum((0, 1))]) / windows.numel()

    hooks = [
        n.output.register_forward_pre_hook(functools.partial(add, m))
        for n, m in zip(_mlps(model), moments, strict=True)
    ]
    for batch in windows.to(model.device).split(2):
        model(batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    return moments


def prune(model: Any, widths: list[int], moments: list[torch.Tensor], method: str) -> None:
    """Silence the removed neurons. FLAP holds each at its mean, which is its bias compensation."""
    for neurons, width, (mean, square) in zip(_mlps(model), widths, moments, strict=True):
        if width < neurons.width:
            reach = neurons.outgoing()[:, : neurons.width].square().sum(0)
            score, held = ((square - mean**2) * reach, mean) if method == "flap" else (square, 0)
            is_kept = score.argsort(descending=True).argsort() < width
            neurons.output.register_forward_pre_hook(lambda _, args, k=is_kept, h=held: args[0].where(k, h))


def _mlps(model: Any) -> list[Neurons]:
    return [Neurons(layer, model.config.family.mlp) for layer in model.base_model.decoder_layers]
