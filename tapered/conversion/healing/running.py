"""What both kinds of healing share: the processes, the parts that train, and a Trainer run that can resume."""

import contextlib
import contextvars
import datetime
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from transformers import TrainingArguments

from ...aliases import Model
from ...checkpoint.output import remove
from ...checkpoint.saving import save_weights
from ...devices import Compute, pick_device
from ...surgery.neurons import neurons_of
from ...training.arguments import check_trainer_device, training_arguments
from ...training.resuming import last_whole_checkpoint
from ...training.trainers import TaperedTrainer

_SAVES, _LEAST_SAVE_STEPS, _MOST_SAVE_STEPS = 10, 5, 500
_WAIT_SECONDS = 24 * 3600  # the other processes wait while the first one cuts
_is_together = contextvars.ContextVar("is_together", default=False)


def is_launched() -> bool:
    """Whether a launcher started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextlib.contextmanager
def together(device: str | None) -> Iterator[None]:
    """Within this, the launcher's processes work on one conversion. Each has its own GPU as the current one."""
    # With this on, as accelerate has it by default, only the first process would load the teacher's weights.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    place = pick_device(None if device == "cuda" else device)
    check_trainer_device(place)
    if place.type == "cpu" and not distributed.is_initialized():  # there, Trainer ignores its own timeout
        distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=_WAIT_SECONDS))
    healing_arguments(Path(), Compute(place), 1, {})
    token = _is_together.set(True)
    try:
        yield
    finally:
        _is_together.reset(token)


def process_count() -> int:
    return distributed.get_world_size() if _is_together.get() else 1


def is_first_process() -> bool:
    return process_count() == 1 or distributed.get_rank() == 0


def wait_for_all() -> None:
    if process_count() > 1:
        distributed.barrier()


@contextlib.contextmanager
def first_process_first() -> Iterator[None]:
    """For work that the first process leaves on disk, where the others then find it."""
    if not is_first_process():
        wait_for_all()
    yield
    if is_first_process():
        wait_for_all()


def save_interval(steps: int) -> int:
    return min(_MOST_SAVE_STEPS, max(_LEAST_SAVE_STEPS, math.ceil(steps / _SAVES)))


def healing_arguments(folder: Path, compute: Compute, steps: int, settings: dict[str, Any]) -> TrainingArguments:
    shared = {
        "max_steps": steps,
        "save_steps": save_interval(steps),
        "save_total_limit": 1,
        "logging_strategy": "no",
        "ddp_timeout": _WAIT_SECONDS,
        "ddp_find_unused_parameters": False,
    }
    device = None if compute.device.type == "cuda" else compute.device.type  # Trainer gives each process its GPU
    return training_arguments(folder, device, str(compute.dtype), shared | settings)


def rows_for_each_process(rows: int) -> int:
    """A step has the same rows on any number of processes that divides them."""
    return math.ceil(rows / process_count())


def prepare_student(student: Model) -> None:
    """Train the layers, the final norm and DWA. The embeddings and head keep what they know of unseen tokens."""
    body = student.base_model
    student.requires_grad_(False)
    for module in (body.decoder_layers, body.dwa, getattr(body, student.config.family.final_norm)):
        if module is not None:
            module.requires_grad_(True)
    for module in student.modules():  # the teacher runs with no dropout, so the student must too
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and (
                "dropout" in name or "jitter" in name or (name == "p" and isinstance(module, nn.Dropout))
            ):
                setattr(module, name, 0.0)


def typical_weight(model: Model) -> float:
    """Learning rates are shares of this, since models differ tenfold in it."""
    spec = model.config.family.mlp
    weights = [next(neurons_of(layer, spec)).inputs[0].weight for layer in model.base_model.decoder_layers]
    return torch.stack([weight.detach().float().std() for weight in weights]).median().item()


def save_cut(model: Model, layers: object, folder: Path) -> None:
    """A cut model, with a record of which source layers it has. `folder` appears only when it is whole."""
    remove(saving := folder.with_name("saving"))
    save_weights(model, saving)
    (saving / "layers.json").write_text(json.dumps(layers))
    saving.rename(folder)


def saved_layers(folder: Path) -> Any:
    return json.loads((folder / "layers.json").read_text())


def trained_folder(folder: Path) -> Path:
    return folder / "trained"


def run(trainer: TaperedTrainer) -> None:
    """Train from the last checkpoint, if there is one, and save the whole model in `trained_folder`."""
    folder = Path(trainer.args.output_dir)
    checkpoint = last_whole_checkpoint(folder)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_whole(trained_folder(folder))
    trainer.accelerator.free_memory()
    wait_for_all()
