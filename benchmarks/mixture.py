"""Trains a small mixture of experts, cuts every expert, and compares that with pruning by activation size."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import torch
from transformers import MixtralConfig

import tapered
from tapered.checkpoint.loading import load_model, load_tokenizer
from tapered.data import tokenize
from tapered.surgery.experts import Experts
from tapered.surgery.rebuilding import unshare_weights

from .measuring import hardware, table

SHAPE = {"vocab_size": 2048, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 4, "intermediate_size": 128, "num_local_experts": 8, "num_experts_per_tok": 2}
LENGTH, WINDOWS = 128, 256


@torch.no_grad()
def pruned_by_activation(folder: Path, width: int, windows: torch.Tensor) -> Any:
    """Each expert keeps the neurons that are largest on the tokens routed to it, weighted by its gate."""
    model = unshare_weights(load_model(folder))
    layers = [Experts(layer, model.config.family.mlp) for layer in model.base_model.decoder_layers]
    energies = [torch.zeros(layer.stacked.down_proj.shape[::2]) for layer in layers]

    def add(layer: Experts, energy: torch.Tensor, _: Any, args: tuple[torch.Tensor, ...]) -> None:
        tokens, chosen, gates = args
        for index, expert in enumerate(layer.parts):
            rows, place = (chosen == index).nonzero().T
            energy[index] += (expert.mlp.activations(tokens[rows]) * gates[rows, place, None]).square().sum(0)

    pairs = list(zip(layers, energies, strict=True))
    hooks = [layer.stacked.register_forward_pre_hook(functools.partial(add, layer, energy)) for layer, energy in pairs]
    for batch in windows.split(16):
        model(batch, use_cache=False)
    for hook, (layer, energy) in zip(hooks, pairs, strict=True):
        hook.remove()
        layer.stacked.down_proj *= (energy.argsort(descending=True).argsort() < width)[:, None]
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="text to train and calibrate on")
    parser.add_argument("--held-out", required=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--work", type=Path, default=Path("runs/mixture"))
    args = parser.parse_args()
    MixtralConfig(**SHAPE, tie_word_embeddings=True, output_router_logits=True).save_pretrained(args.work / "shape")
    training = {"max_steps": args.steps, "seq_len": LENGTH, "per_device_train_batch_size": 16, "learning_rate": 3e-3}
    tapered.train(
        args.work / "shape", source := args.work / "source", args.data, from_scratch=True, resume=True, **training
    )
    tokenizer = load_tokenizer(source)
    text = tokenize(args.data, tokenizer, SHAPE["vocab_size"])
    calibration = text.split(WINDOWS, LENGTH, 32).calibration  # as `convert` picks them

    def loss(model: Any) -> float:
        return tapered.evaluate(model, args.held_out, samples=WINDOWS, seq_len=LENGTH, tokenizer=tokenizer).loss

    whole, rows = loss(load_model(source)), []
    for width in (96, 64, 32):
        widths = [width] * SHAPE["num_hidden_layers"]
        ours = loss(tapered.convert(source, widths=widths, data=text, samples=WINDOWS, seq_len=LENGTH)) - whole
        theirs = loss(pruned_by_activation(source, width, calibration)) - whole
        rows.append([width, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"])
    print(f"{hardware(torch.device('cpu'))}. The source's perplexity is {math.exp(whole):.1f}.\n")
    print(table(["width of 128", "nats added by convert", "by activation pruning", "share"], rows))


if __name__ == "__main__":
    main()
