"""2SSP (Sandri et al. 2025, arXiv 2501.17771): narrow every MLP alike by activation size, then drop attention."""

import functools
from typing import Any

import torch

from tapered.data import Examples
from tapered.surgery.neurons import Neurons

_ALPHA = 1.5  # the paper's balance between the two stages
_ATTENTION_ROWS = 56  # about the 2,048 tokens on which it ranks attention


@torch.no_grad()
def prune(model: Any, rows: Examples, size: float) -> int:
    """Prune a Llama in place, and return the parameters that remain.

    A dropped attention block stays in the model as zeros, which get no gradient.
    """
    layers = list(model.base_model.decoder_layers)
    attention, mlp = (sum(p.numel() for p in part.parameters()) for part in (layers[0].self_attn, layers[0].mlp))
    surplus = (1 - size) * model.num_parameters()
    dropped = round(len(layers) * (surplus / (len(layers) * (attention + mlp))) ** (mlp / (_ALPHA * attention)))
    width = int(model.config.widths[0] * (1 - (surplus - dropped * attention) / (len(layers) * mlp)))
    _narrow(model, rows, width)

    sample = rows.spread(_ATTENTION_ROWS)
    batch = {name: part.to(model.device) for name, part in sample.batch(range(len(sample))).items()}

    def loss_without(layer: Any) -> float:
        with layer.self_attn.o_proj.register_forward_hook(lambda _, __, output: torch.zeros_like(output)):
            return model(**batch, use_cache=False).loss.item()

    for _ in range(dropped):
        layers.remove(cheapest := min(layers, key=loss_without))
        for parameter in cheapest.self_attn.parameters():
            parameter.zero_()
    return model.num_parameters() - dropped * attention


def _narrow(model: Any, rows: Examples, width: int) -> None:
    """A neuron's score is the norm of its activations over a row's tokens, averaged over the rows."""
    mlps = [Neurons(layer, model.config.family.mlp) for layer in model.base_model.decoder_layers]
    scores = [torch.zeros(neurons.width, device=model.device) for neurons in mlps]

    def add(score: torch.Tensor, _: Any, args: tuple[torch.Tensor]) -> None:
        score += args[0][0].norm(dim=0)

    hooks = [n.output.register_forward_pre_hook(functools.partial(add, s)) for n, s in zip(mlps, scores, strict=True)]
    for index in range(len(rows)):
        model.base_model(rows[index]["input_ids"][None].to(model.device), use_cache=False)
    for hook, neurons, score in zip(hooks, mlps, scores, strict=True):
        hook.remove()
        kept = score.topk(width).indices
        neurons.keep(kept, neurons.outgoing()[:, kept])
    model.config.intermediate_size = width
