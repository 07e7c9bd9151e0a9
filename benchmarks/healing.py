"""End-to-end healing beside layer-by-layer healing for the same time, from one converted checkpoint."""

import argparse
import itertools
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.conversion.healing import heal
from tapered.conversion.streaming import LayerStream
from tapered.data import tokenize
from tapered.devices import Compute
from tapered.surgery.rebuilding import unshare_weights

from .measuring import hardware, table
from .protocol import add_texts, losses


def heal_by_layer(student: Any, teacher: Any, windows: torch.Tensor, seconds: float, compute: Compute) -> None:
    """Train each cut layer in turn, attention too, to give the source's next state from the student's own."""
    deadline = time.perf_counter() + seconds
    cut = [
        i for i, (new, old) in enumerate(zip(student.config.widths, teacher.config.widths, strict=True)) if new < old
    ]
    with torch.no_grad():
        source = LayerStream(teacher, windows, compute)
        for layer in teacher.base_model.decoder_layers[: cut[0]]:
            source.advance(layer)
        ours = source.fork()
    for index in range(cut[0], cut[-1] + 1):
        layer, started = student.base_model.decoder_layers[index], time.perf_counter()
        allowed = max(deadline - started, 1e-9) / (cut[-1] + 1 - index)
        with torch.no_grad():
            source.advance(teacher.base_model.decoder_layers[index])
        optimizer = torch.optim.Adam(layer.parameters(), betas=(0.9, 0.95), eps=1e-12)
        for batch in itertools.cycle(torch.randperm(len(ours.states)).tolist()):
            if (left := 1 - (time.perf_counter() - started) / allowed) <= 0:
                break
            optimizer.param_groups[0]["lr"] = 5e-4 * left
            target = source.states[batch].to(compute.device)
            error = (ours.call(layer, ours.states[batch]) - target) / target.norm(dim=-1, keepdim=True)
            error.square().sum(-1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            ours.advance(layer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("converted")
    add_texts(parser, "wiki", "novel")
    parser.add_argument("--data", action="append", required=True)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--text-share", type=float, action="append", help="of the end-to-end target (default: 0)")
    parser.add_argument("--device")
    args = parser.parse_args()
    compute = Compute.pick(args.device)
    teacher = load_model(args.source, torch.float32).to(compute.device)
    text = tokenize(args.data, load_tokenizer(args.source), teacher.config.vocab_size).split(args.tokens // 512, 512, 1)

    def row(name: str, method: Any) -> list[str]:
        student, started = (
            unshare_weights(load_model(args.converted, torch.float32)).to(compute.device),
            time.perf_counter(),
        )
        method(student)
        seconds = time.perf_counter() - started
        return [name, *(f"{math.exp(loss):.2f}" for loss in losses(student, args.source, args)), f"{seconds:.0f}"]

    rows = [row("converted", lambda _: None)]
    for share in args.text_share or [0.0]:
        with tempfile.TemporaryDirectory() as folder:
            settings = (teacher, text, args.tokens, share, compute, Path(folder), 0)
            rows.append(row(f"end to end, text share {share}", lambda student, s=settings: heal(student, *s)))
    seconds = float(rows[-1][-1])
    rows.append(row("layer by layer", lambda s: heal_by_layer(s, teacher, text.calibration, seconds, compute)))
    print(f"{hardware(compute.device)}\n\n{table(['', 'wiki', 'novel', 'seconds'], rows)}")


if __name__ == "__main__":
    main()
