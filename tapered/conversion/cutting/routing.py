"""The tokens that an expert is cut on."""

import torch

_TOKENS_PER_NEURON = 2
_UNROUTED_SHARE = 0.3  # of a routed token's mean weight


def expert_tokens(
    chosen: torch.Tensor, gates: torch.Tensor, expert: int, width: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Their indices and weights `(tokens, 1)`, from the router's choices and gates, both `(tokens, chosen)`.

    An expert's error counts as much as its gate. One that saw few tokens gets others too, at a low weight: so it is cut
    as the MLP that it is, and not fitted to a handful of tokens or to none.
    """
    is_routed = (chosen == expert).any(-1)
    weights = (gates * (chosen == expert)).sum(-1).float()
    others = (~is_routed).nonzero()[:, 0]
    lacking = max(0, round(_TOKENS_PER_NEURON * width) - int(is_routed.sum()))
    others = others[torch.randperm(len(others))[:lacking]]
    weights[others] = _UNROUTED_SHARE * gates.float().abs().mean()
    rows = torch.cat([is_routed.nonzero()[:, 0], others])
    return rows, weights[rows, None]
