"""The types that a GGUF file's matrices can have."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import TaperedError, require
from ..progress import progress

BLOCK, LARGE_BLOCK = 32, 256  # the weights of a row that share a scale: in Q8_0 and Q4_0, and in the K-quants
BUILT_IN_TYPES = ("F32", "F16", "BF16", "Q8_0")  # these have one recipe, which the gguf package knows
_PROGRAM = "llama-quantize"


def checked_type(quantize: str) -> str:
    kind = str(quantize).upper()
    known = [name.partition("_")[2] for name in require("gguf", extra="gguf").LlamaFileType.__members__]
    if not kind or (kind not in known and f"{kind}_M" not in known):
        raise TaperedError(f"quantize is {quantize!r}. Give one of llama.cpp's types, such as Q8_0, Q4_0 or Q4_K_M.")
    if kind not in BUILT_IN_TYPES and shutil.which(_PROGRAM) is None:
        raise TaperedError(f"{kind} needs llama.cpp's {_PROGRAM} on PATH. Install llama.cpp, or give Q8_0.")
    return kind


def padded_width(width: int, kind: str | None) -> int:
    """A K-quant falls back to a larger type for rows that do not fill its blocks. A little padding costs less."""
    is_near = kind is not None and "_K" in kind and -width % LARGE_BLOCK <= width // 16
    return width + -width % (LARGE_BLOCK if is_near else BLOCK)


def encoded(name: str, tensor: torch.Tensor, kind: str) -> tuple[np.ndarray, Any]:
    """The tensor's data, and its type."""
    gguf = require("gguf", extra="gguf")
    if tensor.ndim == 1 or name.startswith("position_embd"):  # llama.cpp adds in float32
        kind = "F32"
    elif kind == "Q8_0" and tensor.shape[1] % BLOCK:
        kind = "F16"
    if kind == "F16" and not (tensor := tensor.half()).isfinite().all():
        raise TaperedError(f"{name} does not fit in F16. Give --quantize BF16.")
    stored = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(tensor.float().contiguous().numpy(), stored), stored


def quantize_file(plain: Path, out: Path, kind: str) -> None:
    command, last = [_PROGRAM, str(plain), str(out), kind], ""
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace") as run,
        progress("Quantising", unit="tensor", delay=2) as bar,
    ):
        for line in run.stdout or ():
            if count := re.match(r"\[ *\d+/ *(\d+)\]", line):
                bar.total = int(count[1])
                bar.update()
            last = line.strip() if re.search("error|failed to quantize:|invalid", line, re.IGNORECASE) else last
    if run.returncode:
        raise TaperedError(f"{_PROGRAM} failed: {last[:300] or run.returncode}. Try another type, such as Q8_0.")
