"""Predictive information over a model's depths, and over the steps of decoding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from ..errors import check_count
from .examples import Example
from .information import Profile, profile
from .states import States, collect_states, read_out
from .subject import Subject

_MEMORY_NAMES = ("past_key_values", "cache", "state")  # by transformers version and family


def information_profile(model: PreTrainedModel, states: States, readout: str = "raw", seed: int = 0) -> Profile:
    """I(Z_l; Y), between the last prompt token's state and the embedding of the true next token."""
    z, y = read_out(model, states, readout)
    return profile(z[1:], y, seed)


def incremental_gain(model: PreTrainedModel, states: States, readout: str = "raw", seed: int = 0) -> Profile:
    """I(Z_l - Z_(l-1); Y): what each layer's own update holds."""
    z, y = read_out(model, states, readout)
    return profile(z.diff(dim=0), y, seed)


def decoding_profile(
    model: PreTrainedModel,
    examples: Sequence[Example],
    steps: int = 8,
    readout: str = "raw",
    batch_size: int = 64,
    seed: int = 0,
) -> list[Profile]:
    """One profile for each step of greedy decoding from the prompts. Y is the token that the model picks."""
    longest = max(len(example.prompt) for example in examples)
    check_count("steps", steps, high=model.config.max_position_embeddings - longest + 1)
    states = collect_states(model, _continue(model, examples, steps, batch_size), batch_size)
    read = (read_out(model, states, readout, step) for step in range(steps))
    return [profile(z[1:], y, seed) for z, y in read]


@torch.no_grad()
def _continue(model: PreTrainedModel, examples: Sequence[Example], steps: int, batch_size: int) -> list[Example]:
    """Prompts of one length are decoded together, so there is no padding. `generate` would stop at an end token."""
    continued: list[Example] = []
    by_length = sorted(examples, key=lambda example: len(example.prompt))
    with Subject(model) as subject:
        for _, group in itertools.groupby(by_length, key=lambda example: len(example.prompt)):
            for prompts in torch.tensor([example.prompt for example in group]).split(batch_size):
                tokens = [prompts.to(subject.device)]
                memory: dict[str, Any] = {}
                for _ in range(steps):
                    outputs = subject.run(tokens[-1] if memory else torch.cat(tokens, dim=1), use_cache=True, **memory)
                    memory = {name: kept for name, kept in outputs.items() if name in _MEMORY_NAMES}
                    tokens.append(subject.logits(outputs.last_hidden_state[:, -1:]).argmax(-1))
                continued += map(Example, prompts.tolist(), torch.cat(tokens[1:], dim=1).tolist())
    return continued
