"""Each feature's time beside the stock model's, and the cost of a telescopic step. Weights are random."""

import argparse
import copy
import functools
import statistics
import warnings
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tapered
from tapered.devices import pick_device, pick_dtype

from .measuring import hardware, in_fresh_process, interleave, ratio, ratio_with_error, table

DECODED_TOKENS = 8


def build(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def share_weights(model: Any, stock: Any) -> None:
    """Where in memory a weight lies changes its speed by a few percent, so each arm reads the stock model's."""
    weights = dict(stock.named_parameters())
    for name, parameter in model.named_parameters():
        if name in weights and weights[name].shape == parameter.shape:
            parameter.data = weights[name].data


@torch.no_grad()
def prefill(model: Any, ids: torch.Tensor) -> None:
    model.eval()(ids, logits_to_keep=1)


def decode(model: Any, ids: torch.Tensor) -> None:
    count = {"max_new_tokens": DECODED_TOKENS, "min_new_tokens": DECODED_TOKENS}
    prompt = ids[:, :1]
    model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **count)


def train_step(model: Any, ids: torch.Tensor) -> None:
    """Forward and backward. The optimiser costs every model the same, and would only pull the ratios towards 1."""
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


def features(config: Any, device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> str:
    half = config.num_hidden_layers // 2
    short, early = copy.deepcopy(config), tapered.taper(config, "uniform")
    short.num_hidden_layers = early.exit_depth = half
    stepped = [256 * max(1, round(width / 256)) for width in tapered.taper(config).widths]
    configs = {
        "stock": config,
        "all features off": tapered.taper(config, "uniform"),
        "cosine widths": tapered.taper(config),
        "cosine, in steps of 256": tapered.taper(config, widths=stepped),
        "DWA 4x5": tapered.taper(config, "uniform", dwa="4x5"),
        "DWA 1x1": tapered.taper(config, "uniform", dwa="1x1"),
        "short stock": short,
        f"exit at {half}": early,
    }
    models, columns = {name: build(arm, device, dtype) for name, arm in configs.items()}, {}
    for model in models.values():
        share_weights(model, models["stock"])
    for task in (prefill, decode, train_step):
        for batch in (1, 8):
            ids = torch.randint(config.vocab_size, (batch, tokens), device=device)
            jobs = {name: functools.partial(task, model, ids) for name, model in models.items()}
            columns[f"{task.__name__}, batch {batch}"] = interleave(jobs, rounds)
    rows = [["stock, in ms", *(f"{1000 * statistics.median(times['stock']):.0f}" for times in columns.values())]]
    for name in (name for name in models if "stock" not in name):
        beside = "short stock" if name.startswith("exit") else "stock"
        rows.append([name, *(ratio_with_error(times[name], times[beside]) for times in columns.values())])
    return table(["", *columns], rows)


def products(config: Any, device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> str:
    """What decoding at batch 8 pays for each weight of an MLP's matrix, at widths near the config's own."""
    hidden, own = config.hidden_size, max(tapered.taper(config, "uniform").widths)
    state, columns = torch.rand(8, hidden, device=device, dtype=dtype), {}
    for width in (own + step for step in (-256, -128, -16, 0, 16, 128, 256)):
        weights = torch.rand(config.num_hidden_layers, width, hidden, device=device, dtype=dtype)
        seconds = interleave({"": lambda weights=weights: [state @ weight.T for weight in weights]}, rounds)[""]
        columns[str(width)] = f"{1e9 * statistics.median(seconds) / weights.numel():.2f}"
    return table(["width", *columns], [["ns a weight", *columns.values()]])


def depth_step(model: Any, ids: torch.Tensor, kind: str, depth: int) -> None:
    model.config.depth_sampler = [depth] if kind == "one pass" else None
    loss = model.train()(ids, labels=ids, use_cache=False).loss
    if kind == "two passes":
        loss = loss + model(ids, labels=ids, use_cache=False, exit_depth=depth).loss
    loss.backward()
    model.zero_grad()


def lone_step(config: Any, device: torch.device, dtype: torch.dtype, shape: tuple[int, int], kind: str) -> None:
    ids = torch.randint(config.vocab_size, shape, device=device)
    depth_step(build(config, device, dtype), ids, kind, config.num_hidden_layers // 2)


def telescopic(config: Any, device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> str:
    """Time is linear in the drawn depth, so the two middle depths give the uniform sampler's mean."""
    config, kinds = tapered.taper(config, "uniform"), ("plain", "one pass", "two passes")
    model, middle = build(config, device, dtype), (config.num_hidden_layers + 1) // 2
    ids = torch.randint(config.vocab_size, (8, tokens), device=device)
    jobs = {kind: lambda kind=kind: [depth_step(model, ids, kind, k) for k in (middle, middle + 1)] for kind in kinds}
    times, rows = interleave(jobs, rounds), []
    for kind in kinds:
        _, used = in_fresh_process(lone_step, config, device, dtype, tuple(ids.shape), kind)
        shares = (f"{ratio(times[kind], times[other]):.3f}" for other in ("plain", "two passes"))
        rows.append(
            [kind, f"{500 * statistics.median(times[kind]):.0f}", *shares, f"{used['gpu_gib'] or used['host_gib']:.2f}"]
        )
    return table(["step", "ms", "over plain", "over two passes", "peak GiB"], rows)


def dwa_memory(config: Any, device: torch.device, dtype: torch.dtype, tokens: int, rounds: int) -> str:
    """Counted in states of `(batch, tokens, hidden)`, from the allocator's own record."""
    config, rows = copy.deepcopy(config), []
    config.vocab_size, config.intermediate_size = 64, 16  # so that little but the states is there to measure
    ids = torch.randint(config.vocab_size, (8, tokens), device=device)
    for layers in (12, 120):
        config.num_hidden_layers = layers
        models = [build(tapered.taper(config, "uniform", dwa=dwa), device, dtype) for dwa in ("none", "4x5", "1x1")]
        for task in (prefill, train_step):
            plain, *peaks = (_peak_bytes(functools.partial(task, model, ids), device) for model in models)
            state = ids.numel() * config.hidden_size * dtype.itemsize
            rows.append([layers, task.__name__, *(f"{(peak - plain) / state:.0f}" for peak in peaks)])
    return table(["layers", "task", "states added by 4x5", "by 1x1"], rows)


def _peak_bytes(job: Any, device: torch.device) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [
        e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()) if e.device_type().name.lower() == device.type
    ]
    return int(torch.tensor(sizes).cumsum(0).max())


def main() -> None:
    parts = {"features": features, "products": products, "telescopic": telescopic, "dwa-memory": dwa_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config is read")
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--tokens", type=int, default=64, help="in a row")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The exit at depth")
    device, dtype = pick_device(args.device), pick_dtype(args.dtype, torch.float32)
    print(f"{hardware(device)}, {dtype}, rows of {args.tokens} tokens\n")
    for name in args.only or parts:
        print(parts[name](AutoConfig.from_pretrained(args.model), device, dtype, args.tokens, args.rounds), flush=True)


if __name__ == "__main__":
    main()
