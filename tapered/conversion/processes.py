"""The processes of a launcher, which heal one model together."""

import contextlib
import contextvars
import datetime
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import TrainingArguments

from ..devices import Compute, pick_device
from ..global_effects import weights_in_every_process
from ..training.arguments import check_trainer_device, training_arguments

_WAIT_SECONDS = 24 * 3600  # the other processes wait while the first one cuts
_is_together = contextvars.ContextVar("is_together", default=False)


def is_launched() -> bool:
    """Whether a launcher started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextlib.contextmanager
def together(device: str | None) -> Iterator[None]:
    """Within this, the launcher's processes work on one conversion. Each has its own GPU as the current one."""
    place = pick_device(None if device == "cuda" else device)
    check_trainer_device(place)
    if place.type == "cpu" and not distributed.is_initialized():  # there, Trainer ignores its own timeout
        distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=_WAIT_SECONDS))
    with weights_in_every_process():
        healing_arguments(Path(), Compute(place), {})  # making these joins the processes, and picks each one's GPU
        token = _is_together.set(True)
        try:
            yield
        finally:
            _is_together.reset(token)


def process_count() -> int:
    return distributed.get_world_size() if _is_together.get() else 1


def processes_on_this_machine() -> int:
    """They share its memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))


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


def healing_arguments(folder: Path, compute: Compute, settings: dict[str, Any]) -> TrainingArguments:
    """Trainer's arguments for a round that is kept in `folder`."""
    shared = {
        "save_total_limit": 1,
        "logging_strategy": "no",
        "ddp_timeout": _WAIT_SECONDS,
        "ddp_find_unused_parameters": False,
    }
    device = None if compute.device.type == "cuda" else compute.device.type  # Trainer gives each process its GPU
    return training_arguments(folder, device, str(compute.dtype), shared | settings)
