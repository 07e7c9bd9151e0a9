"""A task model beside its source in llama.cpp, whose programs must be on PATH: size, exact match and speed.

The files are made once, in --work, and so is each exact match.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import gguf
import torch

import tapered
from tapered.checkpoint.loading import load_model
from tapered.surgery.rebuilding import unshare_weights

from .llama_cpp import llama
from .measuring import hardware, table

KINDS = ("F16", "Q8_0", "Q4_0")
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def quantized(folder: Path, kind: str, work: Path) -> Path:
    if not (file := work / f"{folder.name}.{kind}.gguf").exists():
        tapered.export(folder, file, quantize=kind)
    return file


def exact_match(file: Path, test: Path) -> float:
    """Of llama-server's greedy answers."""
    if not (record := file.with_suffix(f".{test.stem}.json")).exists():
        record.write_text(json.dumps(tapered.evaluate(file, test).exact_match))
    return json.loads(record.read_text())


@torch.no_grad()
def rounded_exact_match(folder: Path, file: Path, test: Path) -> float:
    """With each matrix rounded to its type in `file`, and the arithmetic in torch, which is ten times as fast here.

    Blocks lie along rows, so the file's reordering of the rows of queries and keys changes nothing.
    """
    if not (record := file.with_suffix(f".{test.stem}.rounded.json")).exists():
        model = unshare_weights(load_model(folder, torch.float32))
        types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(file).tensors}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DECI, model.config.num_hidden_layers)
        for name, weight in model.named_parameters():
            kind = types[names.get_name(name, (".weight", ".bias"))]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
        record.write_text(json.dumps(tapered.evaluate(model, test, answers_only=True).exact_match))
    return json.loads(record.read_text())


def speeds(files: Sequence[Path], rounds: int) -> list[tuple[float, float]]:
    """Tokens a second for a prompt and for decoding: the medians, with the files interleaved."""
    options = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-r", 1, "-t", torch.get_num_threads(), "-o", "json"]
    timed = [[json.loads(llama("bench", "-m", file, *options)) for file in files] for _ in range(rounds)]
    return [
        (statistics.median(run[0]["avg_ts"] for run in runs), statistics.median(run[1]["avg_ts"] for run in runs))
        for runs in zip(*timed, strict=True)
    ]


def serving_table(
    folders: Sequence[Path],
    test: Path,
    work: Path,
    scored: Sequence[str],
    kinds: Sequence[str] = KINDS,
    rounds: int = 5,
) -> str:
    """Ratios are to the first folder's file of the same type. `scored` names the files to score in the server too."""
    files = {(folder, kind): quantized(folder, kind, work) for kind in kinds for folder in folders}
    shares = {key: f"{100 * exact_match(file, test):.1f}" for key, file in files.items() if file.stem in scored}
    rounded = {key: f"{100 * rounded_exact_match(key[0], file, test):.1f}" for key, file in files.items()}
    timed = zip(files.items(), speeds(list(files.values()), rounds), strict=True)
    figures = {key: (file.stat().st_size / 1e6, *speed) for (key, file), speed in timed}
    rows = []
    for (folder, kind), own in figures.items():
        cells = [
            f"{value:.1f} ({value / base:.2f})" for value, base in zip(own, figures[folders[0], kind], strict=True)
        ]
        rows.append([folder.name, kind, cells[0], rounded[folder, kind], shares.get((folder, kind), ""), *cells[1:]])
    return table(["", "type", "MB", "exact match", "in llama-server", "prompt tokens a second", "decoding"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the source, and then the models made of it")
    parser.add_argument("--test", type=Path, required=True, help="rows to score")
    parser.add_argument("--work", type=Path, default=Path("runs/served"))
    parser.add_argument("--types", nargs="+", default=KINDS)
    parser.add_argument("--score", nargs="+", default=[], help="files to score in llama-server too, such as half.Q8_0")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print(hardware(torch.device("cpu")), end="\n\n")
    print(serving_table(args.folders, args.test, args.work, args.score, args.types, args.rounds))


if __name__ == "__main__":
    main()
