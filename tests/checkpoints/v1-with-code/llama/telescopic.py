"""Depth samplers for the telescopic loss, and the check that a trainer really uses that loss."""

import math
import warnings

import torch

from .errors import TaperedError, check_count

DepthSampler = str | list[int] | None


def check_sampler(sampler: DepthSampler, layers: int) -> None:
    if isinstance(sampler, list) and sampler:
        for depth in sampler:
            check_count("A depth in depth_sampler", depth, high=layers)
    elif sampler not in (None, "uniform", "log_uniform"):
        raise TaperedError(f"depth_sampler is {sampler!r}. Give uniform, log_uniform or a list of depths.")


def can_draw(sampler: DepthSampler, depth: int) -> bool:
    """Whether training with this sampler trains the exit at `depth`."""
    if isinstance(sampler, list):
        return depth in sampler
    # ceil(L^u) is at least 2 for every u above 0.
    return sampler == "uniform" or (sampler == "log_uniform" and depth > 1)


@torch.compiler.disable
def draw_depth(sampler: str | list[int], deepest: int) -> int:
    """Draw a depth from 1 to `deepest`.

    It uses torch's global CPU generator, which Trainer seeds alike on every rank and restores on resume.
    """
    fraction = 1 - torch.rand((), dtype=torch.float64, device="cpu").item()  # in (0, 1]
    if isinstance(sampler, list):
        return min(sampler[math.ceil(fraction * len(sampler)) - 1], deepest)
    return math.ceil(deepest**fraction if sampler == "log_uniform" else deepest * fraction)


class LossWatch:
    """Warns if a backward pass reaches the model's layers without having come through the telescopic loss."""

    def __init__(self) -> None:
        self.loss_was_used = False

    @torch.compiler.disable
    def watch_loss(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(self._on_loss)

    @torch.compiler.disable
    def watch_state(self, last_hidden_state: torch.Tensor) -> None:
        if last_hidden_state.requires_grad:
            last_hidden_state.register_hook(self._on_state)

    def _on_loss(self, _: torch.Tensor) -> None:
        self.loss_was_used = True

    def _on_state(self, _: torch.Tensor) -> None:
        if not self.loss_was_used:
            warnings.warn(
                "depth_sampler is set, but this trainer computes its own loss, so the telescopic term is dropped and "
                "the early exits are not trained. Train on the model's `loss` (the stock Trainer, with no label "
                "smoothing or compute_loss_func), add tapered.training.TelescopicTrainerMixin to the trainer, or set "
                "config.depth_sampler = None.",
                stacklevel=1,
            )
