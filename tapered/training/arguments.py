"""Trainer's arguments, with this project's defaults."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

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
    for name in given.keys() & {"seed", "data_seed"}:
        check_count(name, given[name] or 0, low=0, high=2**32 - 1)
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
    except (ValueError, TypeError, ImportError) as error:
        raise TaperedError(f"Trainer refuses these arguments: {first_line(error)} Correct them.") from error
    # Each process uses one GPU. DataParallel would multiply the batch, and its threads would race to draw depths.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def check_needs(arguments: TrainingArguments, model: nn.Module, has_eval_data: bool) -> None:
    """Raise now what Trainer would once the data is read, or at its first save. `model` needs no weights."""
    evaluating = {
        "eval_strategy": arguments.eval_strategy != "no",
        "save_strategy best": arguments.save_strategy == "best",
    }
    evaluating |= {name: getattr(arguments, name) for name in ("eval_on_start", "metric_for_best_model")}
    for name in (name for name, is_asked in evaluating.items() if is_asked):
        if not has_eval_data:
            raise TaperedError(f"{name} needs text to score. Give --eval-data.")
        if arguments.eval_strategy == "no" and name != "eval_on_start":
            raise TaperedError(f"{name} needs scores during the run. Give --eval_strategy steps.")
    if arguments.metric_for_best_model not in (
        ("loss", "eval_loss") if evaluating["save_strategy best"] else (None, "loss", "eval_loss")
    ):
        raise TaperedError(
            "The loss is the only score by which to pick a checkpoint. Give --metric_for_best_model loss."
        )
    if arguments.use_liger_kernel:
        raise TaperedError("Liger's kernels replace the forward pass of stock classes only. Drop use_liger_kernel.")
    with _needing(f"report_to {' '.join(arguments.report_to)}"):
        for callback in get_reporting_integration_callbacks(arguments.report_to):
            callback()
    with _needing(f"optim {getattr(arguments.optim, 'value', arguments.optim)}"):
        Trainer.get_optimizer_cls_and_kwargs(arguments, model)


@contextlib.contextmanager
def _needing(option: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError, ValueError) as error:
        raise TaperedError(f"Trainer cannot use {option}: {first_line(error)} Put that right, or drop it.") from error


def check_trainer_device(place: torch.device) -> None:
    if place.index:
        raise TaperedError(f"Trainer starts from the first GPU. Set CUDA_VISIBLE_DEVICES={place.index} instead.")
