"""Healing on running text: distil the source's predictions into the converted model."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...aliases import Model
from ...checkpoint.loading import load_model
from ...data import Split
from ...devices import Compute
from ...surgery.rebuilding import rebuild, unshare_weights
from ...training.packing import PackedWindows
from ...training.trainers import TaperedTrainer, TelescopicTrainerMixin
from ..calibration import Text
from . import running

# What was not cut starts at its best, and a rate that suits the cut MLPs would only shake it.
_RELATIVE_RATE = 3e-3
_UNCUT_SHARE = 0.15
_TEXT_SHARE = 0.25
_STEP_TOKENS = 1024


class _Distiller(TaperedTrainer):
    teacher: Model
    text_share: float

    def compute_loss(self, model: Model, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        ids = inputs.pop("labels")
        full_depth = self.teacher.config.num_hidden_layers
        with torch.no_grad(), self.accelerator.autocast():
            target = self.teacher(ids, exit_depth=full_depth, use_cache=False).logits.float().softmax(-1)
            share = self.text_share
            target[:, :-1].mul_(1 - share).scatter_(2, ids[:, 1:, None], share, reduce="add")
        logits = model(**{"exit_depth": full_depth} | inputs, use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(0, 1))


class _TelescopicDistiller(TelescopicTrainerMixin, _Distiller):
    """Keeps the exits of a source that was trained with a depth sampler."""


def heal_copy(model: Model, source: Model, text: Text, compute: Compute, folder: Path) -> None:
    """Train a copy of `model`, and leave it in `folder`."""
    student, teacher = (unshare_weights(rebuild(m, copy.deepcopy(m.config))).float() for m in (model, source))
    options = text.options
    share = 0.0 if options.data is None else _TEXT_SHARE  # written text knows nothing that the teacher does not
    heal(student, teacher, text.split, options.heal_tokens, share, compute, folder, options.seed)


def healed(model: Model, folder: Path) -> Model:
    """`model` with the weights that `heal_copy` left in `folder`."""
    return rebuild(
        model, model.config, unshare_weights(load_model(running.trained_folder(folder), model.dtype)).state_dict()
    )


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
    running.prepare_student(student)
    batch = running.rows_for_each_process(max(1, _STEP_TOKENS // text.length))
    steps = math.ceil(tokens / (batch * running.process_count() * text.length))
    settings = {"per_device_train_batch_size": batch, "warmup_steps": 0.1, "seed": seed}
    arguments = running.healing_arguments(folder, compute, steps, settings)
    sampler, student.config.depth_sampler = student.config.depth_sampler, teacher.config.depth_sampler
    dataset = PackedWindows(text.tokens, text.training_starts(), text.length)
    optimizer = torch.optim.Adam, {"params": _groups(student, teacher), "betas": (0.9, 0.95), "fused": True}
    trainer = _TelescopicDistiller(student, arguments, train_dataset=dataset, optimizer_cls_and_kwargs=optimizer)
    trainer.teacher, trainer.text_share = teacher.to(arguments.device), text_share
    running.run(trainer)
    student.config.depth_sampler = sampler


def _groups(student: Model, teacher: Model) -> list[dict[str, Any]]:
    shapes, rate = {name: p.shape for name, p in teacher.named_parameters()}, running.typical_weight(teacher)
    rate *= _RELATIVE_RATE
    groups: list[dict[str, Any]] = [{"params": [], "lr": rate * _UNCUT_SHARE}, {"params": [], "lr": rate}]
    for name, parameter in student.named_parameters():
        if parameter.requires_grad:
            groups[name in shapes and parameter.numel() < shapes[name].numel()]["params"].append(parameter)
    return [group for group in groups if group["params"]]
