"""Narrowing MLPs for one task: exact match, parameters, bytes, speed in llama.cpp, and time taken.

Finished arms are kept in --work, so a run can stop and go on.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import tapered
from tapered.analysis.plots import new_axes
from tapered.checkpoint.source import Source
from tapered.configuration.counting import count_parameters, empty_model
from tapered.devices import Compute

from . import served
from .measuring import append_run, hardware, read_runs, table

TUNING = {"answers_only": True, "learning_rate": 5e-4, "per_device_train_batch_size": 16}
CONTROL_SIZE = 0.5
Arm = Callable[[Path], None]  # writes a checkpoint


class Arms:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tuned = args, args.work / "tuned"

    def by_name(self) -> dict[str, Arm]:
        sizes = {f"size-{size}": functools.partial(self.shrink, size=size) for size in (0.7, 0.5, 0.35)}
        return {
            "tuned": self.tune,
            **sizes,
            "size-0.5-seed-1": functools.partial(self.shrink, seed=1),
        }

    def tune(self, out: Path) -> None:
        tapered.train(self.args.model, out, self.args.data, resume=True, **TUNING)

    def shrink(self, out: Path, size: float = CONTROL_SIZE, **options: Any) -> None:
        options |= {"data": self.args.data, "answers_only": True, "heal_tokens": self.args.heal_tokens}
        tapered.convert_checkpoint(self.tuned, out, size=size, overwrite=True, **options)


def measure(arm: Arm, out: Path, test: Path) -> dict[str, Any]:
    started = time.monotonic()
    arm(out)
    seconds = time.monotonic() - started
    scores = tapered.evaluate(out, test, answers_only=True)
    return {
        "arm": out.name,
        "exact_match": scores.exact_match,
        "error": scores.exact_match_error,
        "loss": scores.loss,
        "parameters": count_parameters(empty_model(Source(out).config)),
        "seconds": seconds,
        "threads": torch.get_num_threads(),
    }


def quality_table(runs: dict[str, dict[str, Any]]) -> str:
    tuned = runs["tuned"]
    rows = [
        [
            name,
            f"{100 * run['exact_match']:.1f} ± {100 * run['error']:.1f}",
            f"{run['exact_match'] / (tuned['exact_match'] or 1):.3f}",
            f"{run['loss']:.4f}",
            f"{run['parameters']:,}",
            f"{run['seconds'] / 60:.0f}",
            run["threads"],
        ]
        for name, run in runs.items()
    ]
    return table(["", "exact match", "over tuned", "loss", "parameters", "minutes", "threads"], rows)


def plot(runs: dict[str, dict[str, Any]], path: str) -> None:
    axes, tuned = new_axes("exact match, in percent", "share of the tuned model's parameters"), runs["tuned"]
    ours = sorted(
        (run for name, run in runs.items() if name.startswith("size") or run is tuned), key=lambda r: r["parameters"]
    )
    for label, group in {"tapered": ours, **{name: [run] for name, run in runs.items() if run not in ours}}.items():
        sizes = [run["parameters"] / tuned["parameters"] for run in group]
        shares, errors = ([100 * run[key] for run in group] for key in ("exact_match", "error"))
        axes.errorbar(sizes, shares, errors, marker="o", linestyle="none", capsize=3, label=label)
    axes.axhline(97 * tuned["exact_match"], color="grey", linestyle="--", label="0.97 of the tuned model")
    axes.xaxis.get_major_locator().set_params(integer=False)
    axes.set(xlim=(0.3, 1.05), ylim=(min(axes.get_ylim()[0], 50), 100))
    axes.legend(frameon=False, fontsize="small", loc="lower right")
    axes.figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True, help="rows to tune and heal on")
    parser.add_argument("--test", type=Path, required=True, help="rows to score")
    parser.add_argument("--heal-tokens", type=int, default=400_000)
    parser.add_argument("--work", type=Path, default=Path("runs/task"))
    parser.add_argument("--only", action="append", help="an arm to run, beside tuned (default: all)")
    parser.add_argument(
        "--score", action="append", choices=served.KINDS, help="types of size 0.5 to score in llama-server"
    )
    parser.add_argument("--no-serving", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--plot", help="where to draw exact match against size")
    args = parser.parse_args()
    arms, record = Arms(args).by_name(), args.work / "runs.jsonl"
    if unknown := set(args.only or ()) - arms.keys():
        parser.error(f"there is no arm {unknown.pop()}. Use: {', '.join(arms)}")
    job = [args.model, args.data, str(args.test), args.heal_tokens]
    if any(run["job"] != job for run in read_runs(record)):
        parser.error(f"{args.work} holds runs with another model, data or healing. Give another --work")
    for name, arm in arms.items():
        if name in ("tuned", *(args.only or arms)) and name not in [run["arm"] for run in read_runs(record)]:
            append_run(record, measure(arm, args.work / name, args.test) | {"job": job})
    runs = {run["arm"]: run for run in read_runs(record)}
    print(f"{hardware(Compute.pick().device)}\n\n{quality_table(runs)}", flush=True)
    if args.plot:
        plot(runs, args.plot)
    if not args.no_serving:
        folders = [args.work / name for name in runs]
        print(
            served.serving_table(
                folders, args.test, args.work, [f"size-{CONTROL_SIZE}.{kind}" for kind in args.score or ()]
            )
        )


if __name__ == "__main__":
    main()
