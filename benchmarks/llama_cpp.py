"""Exports each model to GGUF, and checks it in llama.cpp, whose programs must be on PATH."""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tapered
from tapered.checkpoint.loading import load_model, load_tokenizer

from .measuring import table

WINDOWS, LENGTH, ROUNDS = 8, 512, 3
PROMPT = "The capital of France is"


def llama(program: str, *options: Any) -> str:
    command = [f"llama-{program}", *map(str, options)]
    return subprocess.run(command, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


@torch.no_grad()
def perplexities(name: str, gguf: Path, text: Path, ids: list[int]) -> tuple[float, float]:
    """Ours and llama.cpp's, over the second half of each window, which is what it scores."""
    model, half, saved = load_model(name, torch.float32), LENGTH // 2, gguf.with_suffix(".scores")
    windows = torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    targets = windows[:, half + 1 :].flatten()
    logits = torch.cat([model(window[None], logits_to_keep=half).logits[0, :-1] for window in windows])
    # Its log can be cut short at exit, so read the file of log-probabilities.
    llama("perplexity", "-m", gguf, "-f", text, "-c", LENGTH, "--chunks", WINDOWS, "--kl-divergence-base", saved)
    layout = np.dtype([("scale", "f4"), ("least", "f4"), ("levels", "u2", -(-model.config.vocab_size // 2) * 2)])
    rows = np.memmap(saved, layout, mode="r", offset=20 + 4 * windows.numel())
    theirs = rows["levels"][np.arange(len(rows)), targets.numpy()] * rows["scale"] + rows["least"]
    ours = logits.log_softmax(-1)
    ours = ours[range(len(ours)), targets].maximum(ours.amax(-1) - 16)  # the file holds nothing lower
    return math.exp(-ours.mean()), math.exp(-theirs.mean())


def decoding_speeds(files: list[Path]) -> list[float]:
    """Tokens a second, with the files interleaved."""
    options = ["-p", 0, "-n", 64, "-r", 2, "-t", torch.get_num_threads(), "-o", "json"]
    rounds = [[json.loads(llama("bench", "-m", file, *options))[0]["avg_ts"] for file in files] for _ in range(ROUNDS)]
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="whose tokenizers add no first token")
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text, rows = Path(folder, "text.txt"), []
        text.write_text(args.text.read_text()[: 10 * WINDOWS * LENGTH].strip())
        files = [Path(folder, f"{index}.gguf") for index in range(len(args.models))]
        for name, gguf in zip(args.models, files, strict=True):
            tapered.export(name, gguf, format="gguf")
            ids = load_tokenizer(name)(text.read_text()).input_ids
            theirs = json.loads(llama("tokenize", "-m", gguf, "-f", text, "--ids", "--log-disable", "--no-escape"))
            written = llama("completion", "-m", gguf, "-p", PROMPT, "-n", 16, "--temp", 0, "-no-cnv").strip()
            rows.append(
                [name, theirs == ids, *(f"{p:.2f}" for p in perplexities(name, gguf, text, ids)), repr(written)]
            )
        rows = [[*row, f"{speed:.1f}"] for row, speed in zip(rows, decoding_speeds(files), strict=True)]
    print(table(["model", "same tokens", "our perplexity", "llama.cpp's", "its text", "tokens a second"], rows))


if __name__ == "__main__":
    main()
