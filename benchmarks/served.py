"""A task model beside its source in llama.cpp, whose programs must be on PATH: size, exact match and speed.

The files are made once, in --work, and so is each exact match.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import torch

import tapered
from tapered.checkpoint.loading import load_model
from tapered.checkpoint.source import Source
from tapered.data import read_task_rows
from tapered.data.examples import IGNORED
from tapered.progress import progress
from tapered.surgery.rebuilding import unshare_weights

from .llama_cpp import llama
from .measuring import hardware, table

KINDS = ("F16", "Q8_0", "Q4_0")
SLOTS = 64  # rows at once, since a batch makes far better use of a CPU
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def quantized(folder: Path, kind: str, work: Path) -> Path:
    if not (file := work / f"{folder.name}.{kind}.gguf").exists():
        tapered.export(folder, file, quantize=kind)
    return file


@contextlib.contextmanager
def server(file: Path, context: int) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["-m", file, "--port", port, "-np", SLOTS, "-c", SLOTS * context, "-t", torch.get_num_threads()]
    options += ["--host", "127.0.0.1", "--cache-ram", 0, "--threads-http", SLOTS + 2, "-fa", "off"]
    with subprocess.Popen(["llama-server", *map(str, options)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    _ask(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _ask(address: str, **body: Any) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(address, json.dumps(body).encode() if body else None) as response:
        return json.load(response)


def exact_match(folder: Path, file: Path, test: Path) -> float:
    """Of llama-server's greedy answers, for rows with one answer each. It must also stop by itself."""
    record = file.with_suffix(f".{test.stem}.json")
    if not record.exists():
        source = Source(folder)
        rows = read_task_rows(test, source.tokenizer, source.config, None)

        def matches(index: int) -> bool:
            ids, labels = rows[index].values()
            prompt, answer = ids[labels == IGNORED].tolist(), ids[labels != IGNORED].tolist()
            settings = {"n_predict": len(answer) + 4, "samplers": ["top_k"], "top_k": 1}
            try:
                reply = _ask(f"{address}/completion", prompt=prompt, **settings)
            except urllib.error.HTTPError as error:
                warnings.warn(f"Row {index} counts as wrong. The server said: {error.read().decode()}", stacklevel=1)
                return False
            return (
                reply["stop_type"] == "eos" and reply["content"].strip() == source.tokenizer.decode(answer[:-1]).strip()
            )

        with server(file, int(rows.lengths.max()) + 8) as address, ThreadPoolExecutor(SLOTS) as pool:
            record.write_text(
                json.dumps(list(progress(file.name, pool.map(matches, range(len(rows))), total=len(rows))))
            )
    return statistics.mean(json.loads(record.read_text()))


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
    shares = {key: f"{100 * exact_match(key[0], file, test):.1f}" for key, file in files.items() if file.stem in scored}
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
