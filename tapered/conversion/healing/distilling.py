"""Healing: distil from the source into the converted model."""

import copy
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...aliases import Model
from ...checkpoint.loading import own_weights, rebuild
from ...data import Split
from ...devices import Compute
from ...training.arguments import training_arguments
from ...training.packing import PackedWindows
from ...training.resuming import last_whole_checkpoint
from ...training.trainers import TaperedTrainer, TelescopicTrainerMixin
from ..calibration import Text

# Learning rates are shares of the typical MLP weight, since models differ tenfold in that. What was not cut starts at
# its best, and a rate that suits the cut MLPs would only shake it.
_RELATIVE_RATE = 3e-3
_UNCUT_SHARE = 0.15
_TEXT_SHARE = 0.25
_STEP_TOKENS = 1024
_SAVES, _LEAST_SAVE_STEPS = 10, 5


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


def healed(model: Model, source: Model, text: Text, compute: Compute, folder: Path | None) -> tuple[Model, float]:
    """A healed copy of `model`, and its held-out loss."""
    student, teacher = (own_weights(rebuild(m, copy.deepcopy(m.config))).float() for m in (model, source))
    options = text.options
    share = 0.0 if options.data is None else _TEXT_SHARE  # written text knows nothing that the teacher does not
    with tempfile.TemporaryDirectory() as scratch:
        heal(student, teacher, text.split, options.heal_tokens, share, compute, folder or Path(scratch), options.seed)
    trained = {name: p.detach().to("cpu", model.dtype) for name, p in student.named_parameters() if p.requires_grad}
    model = rebuild(model, model.config, trained)
    return model, text.loss(model)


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
    body = student.base_model
    student.requires_grad_(False)
    for module in (body.decoder_layers, body.dwa, getattr(body, student.config.family.final_norm)):
        if module is not None:
            module.requires_grad_(True)
    for module in student.modules():  # the teacher runs with no dropout, so the student must too
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)

    batch = max(1, _STEP_TOKENS // text.length)
    steps = math.ceil(tokens / (batch * text.length))
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "warmup_steps": 0.1,
        "save_steps": min(500, max(_LEAST_SAVE_STEPS, math.ceil(steps / _SAVES))),
        "save_total_limit": 1,
        "logging_strategy": "no",
        "seed": seed,
    }
    arguments = training_arguments(folder, str(compute.device), str(compute.dtype), settings)
    sampler, student.config.depth_sampler = student.config.depth_sampler, teacher.config.depth_sampler
    dataset = PackedWindows(text.tokens, text.training_starts(), text.length)
    optimizer = _optimizer(student.to(arguments.device), teacher)
    trainer = _TelescopicDistiller(model=student, args=arguments, train_dataset=dataset, optimizers=(optimizer, None))
    trainer.teacher, trainer.text_share = teacher.to(arguments.device), text_share
    trainer.train(resume_from_checkpoint=last_whole_checkpoint(folder))
    student.config.depth_sampler = sampler


def _optimizer(student: Model, teacher: Model) -> torch.optim.Optimizer:
    shapes, rate = {name: p.shape for name, p in teacher.named_parameters()}, _RELATIVE_RATE * _typical_weight(teacher)
    groups: list[dict[str, Any]] = [{"params": [], "lr": rate * _UNCUT_SHARE}, {"params": [], "lr": rate}]
    for name, parameter in student.named_parameters():
        if parameter.requires_grad:
            groups[name in shapes and parameter.numel() < shapes[name].numel()]["params"].append(parameter)
    return torch.optim.Adam([group for group in groups if group["params"]], betas=(0.9, 0.95), fused=True)


def _typical_weight(model: Model) -> float:
    spec = model.config.family.mlp
    weights = [getattr(getattr(layer, spec.name), spec.inputs[0]).weight for layer in model.base_model.decoder_layers]
    return torch.stack([weight.detach().float().std() for weight in weights]).median().item()
