"""Next-token loss at any set of depths, from one pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from ..aliases import Model
from ..data.examples import IGNORED
from ..families.configs import is_tapered
from .prefix import Prefix, inputs_after

_LOGIT_ROWS = 1024  # logits are large


@torch.no_grad()
def exit_losses(
    model: Model, batches: Iterable[torch.Tensor], depths: Sequence[int], device: torch.device | None = None
) -> dict[int, float]:
    """The mean loss in nats of each exit in `depths`, over batches of token ids `(batch, tokens)`."""
    totals = dict.fromkeys(depths, 0.0)
    count = 0
    for batch in batches:
        batch = batch.to(device or model.device)
        for depth, (loss, _) in score_labels(model, batch, batch, depths).items():
            totals[depth] += loss
        count += batch[:, 1:].numel()
    return {depth: total / count for depth, total in totals.items()}


def score_labels(
    model: Model,
    ids: torch.Tensor,
    labels: torch.Tensor,
    depths: Sequence[int],
    prefix: Prefix | None = None,
) -> dict[int, tuple[float, torch.Tensor]]:
    """For each exit, the summed loss of the labels that are not ignored, and the likeliest token in place of each.

    `prefix` comes before every row of `ids`.
    """
    scored = labels[:, 1:] != IGNORED
    targets = labels[:, 1:][scored]
    has_exits = is_tapered(model.config)
    if has_exits:
        depth_pass = model.base_model.new_pass(max(depths), keep=depths)
        with inputs_after(prefix, ids) as inputs:
            model.base_model(**inputs, depth_pass=depth_pass)
        outputs = depth_pass.states
    else:
        outputs = {max(depths): model(ids, use_cache=False).logits}

    scores = {}
    for depth in depths:
        kept = outputs[depth][:, :-1][scored.to(outputs[depth].device)]
        loss = 0.0
        likeliest = []
        for rows, wanted in zip(kept.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
            logits = model.exit_logits(rows, depth) if has_exits else rows
            logits = logits.to(wanted.device, torch.float32)
            loss += nn.functional.cross_entropy(logits, wanted, reduction="sum").item()
            likeliest.append(logits.argmax(-1))
        scores[depth] = (loss, torch.cat(likeliest))
    return scores


def perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()


def aulb(losses: Sequence[float]) -> float:
    """Area under the loss-budget curve: the trapezoid mean of the losses at depths 1 to L."""
    if len(losses) == 1:
        return losses[0]
    return (sum(losses) - (losses[0] + losses[-1]) / 2) / (len(losses) - 1)
