"""Depth samplers for the telescopic loss, and the check that a trainer really uses that loss."""

import math
import warnings

import torch


def can_draw(sampler: str | list[int] | None, depth: int) -> bool:
    """Whether training with this sampler trains the exit at `depth`."""
    least = 2 if sampler == "log_uniform" else 1  # ceil(L^u) is at least 2 for every u above 0
    return depth in sampler if isinstance(sampler, list) else sampler is not None and depth >= least


@torch.compiler.disable
def draw_depth(sampler: str | list[int], deepest: int) -> int:
    """From 1 to `deepest`, by torch's CPU generator, which Trainer seeds alike on every rank and restores."""
    fraction = 1 - torch.rand((), dtype=torch.float64, device="cpu").item()  # in (0, 1]
    if isinstance(sampler, list):
        return min(sampler[math.ceil(fraction * len(sampler)) - 1], deepest)
    return math.ceil(deepest**fraction if sampler == "log_uniform" else deepest * fraction)


class LossWatch:
    """Warns if a backward pass reaches the model's layers without having come through the telescopic loss."""

    loss_was_used = False

    @torch.compiler.disable
    def watch_loss(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(lambda _: setattr(self, "loss_was_used", True))

    @torch.compiler.disable
    def watch_state(self, last_hidden_state: torch.Tensor) -> None:
        if last_hidden_state.requires_grad:
            last_hidden_state.register_hook(self._on_state)

    def _on_state(self, _: torch.Tensor) -> None:
        if not self.loss_was_used:
            cause = "depth_sampler is set, but the loss is computed elsewhere, so the telescopic term is dropped."
            fix = "Train on the model's `loss`, add tapered.training.TelescopicTrainerMixin, or unset depth_sampler."
            warnings.warn(f"{cause} {fix}", stacklevel=1)
