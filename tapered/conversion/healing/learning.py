"""What a cut model learns from: the labels, the source's predictions, and the source's hidden states."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...aliases import Model
from ...data.examples import IGNORED, Batch
from ...modeling.telescopic_tapered import draw_depth
from ...training.trainers import TaperedTrainer
from ..corpora.corpus import Objective
from ..cutting.narrowing import Projection
from ..states import informed_positions, matched_depths, run_with_states


class Teacher:
    """The source's states for a batch. It remembers up to `room` bytes of them, for batches that come round again."""

    def __init__(self, model: Model, objective: Objective, room: int = 0) -> None:
        self.model = model.eval()
        layers = model.config.num_hidden_layers
        self.depths = matched_depths(layers) if objective.state_weight else [layers]
        # Rounded alike whether they are remembered or not. float16 would overflow.
        self.dtype = torch.bfloat16 if objective.state_weight else torch.float32
        self.room = room
        self.known: dict[bytes, torch.Tensor] = {}

    @torch.no_grad()
    def states(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`(positions, depths, hidden)`. The last depth is the full one, after the norm."""
        key = hashlib.sha256(ids.cpu().numpy().tobytes() + positions.cpu().numpy().tobytes()).digest()
        if key in self.known:
            return self.known[key].to(ids.device).float()
        by_depth = run_with_states(self.model, ids, self.depths)
        states = torch.stack([state[positions].to(self.dtype) for state in by_depth], dim=1)
        if states.nbytes <= self.room:
            self.known[key] = states.cpu()
            self.room -= states.nbytes
        return states.float()

    @torch.no_grad()
    def chances(self, last_states: torch.Tensor) -> torch.Tensor:
        """Its prediction from each of these states."""
        return self.model.head_logits(last_states.to(self.model.dtype)).float().softmax(-1)


class HealingTrainer(TaperedTrainer):
    """Lowers an `Objective`. Each of its terms is a mean over the tokens of all processes.

    If the source was trained with a depth sampler, a drawn exit learns the same targets, and so stays usable.
    """

    objective: Objective
    teacher: Teacher
    sources: Sequence[int]  # the index in the source of each of the student's layers
    projection: Projection | None = None  # if the student is narrower than the source
    _pass_count = 1

    def training_step(self, model: Model, inputs: dict[str, list[Batch]], *_: Any) -> torch.Tensor:
        """Trainer's own accumulation would split every step as finely as the one with the longest row."""
        self._pass_count = len(inputs["passes"])
        one_pass = super().training_step
        return torch.stack([one_pass(model, batch) for batch in inputs["passes"]]).sum()

    def compute_loss(self, model: Model, inputs: Batch, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        objective = self.objective
        ids = inputs["input_ids"][:, :-1]
        labels = inputs["labels"][:, 1:]
        scored = labels != IGNORED
        informed = informed_positions(scored)
        scored_count, informed_count = self.accelerator.reduce(torch.stack([scored.sum(), informed.sum()]), "sum")

        # Variations learn from their labels alone, which saves running the source on each.
        wanted = None
        targets = labels[scored]
        if not inputs["is_new"].any():
            with self.accelerator.autocast():
                wanted = self.teacher.states(ids, informed)
                if objective.source_share:
                    targets = self._mixed_targets(targets, wanted[scored[informed], -1])

        logits, states = self._run_student(model, ids, scored)
        loss: Any = 0
        for exit_logits in logits:
            loss = loss + nn.functional.cross_entropy(exit_logits.float(), targets, reduction="sum") / scored_count
        if objective.state_weight and wanted is not None:
            if self.projection is not None:
                wanted = self.projection(wanted)
            found = torch.stack([state[informed].float() for state in states], dim=1)
            errors = (found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp(min=1e-12)
            loss = loss + objective.state_weight * errors.mean(1).sum() / informed_count
        return loss * self.args.world_size / self._pass_count  # processes' gradients are averaged, and passes' summed

    def _mixed_targets(self, labels: torch.Tensor, last_states: torch.Tensor) -> torch.Tensor:
        share = self.objective.source_share
        targets = self.teacher.chances(last_states).mul_(share)
        targets[torch.arange(len(labels)), labels] += 1 - share
        return targets

    def _run_student(self, model: Model, ids: torch.Tensor, scored: torch.Tensor) -> tuple[Any, list[torch.Tensor]]:
        """The logits as `(exits, scored, vocabulary)`, and the states that match the teacher's depths."""
        body = self.model.base_model
        full = len(self.sources)
        depths = [sum(source < depth for source in self.sources) for depth in self.teacher.depths[:-1]]
        sampler = self.teacher.model.config.depth_sampler
        drawn = [] if sampler is None else [draw_depth(sampler, full)]
        depth_pass = body.new_pass(full, keep=[*depths, *drawn])
        last_states = []

        # The head is much of a small model's work, so it sees only the scored positions.
        def only_scored(head: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
            last_states.append(args[0])
            exits = [body.read_exit(depth_pass.states[depth][scored], depth) for depth in drawn]
            return torch.stack([args[0][scored], *exits])

        with self.model.get_output_embeddings().register_forward_pre_hook(only_scored):
            outputs = model(input_ids=ids, exit_depth=full, depth_pass=depth_pass, loss_watch=False, use_cache=False)
        return outputs.logits, [*(depth_pass.states[depth] for depth in depths), *last_states]
