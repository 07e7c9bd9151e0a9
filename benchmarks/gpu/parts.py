"""The parts of the check, each short enough for a borrowed machine, and the targets that their figures are held to."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

import tapered
from tapered.data import Tokens

from ..measuring import in_fresh_process
from ..scale import save_llama
from .sizes import Size
from .timing import ARMS, TASKS, timed

_MOST_OVER_STOCK = {"DWA 4x5": 1.02, "DWA 1x1": 1.08}
_MOST_FOR_CONVERSION = {"seconds": 600, "gpu_gib": 16, "host_gib": 16}


def tests(size: Size, device: torch.device) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "tests/test_cuda.py", f"--junitxml={folder}/tests.xml", "--tb=short"]
        environment = os.environ | {"TAPERED_TEST_DEVICE": device.type}
        status = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode
        if not (file := Path(folder, "tests.xml")).exists():
            return {"error": f"pytest ended with status {status} before any test. It needs pytest and hypothesis."}
        suite = ElementTree.parse(file).getroot()[0]
    if status:
        failed = [case.attrib["name"] for kind in ("failure", "error") for case in suite.findall(f"*[{kind}]")]
        return {"error": f"pytest ended with status {status}. These failed: {', '.join(failed)}"}
    skipped = int(suite.attrib["skipped"])
    return {"passed": int(suite.attrib["tests"]) - skipped, "skipped": skipped}


def conversion(size: Size, device: torch.device) -> dict[str, Any]:
    """The default cosine taper, from disk to disk. Making the source is not timed."""
    windows, length = size.calibration
    text = Tokens(np.random.default_rng(0).integers(size.converted.vocab_size, size=2 * windows * length))
    options = {"data": text, "samples": windows, "seq_len": length, "device": str(device), "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        parameters, _ = in_fresh_process(save_llama, f"{folder}/in", size.converted, device)
        _, used = in_fresh_process(tapered.convert_checkpoint, f"{folder}/in", f"{folder}/out", **options)
    return {"parameters": parameters, "conversion": used}


# Compiling takes most of a part's time, so each compiles the stock model and two others for one task.
_PAIRS = {"dwa": list(_MOST_OVER_STOCK), "shape": [arm for arm in ARMS if arm not in _MOST_OVER_STOCK]}
PARTS: dict[str, Callable[[Size, torch.device], dict[str, Any]]] = {
    "tests": tests,
    "eager": functools.partial(timed, list(TASKS), list(ARMS), False),
    **{
        f"{task}-{pair}": functools.partial(timed, [task], arms, True)
        for pair, arms in _PAIRS.items()
        for task in TASKS
    },
    "conversion": conversion,
}


def targets(figures: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"target": name, "found": found, "at_most": most, "met": found <= most}
        for name, found, most in _held_to(figures)
    ]


def _held_to(figures: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    for row in figures.get("timings", ()):
        if "graph_breaks" in row and row["arm"] != "stock":
            yield f"{row['arm']}, {row['task']}: graph breaks", row["graph_breaks"], 0
            if row["arm"] in _MOST_OVER_STOCK:
                yield f"{row['arm']}, {row['task']}: time over stock", row["over_stock"], _MOST_OVER_STOCK[row["arm"]]
    for name, found in figures.get("conversion", {}).items():
        yield f"conversion: {name}", found, _MOST_FOR_CONVERSION[name]
