"""The text of a conversion: the data, or else what the source writes itself."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from transformers import GenerationConfig, StoppingCriteria

from ..aliases import Config, Model, Tokenizer
from ..configuration.counting import count_parameters
from ..data import Reading, Split, Tokens, tokenize
from ..devices import Compute
from ..inference.losses import exit_losses
from ..inference.streaming import resident, streamed
from ..progress import progress
from .options import Options
from .streaming import BATCH_TOKENS

_HELD_OUT_TOKENS = 4096
_CACHE_BYTES = 1 << 29
_SMALL_MODEL_PARAMETERS = 1 << 28  # a float32 copy takes a GiB, and saves converting each layer for each token


class Text:
    """Data is read at once. Written text waits until a stage asks for it, since a lossless conversion needs none."""

    writer: Model
    folder: Path | None = None  # keeps written text for a resumed run

    def __init__(self, options: Options, config: Config, tokenizer: Tokenizer | None, compute: Compute) -> None:
        self.options, self.compute = options, compute
        self.multiple = options.multiple(config)
        self.samples, self.length = options.window_shape(config)
        self.held_out, self._split = max(1, _HELD_OUT_TOKENS // self.length), None
        self.readings: dict[str, Reading | None] = {}
        if options.data is not None:
            tokens = tokenize(options.data, tokenizer, config.vocab_size)
            self.readings["data"] = tokens.reading
            self._split = tokens.split(self.samples, self.length, self.held_out)
        self.calibration_tokens = self.length * (len(self._split.calibration_starts) if self._split else self.samples)

    @property
    def is_read(self) -> bool:
        return self._split is not None

    def fingerprint(self) -> memoryview | bytes:
        return self.split.tokens.ids.data if self.is_read else b""

    @property
    def split(self) -> Split:
        if self._split is None:
            held_out = min(self.held_out // 2 + 1, self.samples)
            count = max(self.samples, math.ceil(self.options.heal_tokens / self.length)) + held_out
            self._split = as_split(self._written_rows(count), self.samples, held_out)
        return self._split

    def _written_rows(self, count: int) -> torch.Tensor:
        saved = self.folder and self.folder / "text.safetensors"
        if saved and saved.exists():
            return load_file(saved)["rows"].clone()
        torch.manual_seed(self.options.seed)
        rows = write_rows(self.writer, count, self.length, self.compute)
        if saved:
            saved.parent.mkdir(parents=True, exist_ok=True)
            save_file({"rows": rows}, saved.with_suffix(".partial"))
            saved.with_suffix(".partial").replace(saved)
        return rows

    def calibration(self) -> torch.Tensor:
        """The windows for a stage. Each stage starts from the seed, whether or not those before it were resumed."""
        windows = self.split.calibration
        torch.manual_seed(self.options.seed)
        return windows

    def losses(self, model: Model, depths: list[int]) -> dict[int, float]:
        """On the held-out windows."""
        batches = self.split.held_out.split(max(1, BATCH_TOKENS // self.split.length))
        with streamed(model, self.compute.device):
            return exit_losses(model, progress("Scoring", batches, unit="batch"), depths, self.compute.device)

    def loss(self, model: Model) -> float:
        return self.losses(model, [model.config.num_hidden_layers])[model.config.num_hidden_layers]


class _Tick(StoppingCriteria):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
        self.bar.update(len(input_ids))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def as_split(rows: torch.Tensor, samples: int, held_out: int) -> Split:
    """The first `samples` rows calibrate, and the last are held out."""
    starts = np.arange(len(rows)) * rows.shape[1]
    return Split(Tokens(rows.flatten().numpy()), rows.shape[1], starts[:samples], starts[-held_out:])


def write_rows(model: Model, rows: int, length: int, compute: Compute) -> torch.Tensor:
    """`(rows, length)` tokens, sampled from the model's own distribution."""
    config, device = model.config, compute.device
    heads = getattr(config, "num_attention_heads", 1)
    cached_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    row_bytes = 8 * length * config.num_hidden_layers * config.hidden_size * cached_share
    batches = -(-rows // max(1, min(256, int(_CACHE_BYTES / row_bytes))))
    # A tuned generation config would narrow the text, and an end-of-sequence token would cut it short.
    sampling = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length - 1, remove_invalid_values=True)

    is_small = device.type == "cpu" and count_parameters(model) <= _SMALL_MODEL_PARAMETERS
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    on_device = model.register_forward_pre_hook(lambda _, args, kwargs: (args, _to(kwargs, device)), with_kwargs=True)
    texts = []
    with (
        on_device,
        resident(model, device) if is_small else streamed(model, device),
        compute.autocast(cache=is_small),
        progress("Writing calibration text", total=rows * (length - 1), unit="token") as bar,
    ):
        for prompts in _first_tokens(config, rows).tensor_split(batches):
            texts.append(
                model.generate(
                    prompts,
                    sampling,
                    attention_mask=torch.ones_like(prompts),
                    stopping_criteria=[_Tick(bar)],
                    exit_depth=config.num_hidden_layers,
                )
            )
    model.generation_config = own_settings
    return torch.cat(texts).cpu()


def _to(kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in kwargs.items()}


def _first_tokens(config: Config, rows: int) -> torch.Tensor:
    """The token that starts a document, or random ones for a model that has none."""
    for token in (config.bos_token_id, config.eos_token_id):
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            return torch.full((rows, 1), token)
    return torch.randint(config.vocab_size, (rows, 1))
