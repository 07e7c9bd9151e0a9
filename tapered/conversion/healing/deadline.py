"""Ends a training on time, even if it is slower than was planned."""

import time
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class Deadline(TrainerCallback):
    """The learning rate falls to 0 by the clock, wherever that is sooner than by the steps."""

    def __init__(self, seconds: float, accelerator: Accelerator) -> None:
        self.seconds = max(seconds, 1e-3)
        self.accelerator = accelerator
        self.started = time.monotonic()

    def _share_left(self) -> float:
        """One figure for all processes, which must stop at the same step."""
        own = torch.tensor(1 - (time.monotonic() - self.started) / self.seconds, device=self.accelerator.device)
        return self.accelerator.reduce(own, "mean").item()

    def on_pre_optimizer_step(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        share = max(0.0, self._share_left())
        for group in optimizer.param_groups:
            group["lr"] = min(group["lr"], share * group["initial_lr"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._share_left() <= 0:
            control.should_training_stop = True
