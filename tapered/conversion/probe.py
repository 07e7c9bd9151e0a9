"""Random sums, whose gradients show what the loss is sensitive to.

The covariance of each sum's gradient is the loss's curvature. So one backward pass gives every token, at every depth, a
gradient g such that an error e there adds about (g . e)^2 / 2 to the loss.
"""

from collections.abc import Callable

import torch

_ROWS = 256  # logits for this many tokens at a time


def probe_of_predictions(
    normed: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor], temperature: float = 1.0
) -> torch.Tensor:
    """For the cross-entropy of the logits that `head` gives for the states `(tokens, hidden)`."""
    directions = []
    for rows in normed.detach().split(_ROWS):
        logits = head(rows.requires_grad_())
        chances = (logits.detach() / temperature).softmax(-1)
        # To draw every sign would be slow, so rows are windows on one run of them. Its own sign then sets each apart.
        signs = _signs(sum(logits.shape) - 1).to(chances).unfold(0, logits.shape[1], 1)
        noise = chances.sqrt().mul_(signs)
        noise -= chances.mul_(noise.sum(-1, keepdim=True))
        (direction,) = torch.autograd.grad(logits, rows, noise.to(logits.dtype))
        directions.append(direction * _signs(len(rows), 1).to(direction))
    return (normed * torch.cat(directions)).sum()


def probe_of_states(by_depth: list[torch.Tensor], weight: float) -> torch.Tensor:
    """For `weight` times the states' mean relative squared error."""
    states = torch.stack(by_depth, dim=1).float()
    relative = states / states.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6)
    curvature = 2 * weight / states.shape[:2].numel()
    return curvature**0.5 * (relative * torch.randn(states.shape).to(states)).sum()


def _signs(*shape: int) -> torch.Tensor:
    return 2 * torch.randint(2, shape) - 1
