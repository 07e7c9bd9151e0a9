"""Peak memory of converting a synthetic 1.4B Llama in bfloat16, and one twice as deep; and of reading more data."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tapered
from tapered.checkpoint.loading import load_tokenizer
from tapered.data import Tokens, tokenize
from tapered.devices import pick_device
from tapered.training.scratch import train_tokenizer

from .measuring import hardware, in_fresh_process, table


def save_llama(folder: str, config: LlamaConfig, device: torch.device) -> int:
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    train_tokenizer([[{"text": "The text is given as tokens."}]], 260).save_pretrained(folder)
    return model.num_parameters()


def depth(args: argparse.Namespace) -> str:
    device, rows = pick_device(args.device), []
    text = Tokens(np.random.default_rng(0).integers(32000, size=2 * args.samples * 512))
    for layers in args.layers or (24, 48):
        config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_attention_heads=16)
        with tempfile.TemporaryDirectory() as folder:
            parameters, _ = in_fresh_process(save_llama, f"{folder}/in", config, device)
            options = {"data": text, "samples": args.samples, "device": args.device}
            _, used = in_fresh_process(tapered.convert_checkpoint, f"{folder}/in", f"{folder}/out", **options)
        figures = (4 * parameters / 2**30, used["host_gib"], used["gpu_gib"])
        rows.append([layers, f"{parameters / 1e9:.2f}B", *(f"{gib:.2f}" for gib in figures), f"{used['seconds']:.0f}"])
    header = ["layers", "parameters", "GiB in float32", "peak host GiB", "peak GPU GiB", "seconds"]
    return f"{hardware(device)}\n\n{table(header, rows)}"


def count_tokens(path: Path, tokenizer: str) -> int:
    return len(tokenize(path, load_tokenizer(tokenizer), 2**31))


def data(args: argparse.Namespace) -> str:
    lines, rows = [json.dumps({"text": line}) + "\n" for line in args.text.read_text().splitlines()], []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            path.write_text("".join(lines) * copies)
            tokens, used = in_fresh_process(count_tokens, path, args.tokenizer)
        rows.append([f"{tokens:,}", f"{used['seconds']:.1f}", f"{used['host_gib']:.2f}"])
    return table(["tokens", "seconds", "peak GiB"], rows)


def main() -> None:
    parts = argparse.ArgumentParser(description=__doc__)
    commands = parts.add_subparsers(required=True)
    parser = commands.add_parser("depth")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--layers", type=int, action="append")
    parser.add_argument("--device")
    parser.set_defaults(run=depth)
    parser = commands.add_parser("data")
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=Path)
    parser.set_defaults(run=data)
    args = parts.parse_args()
    print(args.run(args))


if __name__ == "__main__":
    main()
