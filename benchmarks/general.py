"""A general model with a tenth less, healed on running text, in bits per byte, which compare across vocabularies.

Every model is scored on the text of the source's windows. A run is appended to --record as it ends, and not repeated.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

import tapered
from tapered.checkpoint.loading import load_model, load_tokenizer

from .controls import RECORDS, SOURCE
from .measuring import hardware, minutes_of, processor_minutes, read_runs, record_new_runs, table
from .protocol import WINDOWS, add_texts, windows

_SIZE = 0.9
_HEAL_TOKENS = 200_000
_TEXTS = ("wiki", "novel")
_RUNS = ("source", "all")


@torch.no_grad()
def bits_per_byte(checkpoint: str | Path, source: str | Path, source_windows: torch.Tensor) -> float:
    """Of all that follows the first token of each window, however the checkpoint's tokenizer splits it."""
    model = load_model(checkpoint, torch.float32).eval()
    tokenizer = load_tokenizer(checkpoint)
    source_tokenizer = load_tokenizer(source)
    nats = 0.0
    byte_count = 0
    for window in source_windows:
        given, scored = (source_tokenizer.decode(part) for part in (window[:1], window[1:]))
        given_ids, scored_ids = tokenizer([given, scored], add_special_tokens=False).input_ids
        ids = torch.tensor([given_ids + scored_ids])
        labels = torch.tensor([[-100] * len(given_ids) + scored_ids])
        nats += model(ids, labels=labels).loss.item() * len(scored_ids)
        byte_count += len(scored.encode())
    return nats / math.log(2) / byte_count


def run(name: str, args: argparse.Namespace) -> dict[str, Any]:
    checkpoint = SOURCE if name == "source" else args.work / name
    minutes = None
    if name != "source":
        options = {"size": _SIZE, "cut": "all", "heal_tokens": _HEAL_TOKENS, "data": args.data, "overwrite": True}
        minutes = processor_minutes(lambda: tapered.convert_checkpoint(SOURCE, checkpoint, **options), args.work / name)
    model = load_model(checkpoint)
    scores = {
        text: bits_per_byte(checkpoint, SOURCE, windows(SOURCE, getattr(args, text), WINDOWS[text])) for text in _TEXTS
    }
    return {
        "name": name,
        "parameters": model.num_parameters(),
        "vocab_size": model.config.vocab_size,
        "bits_per_byte": scores,
        "processor_minutes": minutes,
        "hardware": hardware(torch.device("cpu")),
    }


def summary(runs: list[dict[str, Any]]) -> str:
    rows = []
    for each in runs:
        scores = [f"{each['bits_per_byte'][text]:.3f}" for text in _TEXTS]
        counts = [f"{each[field]:,}" for field in ("parameters", "vocab_size")]
        rows.append([each["name"], *counts, *scores, minutes_of(each)])
    return table(["run", "parameters", "vocabulary", *_TEXTS, "minutes"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="text to calibrate and heal on")
    add_texts(parser, *_TEXTS)
    parser.add_argument("--work", type=Path, default=Path("runs/general"), help="where the checkpoints go")
    parser.add_argument("--record", type=Path, default=RECORDS / "general.jsonl")
    args = parser.parse_args()
    record_new_runs(args.record, _RUNS, lambda name: run(name, args))
    print(summary(read_runs(args.record)))


if __name__ == "__main__":
    main()
