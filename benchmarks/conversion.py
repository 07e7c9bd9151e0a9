"""Perplexity, time and memory of each way to remove the neurons that the default cosine taper removes. It resumes."""

import argparse
import math
import shlex
import time
from pathlib import Path
from typing import Any

import torch

import tapered
from tapered.checkpoint.loading import load_model
from tapered.devices import Compute, pick_device

from .measuring import append_run, hardware, in_fresh_process, read_runs, table
from .protocol import WINDOWS, add_texts, losses, windows
from .pruning import activation_moments, prune

BASELINES = ("source", "activation", "flap")
ARMS = (*BASELINES, "cosine", "measured", "uniform", "reversed", "healed")


def moments_of(name: str, args: argparse.Namespace) -> tuple[list[list[list[float]]], float]:
    """The baselines' statistics, and the seconds of the one forward pass that gathers them, in conversion's dtype."""
    compute, text = Compute.pick(args.device), windows(name, args.calibration, WINDOWS["calibration"])
    model = load_model(name, torch.float32).to(compute.device)
    with compute.autocast():
        activation_moments(model, text[:1])  # to warm up
        started = time.perf_counter()
        moments = [layer.tolist() for layer in activation_moments(model, text)]
    return moments, time.perf_counter() - started


def options_of(arm: str, name: str, args: argparse.Namespace) -> dict[str, Any]:
    plan = tapered.plan(name)
    budget = sum(map(min, plan.widths, plan.source_widths)) / sum(plan.source_widths)
    return {"data": [args.calibration]} | {
        "cosine": {},
        "measured": {"schedule": "measured", "budget": round(budget, 6)},
        "uniform": {"schedule": "uniform", "budget": round(budget, 6)},
        "reversed": {"reverse": True},
        "healed": {"data": [args.calibration, *args.heal_data], "heal_tokens": args.heal_tokens},
    }[arm]


def as_command(name: str, out: str, options: dict[str, Any]) -> str:
    words = ["tapered", "convert", name, out]
    for option, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)


def run_arm(arm: str, name: str, args: argparse.Namespace, shared: dict[str, Any]) -> dict[str, Any]:
    device = pick_device(args.device)
    if arm in BASELINES:
        if "moments" not in shared:
            (shared["moments"], seconds), used = in_fresh_process(moments_of, name, args)
            shared["used"] = used | {"seconds": seconds}
        model, used = load_model(name, torch.float32).to(device), shared["used"]
        if arm != "source":
            prune(model, tapered.plan(name).widths, [torch.tensor(m, device=device) for m in shared["moments"]], arm)
    else:
        out, options = str(args.out / f"{Path(name).name}-{arm}"), options_of(arm, name, args)
        settings = {"command": as_command(name, out, options), "overwrite": True, "device": args.device}
        _, used = in_fresh_process(tapered.convert_checkpoint, name, out, **options | settings)
        model = load_model(out, torch.float32).to(device)
        used |= {"heal_tokens": options.get("heal_tokens")}
    machine = f"{hardware(device)}, fitting in {Compute.pick(args.device).dtype}"
    return {"model": name, "arm": arm, "losses": losses(model, name, args), "hardware": machine} | used


def describe(runs: list[dict[str, Any]]) -> str:
    by_arm, rows = {run["arm"]: run for run in runs}, []
    source, activation = by_arm["source"], by_arm["activation"]
    for run in (by_arm[arm] for arm in ARMS if arm in by_arm):
        triples = list(zip(run["losses"], source["losses"], activation["losses"], strict=True))
        rows.append(
            [
                f"healed on {run['heal_tokens']:,} tokens" if run["arm"] == "healed" else run["arm"],
                *(f"{math.exp(loss):.2f}" for loss in run["losses"]),
                ", ".join(f"{(loss - base) / (worst - base):.2f}" for loss, base, worst in triples),
                f"{run['seconds']:.0f}",
                f"{run['seconds'] / source['seconds']:.1f}",
                f"{run['host_gib']:.1f}",
            ]
        )
    header = ["", "wiki", "novel", "share of activation pruning's added loss", "seconds", "forward passes", "peak GiB"]
    return f"{source['model']} ({source['hardware']})\n\n{table(header, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
    add_texts(parser, "calibration", "wiki", "novel")
    parser.add_argument("--heal-data", action="append", default=[], help="more text to heal on")
    parser.add_argument("--heal-tokens", type=int, default=200_000)
    parser.add_argument("--arms", type=lambda text: text.split(","), default=ARMS[3:], help="beside the baselines")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--device")
    args = parser.parse_args()
    record = args.out / "conversion.jsonl"
    for name in args.models:
        done, shared = {run["arm"] for run in read_runs(record) if run["model"] == name}, {}
        for arm in (arm for arm in (*BASELINES, *args.arms) if arm not in done):
            append_run(record, run_arm(arm, name, args, shared))
        print(describe([run for run in read_runs(record) if run["model"] == name]), flush=True)


if __name__ == "__main__":
    main()
