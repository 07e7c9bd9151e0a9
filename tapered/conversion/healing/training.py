"""One Trainer run for each round of a healing, which can be resumed."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...aliases import Model
from ...checkpoint.output import remove
from ...data import Split
from ...devices import CPU, Compute, free_memory
from ...surgery.blocks import blocks_of
from ...surgery.rebuilding import rebuild, unshare_weights
from ...training.packing import PackedWindows
from ...training.resuming import last_whole_checkpoint
from ..corpora.corpus import Objective
from ..corpora.text import text_objective
from ..cutting.narrowing import Projection
from ..processes import healing_arguments, is_first_process, processes_on_this_machine, wait_for_all
from .learning import HealingTrainer, Teacher
from .steps import StepRows, Steps, collate

_SAVES = 10
_LEAST_SAVE_STEPS = 5
_MOST_SAVE_STEPS = 500
_CACHE_SHARE = 0.25  # of the machine's free memory, for all its processes together


def trained_folder(folder: Path) -> Path:
    """Where a round's healed model is, once it is whole."""
    return folder / "trained"


class Healing:
    """Trains cut models on `steps`, with `source` as their teacher."""

    def __init__(self, source: Model, objective: Objective, steps: Steps, compute: Compute) -> None:
        self.source = source
        self.objective = objective
        self.steps = steps
        self.compute = compute

    @cached_property
    def teacher(self) -> Teacher:
        model = unshare_weights(rebuild(self.source, copy.deepcopy(self.source.config)))
        if model.dtype != self.compute.dtype:
            model = model.float()
        room = int(_CACHE_SHARE * free_memory(CPU) / processes_on_this_machine()) if self.steps.repeats_rows else 0
        return Teacher(model.to(self.compute.device), self.objective, room)

    def train(
        self,
        student: Model,
        sources: Sequence[int],
        numbers: range,
        is_last: bool,
        folder: Path,
        projection: Projection | None = None,
    ) -> None:
        """Train a float32 model in place on the steps with these numbers, from any checkpoint in `folder`."""
        _prepare_student(student)
        warmup = self.objective.warmup_steps
        settings = {
            "max_steps": len(numbers),
            "per_device_train_batch_size": self.steps.rows_for_each_process,
            "train_sampling_strategy": "sequential",
            "remove_unused_columns": False,
            "lr_scheduler_type": "linear" if is_last else "constant_with_warmup",
            "warmup_steps": warmup if warmup < 1 else min(warmup, len(numbers) // 2),
            "save_steps": min(_MOST_SAVE_STEPS, max(_LEAST_SAVE_STEPS, math.ceil(self.steps.count / _SAVES))),
            "seed": self.steps.seed,
        }
        optimizer_settings = {"params": self._rate_groups(student, sources), "betas": (0.9, 0.95), "fused": True}
        trainer = HealingTrainer(
            student,
            healing_arguments(folder, self.compute, settings),
            data_collator=collate,
            train_dataset=StepRows(self.steps, numbers),
            optimizer_cls_and_kwargs=(torch.optim.Adam, optimizer_settings),
        )
        trainer.objective = self.objective
        trainer.teacher = self.teacher
        trainer.sources = sources
        trainer.projection = projection

        checkpoint = last_whole_checkpoint(folder)
        trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
        saving = folder / "saving"
        trainer.save_whole(saving)
        trainer.accelerator.free_memory()
        if is_first_process():
            remove(trained_folder(folder))
            saving.rename(trained_folder(folder))
        wait_for_all()

    def _rate_groups(self, student: Model, sources: Sequence[int]) -> list[dict[str, Any]]:
        """The weights that were cut learn at the full rate, and the others at a share of it."""
        cut = set()
        for layer, source in zip(student.base_model.decoder_layers, sources, strict=True):
            before = dict(self.source.base_model.decoder_layers[source].named_parameters())
            for name, parameter in layer.named_parameters():
                if name in before and parameter.numel() < before[name].numel():
                    cut.add(parameter)
        trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
        rate = self.objective.relative_rate * _typical_weight(self.source)
        groups: list[dict[str, Any]] = [
            {"params": [each for each in trained if each not in cut], "lr": rate * self.objective.uncut_share},
            {"params": [each for each in trained if each in cut], "lr": rate},
        ]
        return [group for group in groups if group["params"]]


def heal(
    student: Model,
    teacher: Model,
    text: Split,
    tokens: int,
    text_share: float,
    compute: Compute,
    folder: Path,
    seed: int,
) -> None:
    """Train the student's layers and DWA in place, in float32. A checkpoint in `folder` is resumed.

    The target is the teacher's prediction, with `text_share` of it moved to the real next token.
    """
    steps = Steps(PackedWindows(text.tokens, text.training_starts(), text.length), tokens, seed)
    healing = Healing(teacher, text_objective(text_share), steps, compute)
    healing.train(student, range(student.config.num_hidden_layers), range(steps.count), is_last=True, folder=folder)


def _prepare_student(student: Model) -> None:
    """Train the layers, the final norm and DWA. The embeddings and head keep what they know of unseen tokens."""
    body = student.base_model
    student.requires_grad_(False)
    for module in (body.decoder_layers, body.dwa, getattr(body, student.config.family.final_norm)):
        if module is not None:
            module.requires_grad_(True)
    for module in student.modules():  # the teacher runs with no dropout, so the student must too
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or "jitter" in name):
                setattr(module, name, 0.0)


def _typical_weight(model: Model) -> float:
    """Learning rates are shares of this, since models differ tenfold in it."""
    first_blocks = [next(iter(blocks.values())) for blocks in blocks_of(model) if blocks]
    deviations = [block.parts[0].inputs[0].weight.detach().float().std() for block in first_blocks]
    return torch.stack(deviations).median().item()
