"""The shapes of Llama 3.2 1B and Llama 3 8B, with random weights, and stand-ins that take seconds on a CPU."""

from dataclasses import dataclass
from typing import Any

from transformers import LlamaConfig


def llama(layers: int, hidden: int, width: int, heads: int, vocabulary: int, **fields: Any) -> LlamaConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=heads // 4, **fields)


@dataclass(frozen=True)
class Size:
    name: str
    timed: LlamaConfig
    converted: LlamaConfig
    batch: tuple[int, int]  # rows and tokens, for prefill and training
    decoded: tuple[int, int]  # tokens in the one prompt, and written after it
    calibration: tuple[int, int]  # windows, and tokens in each
    rounds: int
    backend: str


FULL = Size(
    "full",
    timed=llama(16, 2048, 8192, 32, 128256, tie_word_embeddings=True),
    converted=llama(32, 4096, 14336, 32, 128256),
    batch=(4, 1024),
    decoded=(32, 64),
    calibration=(64, 512),
    rounds=41,
    backend="inductor",
)
# DWA 4x5 does nothing in fewer than five layers. This backend traces the same graphs, and writes no kernels.
TINY = Size("tiny", llama(5, 32, 64, 4, 320), llama(3, 32, 64, 4, 320), (2, 8), (4, 3), (8, 32), 2, "aot_eager")
