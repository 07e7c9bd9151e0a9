"""Where a decoder layer keeps its parts."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Mlp:
    """Where a layer keeps its MLP, and which projections lead into and out of the neurons."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    name: str = "mlp"
    transposed: bool = False  # Conv1D stores (in, out), where Linear stores (out, in)
    reads_neighbours: bool = False  # it mixes in the token before, or is otherwise more than a map of each token
    output_norm: str | None = None  # the layer's norm between the MLP and the residual stream


def has_experts(layer: nn.Module, spec: Mlp) -> bool:
    return hasattr(getattr(layer, spec.name), "experts")
