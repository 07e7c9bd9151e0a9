"""A GGUF file, with each layer's real width where llama.cpp reads such a list."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..aliases import Model, Tokenizer
from ..checkpoint.saving import refuse_differences
from ..conversion.cutting.resizing import grow_layers
from ..conversion.streaming import WeightStore
from ..data.examples import stop_tokens
from ..errors import require
from ..progress import progress
from .gguf_architectures import Architecture, add_settings, architecture_for, choose_architecture, context_length
from .gguf_quantizing import BLOCK, BUILT_IN_TYPES, encoded, padded_width, quantize_file
from .gguf_tensors import gguf_tensors
from .gguf_vocabulary import add_vocabulary
from .layouts import rope_type, stored_tensors

__all__ = ["architecture_for", "write_gguf"]

_PAPERS = {"license": "general.license", "license_name": "general.license.name", "license_link": "general.license.link"}
_PAPERS |= {"name": "general.name", "legal_texts": "tapered.legal_texts", "history": "tapered.history"}


@torch.no_grad()
def write_gguf(
    model: Model,
    tokenizer: Tokenizer,
    metadata: dict[str, Any],
    path: Path,
    quantize: str | None = None,
    work: Path | None = None,
) -> str:
    """Returns what llama.cpp makes of it. `quantize` is a checked type, and `work` a folder for the files between."""
    config, store = model.config, WeightStore(work)
    choice = choose_architecture(config)
    widths = [padded_width(width if choice.has_widths else max(config.widths), quantize) for width in config.widths]
    grow_layers(model, widths, store, trainable=False)
    real = stored_tensors(model)
    tensors = real | store.tensors

    plain = path if quantize in (None, *BUILT_IN_TYPES) else (work or path.parent) / f"{path.name}.plain"
    kind = (
        quantize
        if quantize in BUILT_IN_TYPES
        else {torch.bfloat16: "BF16", torch.float16: "F16"}.get(model.dtype, "F32")
    )
    gguf = require("gguf", extra="gguf")
    writer = gguf.GGUFWriter(plain, choice.name)
    for name in _PAPERS.keys() & metadata.keys():
        writer.add_string(_PAPERS[name], value if isinstance(value := metadata[name], str) else json.dumps(value))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, config, choice, widths)
    add_vocabulary(writer, tokenizer, config.vocab_size, stop_tokens(model.generation_config))

    def data(title: str) -> Iterator[tuple[str, np.ndarray, Any]]:
        named = progress(title, gguf_tensors(model, tensors, choice), total=len(tensors), unit="tensor", delay=2)
        return ((name, *encoded(name, tensor, kind)) for name, tensor in named)

    _write(writer, data)
    saved = {tensor.name: tensor.data for tensor in gguf.GGUFReader(plain).tensors}
    refuse_differences([name for name, array, _ in data("Checking") if saved[name].tobytes() != array.tobytes()])
    if quantize is not None and plain != path:
        quantize_file(plain, path, quantize)
        refuse_differences(sorted(saved.keys() ^ {tensor.name for tensor in gguf.GGUFReader(path).tensors}))
    counts = [sum(tensor.numel() for tensor in group.values()) for group in (real, tensors)]
    return "\n".join(_describe(model, choice, widths, *counts))


def _write(writer: Any, data: Callable[[str], Iterator[tuple[str, np.ndarray, Any]]]) -> None:
    """In two passes, since the header lists every tensor, and memory is to hold only one."""
    for name, array, kind in data("Measuring"):
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, array, _ in data("Writing"):
            writer.write_tensor_data(array)
    finally:
        writer.close()


def _describe(model: Model, choice: Architecture, widths: Sequence[int], real: int, stored: int) -> Iterator[str]:
    config, cost = model.config, f"{real:,} -> {stored:,} parameters ({stored / real - 1:+.1%})"
    runs = f"llama.cpp runs it as its {choice.name} architecture"
    if real == stored:
        yield f"{runs}, with the real widths and no padding."
    elif choice.has_widths:
        yield f"{runs}, with the real widths padded to whole blocks of {BLOCK} or more, for quantising: {cost}."
    else:
        yield f"{runs}, which has one width, so every MLP is padded with zeros to {widths[0]}: {cost}."
    if (context := context_length(config, choice)) < config.max_position_embeddings:
        yield f"It has no sliding window there, so the context is the window's {context:,} tokens. Do not raise it."
    if rope_type(config) == "longrope":
        short = config.rope_parameters["original_max_position_embeddings"]
        yield f"llama.cpp picks RoPE's factors by the context, not the text. For short texts, give it -c {short}."
