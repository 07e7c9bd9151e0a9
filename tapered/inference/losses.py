"""Next-token loss at any set of depths, from one pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ..aliases import Model

_LOGIT_ROWS = 1024  # logits are large


@torch.no_grad()
def exit_losses(
    model: Model, batches: Iterable[torch.Tensor], depths: Sequence[int], device: torch.device | None = None
) -> dict[int, float]:
    """The mean loss in nats of each exit in `depths`, over batches of token ids `(batch, tokens)`."""
    totals, count = dict.fromkeys(depths, 0.0), 0
    for batch in batches:
        batch = batch.to(device or model.device)
        depth_pass = model.base_model.new_pass(max(depths), keep=depths)
        model.base_model(batch, depth_pass=depth_pass, use_cache=False)
        for depth in depths:
            states, targets = depth_pass.states[depth][:, :-1].flatten(0, 1), batch[:, 1:].flatten()
            for rows, wanted in zip(states.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
                logits = model.exit_logits(rows, depth).float()
                totals[depth] += nn.functional.cross_entropy(logits, wanted, reduction="sum").item()
        count += batch[:, 1:].numel()
    return {depth: total / count for depth, total in totals.items()}


def perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()


def aulb(losses: Sequence[float]) -> float:
    """Area under the loss-budget curve: the trapezoid mean of the losses at depths 1 to L."""
    if len(losses) == 1:
        return losses[0]
    return (sum(losses) - (losses[0] + losses[-1]) / 2) / (len(losses) - 1)
