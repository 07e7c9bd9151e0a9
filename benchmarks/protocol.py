"""The protocol of every perplexity in the docs: evenly spaced windows of 512 tokens, scored in float32."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

from tapered.checkpoint.loading import load_tokenizer, read_config
from tapered.data import tokenize
from tapered.inference.losses import exit_losses

WINDOWS = {"calibration": 64, "wiki": 16, "novel": 8}


def add_texts(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", required=True, help="a file or a Hub data set")


def windows(name: str, text: str, count: int) -> torch.Tensor:
    tokens = tokenize(text, load_tokenizer(name), read_config(name).vocab_size)
    return tokens.windows(tokens.spread(count, 512), 512)


def losses(model: Any, name: str, args: argparse.Namespace, texts: Sequence[str] = ("wiki", "novel")) -> list[float]:
    depth = model.config.num_hidden_layers
    batches = (windows(name, getattr(args, text), WINDOWS[text]).split(2) for text in texts)
    return [exit_losses(model.eval(), batch, [depth])[depth] for batch in batches]
