"""Text that the source writes itself, to calibrate and to heal on."""

import itertools
import math

import numpy as np
import torch
from tqdm import tqdm
from transformers import GenerationConfig, LogitsProcessor

from ...aliases import Config, Model, Tokenizer
from ...data import Split, Tokens
from ...devices import Compute
from ...inference.prefix import cache_bytes
from ...inference.streaming import generating_on
from ...progress import progress
from .scripts import Script, Scripts

_CACHE_BYTES = 3 << 29
_MOST_ROWS_AT_ONCE = 256


class _FollowScripts(LogitsProcessor):
    """Picks each row's next token: its script's, or one drawn from the model's own distribution.

    So all rows grow in step from one token, and need no padding, which a recurrent model would take in as text.
    """

    def __init__(self, scripts: list[Script], bar: tqdm) -> None:
        self.scripts = scripts
        self.bar = bar

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # This draws one number for each row, where torch.multinomial draws one for each token of the vocabulary.
        totals = scores.softmax(-1).cumsum_(-1)
        points = torch.rand(len(totals), 1).to(totals) * totals[:, -1:]
        drawn = torch.searchsorted(totals, points).clamp(max=totals.shape[1] - 1)[:, 0].tolist()
        tokens = [_next_token(script, token) for script, token in zip(self.scripts, drawn, strict=True)]
        self.bar.update(len(tokens))
        return totals.fill_(-torch.inf).scatter_(1, torch.tensor(tokens, device=totals.device)[:, None], 0.0)


def _next_token(script: Script, drawn: int) -> int:
    token = next(script)
    while token is None:
        token = script.send(drawn)
    return token


def as_split(rows: torch.Tensor, samples: int, held_out: int) -> Split:
    """The first `samples` rows calibrate, and the last are held out."""
    starts = np.arange(len(rows)) * rows.shape[1]
    return Split(Tokens(rows.flatten().numpy()), rows.shape[1], starts[:samples], starts[-held_out:])


def write_rows(
    model: Model, rows: int, length: int, compute: Compute, tokenizer: Tokenizer | None = None, seed: int = 0
) -> torch.Tensor:
    """`(rows, length)` tokens: varied documents, or for a model with a chat template, mostly chats."""
    config = model.config
    scripts = iter(Scripts(model, tokenizer, length, seed))
    batch_size = math.ceil(rows / math.ceil(rows / _rows_at_once(config, length)))
    # A tuned generation config would narrow the text, and an end-of-sequence token would cut it short.
    settings = GenerationConfig(max_new_tokens=length - 1)
    usual_settings = model.generation_config
    model.generation_config = GenerationConfig()

    torch.manual_seed(seed)
    texts = []
    try:
        with (
            generating_on(model, compute.device, _CACHE_BYTES) as is_resident,
            compute.autocast(cache=is_resident),
            progress("Writing text", total=rows * (length - 1), unit="token") as bar,
        ):
            for start in range(0, rows, batch_size):
                batch = list(itertools.islice(scripts, min(batch_size, rows - start)))
                first_tokens = torch.tensor([[next(script)] for script in batch], device=model.device)
                text = model.generate(
                    first_tokens,
                    settings,
                    attention_mask=torch.ones_like(first_tokens),
                    logits_processor=[_FollowScripts(batch, bar)],
                    exit_depth=config.num_hidden_layers,
                )
                texts.append(text.cpu())
    finally:
        model.generation_config = usual_settings
    return torch.cat(texts)


def _rows_at_once(config: Config, length: int) -> int:
    return max(1, min(_MOST_ROWS_AT_ONCE, int(_CACHE_BYTES / cache_bytes(config, length))))
