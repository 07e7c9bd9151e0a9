"""A checkpoint as llama.cpp stores it. Its programs must be on PATH."""

import tempfile
from pathlib import Path

import gguf
import torch

import tapered
from tapered.checkpoint.loading import load_model, load_tokenizer, own_weights

from .llama_cpp import llama


def quantized(folder: Path, kind: str) -> Path:
    """The checkpoint as a GGUF file of this type, such as F16 or Q4_0. It is made once, beside the folder."""
    exported, file = (folder.with_name(f"{folder.name}{ending}.gguf") for ending in ("", f".{kind}"))
    if not exported.exists():
        tapered.export(folder, exported)
    if not file.exists():
        llama("quantize", exported, partial := file.with_suffix(".partial"), kind)
        partial.rename(file)
    return file


@torch.no_grad()
def exact_match(folder: Path, file: Path, test: Path) -> float | None:
    """With each matrix rounded to its type in `file`, and the arithmetic in torch, which scores a whole answer at once.

    Blocks lie along rows, so the file's reordering of the rows of queries and keys changes nothing.
    """
    model = own_weights(load_model(folder, torch.float32))
    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DECI, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = types[names.get_name(name, (".weight", ".bias"))]
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    with tempfile.TemporaryDirectory() as rounded:
        model.save_pretrained(rounded)
        load_tokenizer(folder).save_pretrained(rounded)
        return tapered.evaluate(rounded, test, answers_only=True).exact_match
