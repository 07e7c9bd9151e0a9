"""Where to compute, and in what precision."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import psutil
import torch

from .errors import TaperedError

CPU = torch.device("cpu")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_CGROUP = Path("/sys/fs/cgroup")
# In the second and the first version of Linux's control groups.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or a CUDA GPU if there is one."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(1, device=name).to("cpu").to(name).device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        raise TaperedError(f"The device {str(name)!r} is not available. Use cpu, or a GPU that torch sees.") from error


def pick_dtype(name: str | torch.dtype | None, default: torch.dtype | None) -> torch.dtype:
    if name in (None, "auto"):
        return default or torch.float32
    short_name = str(name).removeprefix("torch.")
    if short_name not in _DTYPES:
        raise TaperedError(f"dtype is {name!r}. Use one of: auto, {', '.join(_DTYPES)}.")
    return _DTYPES[short_name]


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def off_mps(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Apple's GPUs lack most of `torch.linalg`, so for tensors there the function runs on the CPU.

    Its first argument is a tensor, which it may change in place, and it returns a tensor or a tuple of them.
    """

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        if device.type != "mps":
            return function(*args, **kwargs)
        moved: Any = [value.cpu() if torch.is_tensor(value) else value for value in args]
        result: Any = function(*moved, **kwargs)
        args[0].copy_(moved[0])
        return tuple(part.to(device) for part in result) if isinstance(result, tuple) else result.to(device)

    return placed


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take there."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # torch reuses its own cache
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_room_in_container()])


def _room_in_container() -> list[int]:
    """What is left under a container's limit, if there is one. psutil sees only the whole machine."""
    for limit_file, statistics_file, used_field in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # there is no such file, or its limit is "max"
            limit = int((_CGROUP / limit_file).read_text())
            statistics = dict(line.split() for line in (_CGROUP / statistics_file).read_text().splitlines())
            return [max(0, limit - int(statistics[used_field]))]  # the cache of files gives way, and is not counted
    return []


def require_memory(what: str, needed: int, device: torch.device, fix: str) -> None:
    """Refuse at once a job that needs more bytes than the device has free."""
    require_room(f"{what} cannot fit in memory", needed, free_memory(device), fix)


def require_room(problem: str, needed: int, free: int, fix: str) -> None:
    if needed > free:
        raise TaperedError(f"{problem}: it needs {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} are free. {fix}")


@dataclass(frozen=True)
class Compute:
    """A device, and the dtype of the matrix products on it. Weights at work and the residual stream are float32."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @classmethod
    def pick(cls, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None) -> "Compute":
        place = pick_device(device)
        precision = pick_dtype(dtype, torch.bfloat16 if has_fast_bfloat16(place) else torch.float32)
        if precision == torch.float16:
            raise TaperedError("Activations can overflow float16 while fitting. Use --dtype bfloat16 or float32.")
        return cls(place, precision)

    def autocast(self, cache: bool = False) -> torch.autocast:
        """`cache` keeps a cast copy of every weight used, which is only right for weights that stay in place."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=cache)
