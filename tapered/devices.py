"""Where to compute, and in what precision."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import psutil
import torch

from .errors import TaperedError

CPU = torch.device("cpu")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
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
    if dtype := _DTYPES.get(str(name).removeprefix("torch.")):
        return dtype
    raise TaperedError(f"dtype is {name!r}. Use one of: auto, {', '.join(_DTYPES)}.")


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
        if (device := args[0].device).type != "mps":
            return function(*args, **kwargs)
        moved: Any = [value.cpu() if torch.is_tensor(value) else value for value in args]
        result: Any = function(*moved, **kwargs)
        args[0].copy_(moved[0])
        return tuple(part.to(device) for part in result) if isinstance(result, tuple) else result.to(device)

    return placed


def require_memory(what: str, needed: int, device: torch.device, fix: str) -> None:
    """Refuse at once a job that needs more bytes than the device has free."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    require_room(f"{what} cannot fit in memory", needed, free, fix)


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
