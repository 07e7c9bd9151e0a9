"""Each feature's time beside the stock model's, eager or compiled."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig, StaticCache

import tapered

from ..measuring import interleave, ratio, ratio_error
from ..speed import build, share_weights
from .sizes import Size

ARMS: dict[str, dict[str, Any]] = {
    "cosine widths": {"schedule": "cosine"},
    "exit at half depth": {"schedule": "uniform"},
    "DWA 4x5": {"schedule": "uniform", "dwa": "4x5"},
    "DWA 1x1": {"schedule": "uniform", "dwa": "1x1"},
}
_WARM_UP_CALLS = 3  # CUDA graphs are recorded on the second

Job = Callable[[], object]


def _forward(model: Any, size: Size, is_compiled: bool) -> tuple[Any, torch.Tensor]:
    ids = torch.randint(model.config.vocab_size, size.batch, device=model.device)
    return torch.compile(model, backend=size.backend, dynamic=False) if is_compiled else model, ids


def prefill(model: Any, size: Size, is_compiled: bool) -> Job:
    call, ids = _forward(model.eval(), size, is_compiled)
    return torch.no_grad()(lambda: call(ids, logits_to_keep=1, use_cache=False))


def decoding(model: Any, size: Size, is_compiled: bool) -> Job:
    """Compiled, it is `generate`'s own way: a static cache, and on a GPU, CUDA graphs."""
    length, count = size.decoded
    ids = torch.randint(3, model.eval().config.vocab_size, (1, length), device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "do_sample": False}
    write = functools.partial(model.generate, ids, max_new_tokens=count, min_new_tokens=count, **options)
    if not is_compiled:
        return write
    settings = CompileConfig(backend=size.backend, mode="reduce-overhead" if size.backend == "inductor" else None)
    settings._compile_all_devices = True  # or on a CPU it would silently stay eager
    cache = StaticCache(model.config, length + count)  # a new one each time would have the graphs recorded again
    return lambda: (cache.reset(), write(past_key_values=cache, compile_config=settings))


def training(model: Any, size: Size, is_compiled: bool) -> Job:
    """Forward and backward. The optimiser costs every model the same, and would only pull the ratios towards 1."""
    call, ids = _forward(model.train(), size, is_compiled)
    return lambda: (call(ids, labels=ids, use_cache=False).loss.backward(), model.zero_grad())


TASKS = {"prefill": prefill, "decoding": decoding, "training": training}


def timed(tasks: Sequence[str], arms: Sequence[str], is_compiled: bool, size: Size, device: torch.device) -> Any:
    configs = {"stock": size.timed} | {arm: tapered.taper(size.timed, **ARMS[arm]) for arm in arms}
    if "exit at half depth" in configs:
        configs["exit at half depth"].exit_depth = size.timed.num_hidden_layers // 2
    models = {arm: build(config, device, torch.bfloat16) for arm, config in configs.items()}
    for model in models.values():
        share_weights(model, models["stock"])
    torch._dynamo.config.recompile_limit = 64  # the arms share their code, and past the limit it would run eagerly
    rows = []
    for task in tasks:
        jobs = {arm: TASKS[task](model, size, is_compiled) for arm, model in models.items()}
        graphs = {arm: _warmed_up(job, is_compiled) for arm, job in jobs.items()}
        times = interleave(jobs, size.rounds)
        for arm, seconds in times.items():
            figures = {"ms": 1000 * statistics.median(seconds), "over_stock": ratio(seconds, times["stock"])}
            figures["standard_error"] = ratio_error(seconds, times["stock"])
            rows.append({"task": task, "arm": arm, **figures, **graphs[arm], "seconds": seconds})
    return {"timings": rows}


def _warmed_up(job: Job, is_compiled: bool) -> dict[str, int]:
    counters.clear()
    for _ in range(_WARM_UP_CALLS):
        job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if is_compiled and not counters["stats"]["unique_graphs"]:
        raise RuntimeError("Nothing was compiled, so these times would be eager ones.")
    counts = {"graphs": counters["stats"]["unique_graphs"], "graph_breaks": sum(counters["graph_break"].values())}
    return counts | {"cuda_graphs_skipped": counters["inductor"]["cudagraph_skips"]} if is_compiled else {}
