"""What a shrinking model learns from: the rows' answers, and the source's hidden states."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import nn

from ...aliases import Model
from ...data.examples import IGNORED, Batch
from ...training.trainers import TaperedTrainer

STATE_WEIGHT = 16.0  # it healed faster than 4, and that faster than 0. Larger ones are untried
_MATCHED_DEPTHS = 6
_CACHE_SHARE = 0.25  # of the free memory


def matched_depths(layers: int) -> list[int]:
    return sorted({math.ceil(layers * part / _MATCHED_DEPTHS) for part in range(1, _MATCHED_DEPTHS + 1)})


def informed_positions(scored: torch.Tensor) -> torch.Tensor:
    """Each row's positions up to its last scored one. What follows is padding, or leads to no answer."""
    return scored.flip(1).cummax(1).values.flip(1)


def states_at(hidden: Sequence[torch.Tensor], depths: Sequence[int], positions: torch.Tensor) -> torch.Tensor:
    """`(tokens, depths, hidden)` from a model's `hidden_states`. The last depth is the full one, after the norm."""
    return torch.stack([state[positions].float() for state in (*(hidden[k] for k in depths[:-1]), hidden[-1])], dim=1)


class Teacher:
    """The source's states for a batch. Where rows come round again it remembers them, as far as memory allows."""

    def __init__(self, model: Model, rows_repeat: bool) -> None:
        self.model, self.depths = model.eval(), matched_depths(model.config.num_hidden_layers)
        self.room = int(_CACHE_SHARE * psutil.virtual_memory().available) if rows_repeat else 0
        self.known: dict[bytes, torch.Tensor] = {}

    @torch.no_grad()
    def states(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        lengths = positions.sum(1).tolist()
        keys = [row[:length].numpy().tobytes() for row, length in zip(ids.cpu(), lengths, strict=True)]
        if all(key in self.known for key in keys):
            return torch.cat([self.known[key] for key in keys]).to(ids.device).float()
        outputs = self.model.base_model(ids, exit_depth=self.depths[-1], use_cache=False, output_hidden_states=True)
        states = states_at(outputs.hidden_states, self.depths, positions).bfloat16()  # float16 would overflow
        for key, row in zip(keys, states.split(lengths), strict=True):
            if key not in self.known and row.nbytes <= self.room:
                self.known[key], self.room = row.to("cpu", copy=True), self.room - row.nbytes
        return states.float()


class MatchingTrainer(TaperedTrainer):
    """Lowers the answers' cross-entropy plus the states' relative squared error, each a mean over all processes."""

    teacher: Teacher
    layers: Sequence[int]  # the index in the source of each of the student's layers

    def compute_loss(self, model: Model, inputs: Batch, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        ids, targets = inputs["input_ids"][:, :-1], inputs["labels"][:, 1:]
        informed = informed_positions(scored := targets != IGNORED)
        counts = self.accelerator.reduce(torch.stack([scored.sum(), informed.sum()]), "sum")
        with self.accelerator.autocast():
            wanted = self.teacher.states(ids, informed)

        # The head is much of a small model's work, so it sees only the scored positions, as one row. The model's own
        # loss shifts the labels by one, and adds a drawn exit's term if the source has a depth sampler.
        def only_scored(_: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
            return nn.functional.pad(args[0][scored], (0, 0, 0, 1))[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(only_scored):
            outputs = model(
                input_ids=ids,
                labels=nn.functional.pad(targets[scored], (1, 0), value=IGNORED)[None],
                num_items_in_batch=counts[0],
                exit_depth=len(self.layers),
                output_hidden_states=True,
                use_cache=False,
            )
        depths = [sum(index < depth for index in self.layers) for depth in self.teacher.depths]
        error = (states_at(outputs.hidden_states, depths, informed) - wanted).square().sum(-1)
        mismatch = (error / wanted.square().sum(-1).clamp(min=1e-12)).mean(1).sum() / counts[1]
        return (outputs.loss + STATE_WEIGHT * mismatch) * self.args.world_size  # the processes' gradients are averaged
