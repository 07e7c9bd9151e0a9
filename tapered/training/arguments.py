"""Trainer's arguments, with this project's defaults."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..devices import has_fast_bfloat16, pick_device, pick_dtype
from ..errors import TaperedError, check_count, first_line

_DEFAULTS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "prediction_loss_only": True,
    "warmup_steps": 0.05,
    "logging_steps": 10,
    "save_steps": 0.1,
    "save_total_limit": 2,
    "report_to": "none",
    "disable_tqdm": False,
}
_TAKEN_OVER = {
    "output_dir": "Give the folder as OUT.",
    "resume_from_checkpoint": "Pass --resume.",
    "push_to_hub": "Run `tapered push` afterwards.",
    "save_only_model": "Drop it: a run could not resume exactly.",
}


def training_arguments(out: Path, device: str | None, dtype: str | None, given: dict[str, Any]) -> TrainingArguments:
    known = {field.name for field in dataclasses.fields(TrainingArguments)}
    for name, value in given.items():
        if name not in known:
            raise TaperedError(f"Neither tapered train nor Trainer has the option {name}. Check its spelling.")
        if name in _TAKEN_OVER and value:
            raise TaperedError(f"tapered train does not take {name}. {_TAKEN_OVER[name]}")
    for name in given.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        check_count(name, given[name])
    if not given.get("learning_rate", 0) >= 0:
        raise TaperedError(f"learning_rate is {given['learning_rate']}. Give a number of at least 0.")
    if given.get("max_steps") == 0 or (given.get("max_steps", -1) < 0 and not given.get("num_train_epochs", 1) > 0):
        raise TaperedError("That is no training at all. Give max_steps or num_train_epochs above 0.")

    place = pick_device("cpu" if given.get("use_cpu") else device)
    check_trainer_device(place)
    on_cpu = place.type == "cpu"
    precision = pick_dtype(dtype, torch.bfloat16 if not on_cpu and has_fast_bfloat16(place) else torch.float32)
    settings = {"use_cpu": on_cpu, "dataloader_pin_memory": not on_cpu}
    if not given.keys() & {"bf16", "fp16"}:
        settings |= {"bf16": precision == torch.bfloat16, "fp16": precision == torch.float16}
    try:
        arguments = TrainingArguments(**_DEFAULTS | settings | given | {"output_dir": str(out)})
    except (ValueError, TypeError) as error:
        raise TaperedError(f"Trainer refuses these arguments: {first_line(error)} Correct them.") from error
    # Each process uses one GPU. DataParallel would multiply the batch, and its threads would race to draw depths.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def check_trainer_device(place: torch.device) -> None:
    if place.index:
        raise TaperedError(f"Trainer starts from the first GPU. Set CUDA_VISIBLE_DEVICES={place.index} instead.")
