"""What the default cosine taper costs at equal size, and how much healing wins back.

The control is the source, with its own widths, healed by the same command. A run is appended to --record as it ends,
and not repeated. A checkpoint that is in --work already is only scored.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import tapered
from tapered.analysis.plots import new_axes
from tapered.checkpoint.loading import load_model
from tapered.devices import CPU
from tapered.inference.closeness import closeness
from tapered.surgery.neurons import Neurons

from .controls import RECORDS, SOURCE
from .measuring import hardware, minutes_of, processor_minutes, read_runs, record_new_runs, table
from .protocol import WINDOWS, add_texts, losses, windows

Run = dict[str, Any]
_TEXTS = ("wiki", "novel")
_RUNS = ("source", "no-data", "cosine-0", "cosine-50000", "cosine-200000", "cosine-1000000", "keep-1000000")
_LABELS = {"cosine": "cosine widths", "keep": "the source, healed alike"}


def options_of(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """A name is a schedule and the tokens to heal on, and then any share of them that the source writes."""
    if name == "no-data":
        return {}
    schedule, tokens, *share = name.split("-")
    options = {"schedule": schedule, "data": args.data, "heal_tokens": int(tokens)}
    return options | ({"written_share": float(share[0])} if share else {})


def silence_added_neurons(model: Any, source: Any) -> None:
    for layer, width in zip(model.base_model.decoder_layers, source.config.widths, strict=True):
        neurons = Neurons(layer, model.config.family.mlp)
        neurons.outgoing()[:, width : neurons.width] = 0


def run(name: str, args: argparse.Namespace) -> Run:
    source = load_model(SOURCE, torch.float32)
    if name == "source":
        return {"name": name, "losses": losses(source, SOURCE, args)}
    out = args.work / name
    minutes = None
    if not out.exists():
        minutes = processor_minutes(lambda: tapered.convert_checkpoint(SOURCE, out, **options_of(name, args)), out)

    model = load_model(out, torch.float32)
    batches = [windows(SOURCE, getattr(args, text), WINDOWS[text]).split(2) for text in _TEXTS]
    compared = [closeness(model, source, each, CPU) for each in batches]
    record = {
        "name": name,
        "losses": losses(model, SOURCE, args),
        "divergences": [each.divergence for each in compared],
        "agreements": [each.agreement for each in compared],
    }
    if name.startswith("cosine") and options_of(name, args)["heal_tokens"]:
        silence_added_neurons(model, source)
        record["losses_without_added_neurons"] = losses(model, SOURCE, args)
    return record | {"processor_minutes": minutes, "hardware": hardware(CPU)}


def added(run: Run, over: list[float], field: str = "losses") -> list[float]:
    return [loss - base for loss, base in zip(run[field], over, strict=True)]


def summary(runs: list[Run], source: Run) -> str:
    def pair(values: list[float], form: str = ".3f") -> str:
        return ", ".join(format(value, form) for value in values)

    rows = []
    for each in runs:
        silenced = "losses_without_added_neurons"
        worth = pair(added(each, each["losses"], silenced)) if silenced in each else ""
        figures = [pair(added(each, source["losses"])), pair(each["divergences"]), pair(each["agreements"], ".1%")]
        rows.append([each["name"], *figures, worth, minutes_of(each)])
    return table(["run", "added loss", "divergence", "agreement", "worth of the added neurons", "minutes"], rows)


def plot(runs: list[Run], source: Run, path: Path) -> None:
    axes = new_axes("loss over the source's, in nats", "tokens of healing")
    for schedule, style in (("cosine", "o-"), ("keep", "s--")):
        named = [each["name"].split("-") for each in runs]
        points = sorted(
            (int(parts[1]), added(each, source["losses"]))
            for parts, each in zip(named, runs, strict=True)
            if len(parts) == 2 and parts[0] == schedule
        )
        if schedule == "keep":
            points.insert(0, (0, [0.0] * len(_TEXTS)))
        for index, text in enumerate(_TEXTS):
            tokens = [count for count, _ in points]
            values = [each[index] for _, each in points]
            axes.plot(tokens, values, style, color=f"C{index}", markersize=4, label=f"{text}, {_LABELS[schedule]}")
    axes.axhline(0, color="grey", linewidth=1)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.legend(frameon=False, fontsize="small")
    axes.figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", action="append", required=True, help="text to calibrate and heal on")
    add_texts(parser, *_TEXTS)
    parser.add_argument("--runs", type=lambda text: text.split(","), default=_RUNS, help="such as cosine-200000-0.5")
    parser.add_argument("--work", type=Path, default=Path("runs/reallocation"), help="where the checkpoints go")
    parser.add_argument("--record", type=Path, default=RECORDS / "reallocation.jsonl")
    parser.add_argument("--plot", type=Path, help="where to draw added loss against the tokens of healing")
    args = parser.parse_args()
    record_new_runs(args.record, ["source", *args.runs], lambda name: run(name, args))
    runs = {each["name"]: each for each in read_runs(args.record)}
    source = runs.pop("source")
    print(summary(list(runs.values()), source))
    if args.plot:
        plot(list(runs.values()), source, args.plot)


if __name__ == "__main__":
    main()
