"""What the benchmarks share: interleaved timing, peak memory, recorded runs and tables."""

import json
import multiprocessing
import os
import platform
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from tapered.checkpoint.output import work_folder


def hardware(device: torch.device) -> str:
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    return f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}"


def interleave(jobs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each job's seconds in each round, after one to warm up. The order turns round, so that drift favours none."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for index in range(rounds + 1):
        for name in list(jobs)[:: 1 if index % 2 else -1]:
            started = time.perf_counter()
            jobs[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def ratio(ours: Sequence[float], other: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, other, strict=True))


def ratio_error(ours: Sequence[float], other: Sequence[float]) -> float:
    """The ratio's standard error, over resampled rounds."""
    ratios, rng = [a / b for a, b in zip(ours, other, strict=True)], random.Random(0)
    return statistics.stdev(statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(1000))


def ratio_with_error(ours: Sequence[float], other: Sequence[float]) -> str:
    return f"{ratio(ours, other):.3f} ± {ratio_error(ours, other):.3f}"


def in_fresh_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, dict[str, float]]:
    """The function's result, and its seconds and peak memory. Host memory is anonymous: mapped files do not count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, function, args, kwargs).result()


def _watched(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, float]]:
    process, peak, done = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    result = function(*args, **kwargs)
    done.set()
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return result, {"seconds": time.perf_counter() - started, "host_gib": peak / 2**30, "gpu_gib": on_gpu / 2**30}


def read_runs(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_run(path: Path, run: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(run) + "\n")


def record_new_runs(path: Path, names: Iterable[str], run: Callable[[str], dict[str, Any]]) -> None:
    """Append each run as it ends. The file is read anew each time, since another process may share the work."""
    for name in names:
        if name not in [recorded["name"] for recorded in read_runs(path)]:
            append_run(path, run(name))


def processor_minutes(job: Callable[[], object], out: Path) -> float | None:
    """Run a job that writes `out`. If it resumes an earlier one, the whole time is not known."""
    is_resumed = work_folder(out).exists()
    started = time.process_time()
    job()
    return None if is_resumed else round((time.process_time() - started) / 60, 1)


def minutes_of(run: dict[str, Any]) -> str:
    return "" if run["processor_minutes"] is None else f"{run['processor_minutes']:.0f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"
