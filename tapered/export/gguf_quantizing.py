"""The types that a GGUF file's matrices can have."""

import errno
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..configuration.quantized_blocks import BLOCK, LARGE_BLOCK
from ..errors import TaperedError, require
from ..progress import progress

BUILT_IN_TYPES = ("F32", "F16", "BF16", "Q8_0")  # these have one recipe, which the gguf package knows
_PROGRAM = "llama-quantize"
# llama-quantize makes these only from a matrix of each weight's importance, which it must be given.
_NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S")


def checked_type(quantize: str) -> str:
    """llama.cpp's name for the type, once it is known that a file of it can be made here."""
    kind = str(quantize).upper()
    known = [name.partition("_")[2] for name in require("gguf", extra="gguf").LlamaFileType.__members__]
    if not kind or (kind not in known and f"{kind}_M" not in known):
        raise TaperedError(f"quantize is {quantize!r}. Give one of llama.cpp's types, such as Q8_0, Q4_0 or Q4_K_M.")
    if kind in BUILT_IN_TYPES:
        return kind
    if kind in _NEED_IMPORTANCE:
        raise TaperedError(
            f"{kind} needs an importance matrix. Export with no --quantize, and run llama-imatrix and {_PROGRAM}."
        )
    if shutil.which(_PROGRAM) is None:
        raise TaperedError(f"{kind} needs llama.cpp's {_PROGRAM} on PATH. Install llama.cpp, or give Q8_0.")
    usage = subprocess.run([_PROGRAM, "--help"], capture_output=True, text=True, errors="replace").stdout
    if not re.search(rf"\bor +{kind} ", usage):
        raise TaperedError(f"This {_PROGRAM} cannot make {kind}. Give a type that `{_PROGRAM} --help` lists.")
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
    if kind == "F16" and not tensor.half().isfinite().all():
        raise TaperedError(f"{name} does not fit in F16. Give --quantize BF16.")
    stored = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(tensor.float().contiguous().numpy(), stored), stored


def quantize_file(plain: Path, out: Path, kind: str) -> None:
    """Have llama.cpp make a file of a type that has a recipe of its own."""
    command = [_PROGRAM, str(plain), str(out), kind]
    last_error = ""
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace") as run,
        progress("Quantising", unit="tensor", delay=2) as bar,
    ):
        for line in run.stdout or ():
            count = re.match(r"\[ *\d+/ *(\d+)\]", line)
            if count:
                bar.total = int(count[1])
                bar.update()
            if re.search("error|failed to quantize:|invalid", line, re.IGNORECASE):
                last_error = line.strip()
    if run.returncode and "iostream error" in last_error:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # all that it says of a write that failed
    if run.returncode:
        cause = last_error[:300] or run.returncode
        raise TaperedError(f"{_PROGRAM} failed: {cause}. Try another type, such as Q8_0.")
