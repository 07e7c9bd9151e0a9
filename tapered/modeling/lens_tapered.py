"""The exit lens: a linear map for each early exit, between the final norm and the head."""

import torch
from torch import nn


class ExitLens(nn.Module):
    """Offsets from the identity, as in DWA. With no bias and after the norm, a map folds exactly into a stock head."""

    def __init__(self, layers: int, hidden_size: int) -> None:
        super().__init__()
        self.offsets = nn.Parameter(torch.zeros(layers - 1, hidden_size, hidden_size))

    def forward(self, normed_state: torch.Tensor, depth: int) -> torch.Tensor:
        """Map the normed state of the exit at `depth` to what the head expects."""
        if depth > len(self.offsets):
            # Full depth has no map. An empty sum keeps the lens in the graph, where DDP expects it at every step.
            return normed_state + self.offsets[:0].sum()
        return normed_state + nn.functional.linear(normed_state, self.offsets[depth - 1])
