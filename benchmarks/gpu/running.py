"""Runs one part of the check, within its time."""

import contextlib
import json
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch

from tapered.errors import first_line

from ..measuring import hardware
from .parts import PARTS, targets
from .sizes import Size


def _work(part: str, size: Size, device: torch.device, folder: str) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = folder  # so that a part that is stopped leaves no checkpoint behind
    warnings.filterwarnings("ignore", "The exit at depth")
    torch.manual_seed(0)
    try:
        figures = PARTS[part](size, device)
        figures["targets"] = targets(figures)
    except Exception as error:  # the other parts are still worth having
        traceback.print_exc()
        figures = {"error": f"{type(error).__name__}: {first_line(error)}"}
    Path(folder, "figures.json").write_text(json.dumps(figures))


def run_part(part: str, size: Size, device: torch.device, minutes: float) -> dict[str, Any]:
    """In a process of its own, which starts with an empty GPU and compiler, and can be stopped."""
    context, started = multiprocessing.get_context("spawn"), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        (process := context.Process(target=_work, args=(part, size, device, folder))).start()
        try:
            process.join(60 * minutes)
        finally:
            if is_late := process.is_alive():
                _stop(psutil.Process(process.pid))
        if (file := Path(folder, "figures.json")).exists():
            figures = json.loads(file.read_text())
        elif is_late:
            figures = {"error": f"It was stopped after {minutes:g} minutes. Raise --minutes."}
        else:
            figures = {"error": f"Its process ended with status {process.exitcode}. It may have run out of memory."}
    return {"hardware": hardware(device), "size": size.name, "seconds": time.perf_counter() - started} | figures


def _stop(process: psutil.Process) -> None:
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
