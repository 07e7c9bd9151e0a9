"""The cross-entropy with targets that mix the source's prediction and the label."""

from typing import Any

import torch

_CHUNK_LOGITS = 1 << 22


def soft_cross_entropy(
    logits: torch.Tensor, source_logits: torch.Tensor, labels: torch.Tensor, label_shares: torch.Tensor
) -> torch.Tensor:
    """Summed over the tokens. The logits are `(tokens, vocabulary)`, and each token has a label and its share."""
    return _SoftCrossEntropy.apply(logits, source_logits, labels, label_shares)


class _SoftCrossEntropy(torch.autograd.Function):
    """Torch's own would hold five float32 copies of the logits. This takes a few rows at a time, and keeps one copy."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, source_logits: torch.Tensor, labels: torch.Tensor, label_shares: torch.Tensor
    ) -> torch.Tensor:
        gradient = torch.empty_like(logits)
        loss = torch.zeros((), device=logits.device)
        size = max(1, _CHUNK_LOGITS // logits.shape[1])
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            shares = label_shares[rows, None]
            targets = source_logits[rows].softmax(-1, dtype=torch.float32).mul_(1 - shares)
            targets.scatter_add_(1, labels[rows, None], shares)
            log_chances = logits[rows].log_softmax(-1, dtype=torch.float32)
            loss -= torch.dot(targets.flatten(), log_chances.flatten())
            gradient[rows] = log_chances.exp_().sub_(targets)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * scale, None, None, None
