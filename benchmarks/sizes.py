"""The table and the plots of the runs that `benchmarks.controls` has recorded.

With --time, the checkpoints in that folder are first timed in llama.cpp, whose programs must be on PATH. Do that on an
idle machine. Of the runs of one control at several learning rates, the one that is best on the validation rows stands.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from tapered.analysis.plots import new_axes
from tapered.checkpoint.source import Source
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED

from . import served
from .controls import RECORDS
from .measuring import hardware, minutes_of, read_runs, table

Run = dict[str, Any]

_SOURCE = "tuned"
_TYPE = "Q8_0"
_ROUNDS = 41
_SPEEDS = ("decoding", "prompt", "request")


def best_runs(runs: list[Run]) -> list[Run]:
    """One for each control, largest first, with the learning rates that were tried for it under `rates`."""
    by_control: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        rate = run["settings"].get("learning_rate", 0)
        by_control[run["name"].removesuffix(f"-{rate:.0e}")].append(run)
    chosen = []
    for control, tried in by_control.items():
        best = max(tried, key=lambda run: run["valid"]["exact_match"])
        rates = sorted(run["settings"]["learning_rate"] for run in tried if "learning_rate" in run["settings"])
        chosen.append(best | {"control": control, "rates": rates})
    return sorted(chosen, key=lambda run: -run["parameters"])


def measure_speeds(runs: list[Run], work: Path, test: Path) -> dict[str, Any]:
    """Speeds for each run whose checkpoint is in `work`, all in one interleaved measurement.

    `prompt` and `decoding` are tokens a second. A smaller vocabulary needs more tokens for the same text, so `request`
    is the mean test rows a second that those speeds give, in each model's own tokens.
    """
    names = [run["name"] for run in runs if (work / run["name"] / "config.json").exists()]
    files = [served.quantized(work / name, _TYPE, work) for name in names]
    speeds = {}
    for name, file, (prompt, decoding) in zip(names, files, served.speeds(files, _ROUNDS), strict=True):
        prompt_tokens, answer_tokens = mean_tokens(work / name, test)
        speeds[name] = {
            "megabytes": file.stat().st_size / 1e6,
            "prompt": prompt,
            "decoding": decoding,
            "request": 1 / (prompt_tokens / prompt + answer_tokens / decoding),
        }
    return {"hardware": hardware(torch.device("cpu")), "threads": torch.get_num_threads(), "speeds": speeds}


def mean_tokens(checkpoint: Path, test: Path) -> tuple[float, float]:
    """In a prompt, and in an answer."""
    source = Source(checkpoint)
    rows = read_task_rows(test, source.tokenizer, source.config, None)
    in_prompts = int((rows.pairs[:, 1] == IGNORED).sum())
    return in_prompts / len(rows), (rows.token_count - in_prompts) / len(rows)


def add_ratios(runs: list[Run], speeds: dict[str, dict[str, float]]) -> None:
    """Give each run its size, its share of the score and any speeds, all over the tuned source's."""
    source = next(run for run in runs if run["name"] == _SOURCE)
    for run in runs:
        run["size"] = run["parameters"] / source["parameters"]
        run["kept"] = run["test"]["exact_match"] / source["test"]["exact_match"]
        if run["name"] in speeds and _SOURCE in speeds:
            for kind in _SPEEDS:
                run[kind] = speeds[run["name"]][kind] / speeds[_SOURCE][kind]


def summary(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        test = run["test"]
        rows.append(
            [
                run["control"],
                f"{run['size']:.2f}",
                f"{100 * run['valid']['exact_match']:.1f}",
                f"{100 * test['exact_match']:.1f} ± {100 * test['error']:.1f}",
                f"{run['kept']:.2f}",
                *(f"{run[kind]:.1f}" if kind in run else "" for kind in _SPEEDS),
                minutes_of(run),
                ", ".join(f"{rate:g}" for rate in run["rates"]),
            ]
        )
    return table(["run", "size", "validation", "test", "kept", *_SPEEDS, "minutes", "rates tried"], rows)


def plot(runs: list[Run], field: str, label: str, path: Path) -> None:
    """Exact match against one field, for the runs that have it. Trials of a listed `cut` are left to the table."""
    axes = new_axes("exact match, in percent", label)
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        cut = run["settings"].get("cut")
        if field in run and cut in (None, "all"):
            groups["tapered, --cut all" if cut else run["control"]].append(run)
    for name, group in groups.items():
        shares = [100 * run["test"]["exact_match"] for run in group]
        errors = [100 * run["test"]["error"] for run in group]
        axes.errorbar([run[field] for run in group], shares, errors, marker="o", linestyle="", capsize=3, label=name)
    axes.xaxis.get_major_locator().set_params(integer=False)
    axes.set_xlim(left=0)
    axes.legend(fontsize="small")
    axes.figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, default=RECORDS / "snips.jsonl")
    parser.add_argument("--time", type=Path, metavar="WORK", help="the folder of the checkpoints to time")
    parser.add_argument("--test", type=Path, help="with --time, the rows whose lengths make a request")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="where to draw the two plots")
    args = parser.parse_args()
    if args.time and not args.test:
        parser.error("--time needs the rows that make a request. Give --test")
    runs = best_runs(read_runs(args.record))
    if _SOURCE not in [run["name"] for run in runs]:
        parser.error(f"{args.record} has no run called {_SOURCE}. Run that with benchmarks.controls first")

    timings = args.record.with_name(f"{args.record.stem}-speeds.json")
    if args.time:
        timings.write_text(json.dumps(measure_speeds(runs, args.time, args.test), indent=2) + "\n")
    add_ratios(runs, json.loads(timings.read_text())["speeds"] if timings.exists() else {})
    print(summary(runs))
    if args.plots:
        task = args.record.stem
        plot(runs, "size", "share of the tuned model's parameters", args.plots / f"{task}-size.png")
        plot(runs, "request", f"speed in llama.cpp at {_TYPE}, over the tuned model", args.plots / f"{task}-speed.png")


if __name__ == "__main__":
    main()
