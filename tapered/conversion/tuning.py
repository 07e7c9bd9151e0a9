"""A short run of Adam that is kept only if it helps."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

Batch = TypeVar("Batch")
_WARMUP_STEPS = 5


def tune(
    rates: dict[nn.Parameter, float],
    batches: Sequence[Batch],
    loss: Callable[[Batch], torch.Tensor],
    held_back_error: Callable[[], float],
) -> None:
    """Take one step for each batch, at each parameter's own rate, and undo them all unless the error fell."""
    if not batches:
        return
    start = [parameter.clone() for parameter in rates]
    start_error = held_back_error()
    groups = [{"params": [parameter.requires_grad_()], "lr": rate} for parameter, rate in rates.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    for step, batch in enumerate(batches):
        for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
            group["lr"] = rate * min((step + 1) / _WARMUP_STEPS, 1 - step / len(batches))
        with torch.enable_grad():
            loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter in rates:
        parameter.requires_grad_(False)
    if not held_back_error() < start_error:  # NaN too
        for parameter, value in zip(rates, start, strict=True):
            parameter.copy_(value)


def token_batches(tokens: int, size: int) -> tuple[list[torch.Tensor], slice]:
    """Shuffled batches of token indices, and the last tokens, which no batch holds."""
    fitted = tokens - max(1, min(tokens // 8, 1024))
    return list(torch.randperm(fitted).split(size)), slice(fitted, None)
