"""Calibration text that the model writes itself."""

from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, StoppingCriteria

from ..data import Split, Tokens
from ..devices import Compute
from ..inference.cost import count_parameters
from ..progress import progress
from .streaming import resident, streamed

_CACHE_BYTES = 1 << 29
_SMALL_MODEL_PARAMETERS = 1 << 28  # a float32 copy takes a GiB, and saves converting each layer for each token


class _Tick(StoppingCriteria):
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.bar.update(len(input_ids))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def as_split(rows: torch.Tensor, samples: int, held_out: int) -> Split:
    """The first `samples` rows calibrate, and the last are held out."""
    starts = np.arange(len(rows)) * rows.shape[1]
    return Split(Tokens(rows.flatten().numpy()), rows.shape[1], starts[:samples], starts[-held_out:])


def write_rows(model: Any, rows: int, length: int, compute: Compute) -> torch.Tensor:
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


def _first_tokens(config: Any, rows: int) -> torch.Tensor:
    """The token that starts a document, or random ones for a model that has none."""
    for token in (config.bos_token_id, config.eos_token_id):
        if isinstance(token, int) and 0 <= token < config.vocab_size:
            return torch.full((rows, 1), token)
    return torch.randint(config.vocab_size, (rows, 1))
