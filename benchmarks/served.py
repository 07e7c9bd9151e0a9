"""A checkpoint as llama.cpp serves it. Its programs must be on PATH."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tapered

from .llama_cpp import llama

_SLOTS = 8


def gguf(folder: Path, kind: str) -> Path:
    """The checkpoint as a file of this type, such as F16 or Q4_0. It is made once, beside the folder."""
    exported, file = (folder.with_name(f"{folder.name}{ending}.gguf") for ending in ("", f".{kind}"))
    if not exported.exists():
        tapered.export(folder, exported)
    if not file.exists():
        llama("quantize", exported, partial := file.with_suffix(".partial"), kind)
        partial.rename(file)
    return file


def exact_match(file: Path, rows: list[dict[str, str]]) -> float:
    """The share of `prompt`s to which llama-server's greedy answer is the `completion`."""
    with _server(file) as address, ThreadPoolExecutor(_SLOTS) as pool:

        def matches(row: dict[str, str]) -> bool:
            body = {"prompt": row["prompt"], "temperature": 0, "n_predict": len(row["completion"].encode()) + 2}
            with urllib.request.urlopen(f"{address}/completion", json.dumps(body).encode()) as reply:
                return json.load(reply)["content"].strip() == row["completion"].strip()

        return sum(pool.map(matches, rows)) / len(rows)


@contextlib.contextmanager
def _server(file: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    options = ["-m", file, "--host", host, "--port", port, "-np", _SLOTS, "-c", 8192, "-t", torch.get_num_threads()]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["llama-server", *map(str, options)], **quiet) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(urllib.error.URLError), urllib.request.urlopen(f"http://{host}:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://{host}:{port}"
        finally:
            server.terminate()
