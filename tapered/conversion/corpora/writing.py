"""Text that the source writes itself, for a conversion that is given none."""

import math

import numpy as np
import torch
from tqdm import tqdm
from transformers import GenerationConfig, StoppingCriteria

from ...aliases import Config, Model
from ...configuration.counting import count_parameters
from ...data import Split, Tokens
from ...devices import Compute, free_memory
from ...inference.prefix import cache_bytes
from ...inference.streaming import inputs_on, resident, streamed
from ...progress import progress

_CACHE_BYTES = 1 << 29
_MOST_ROWS_AT_ONCE = 256
_MOST_RESIDENT_CPU_BYTES = 1 << 30


class _Tick(StoppingCriteria):
    """Moves a progress bar at each step of generation, and stops nothing."""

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
    config = model.config
    batches = math.ceil(rows / _rows_at_once(config, length))
    # A tuned generation config would narrow the text, and an end-of-sequence token would cut it short.
    sampling = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length - 1, remove_invalid_values=True)
    usual_settings = model.generation_config
    model.generation_config = GenerationConfig()

    stays = _fits_whole(model, compute.device)
    texts = []
    try:
        with (
            inputs_on(model, compute.device),
            resident(model, compute.device) if stays else streamed(model, compute.device),
            compute.autocast(cache=stays),
            progress("Writing calibration text", total=rows * (length - 1), unit="token") as bar,
        ):
            for prompts in _first_tokens(config, rows).tensor_split(batches):
                text = model.generate(
                    prompts,
                    sampling,
                    attention_mask=torch.ones_like(prompts),
                    stopping_criteria=[_Tick(bar)],
                    exit_depth=config.num_hidden_layers,
                )
                texts.append(text)
    finally:
        model.generation_config = usual_settings
    return torch.cat(texts).cpu()


def _fits_whole(model: Model, device: torch.device) -> bool:
    """A model that stays on the device is not moved there again for every token."""
    float32_bytes = 4 * count_parameters(model)
    if device.type == "cpu":
        return float32_bytes <= _MOST_RESIDENT_CPU_BYTES
    return 2 * float32_bytes + 2 * _CACHE_BYTES <= free_memory(device)  # with autocast's copy, and room to work


def _rows_at_once(config: Config, length: int) -> int:
    return max(1, min(_MOST_ROWS_AT_ONCE, int(_CACHE_BYTES / cache_bytes(config, length))))


def _first_tokens(config: Config, rows: int) -> torch.Tensor:
    """The token that starts a document, or random ones for a model that has none."""
    for token in (config.bos_token_id, config.eos_token_id):
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            return torch.full((rows, 1), token)
    return torch.randint(config.vocab_size, (rows, 1))
