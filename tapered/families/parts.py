"""Where a decoder layer keeps its parts.

A block's `name` and its norms are attributes of the layer. Its projections are attributes of the block.
The defaults describe Llama.
"""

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
    output_norm: str | None = None  # the norm between the MLP and the residual stream
    norms: tuple[str, ...] = ("post_attention_layernorm",)  # all that serve the MLP alone, `output_norm` included


@dataclass(frozen=True)
class Attention:
    """Where a layer keeps its attention, and which projections lead into and out of the heads.

    `inputs` are the query, key and value projections, in that order, or one projection whose rows are in that order.
    """

    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    name: str = "self_attn"
    output_norm: str | None = None  # the norm between the attention and the residual stream
    norms: tuple[str, ...] = ("input_layernorm",)  # all that serve the attention alone, `output_norm` included

    @property
    def is_fused(self) -> bool:
        """Whether one projection makes the queries, the keys and the values."""
        return len(self.inputs) == 1


def has_experts(layer: nn.Module, spec: Mlp) -> bool:
    """Whether this layer routes its tokens to experts, where a dense one has a single MLP."""
    return hasattr(getattr(layer, spec.name), "experts")
