"""How close one model's predictions are to another's, on running text."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from ..aliases import Model
from .streaming import streamed

_LOGIT_ROWS = 512  # logits are large


@dataclass(frozen=True)
class Closeness:
    """Means over the tokens."""

    divergence: float  # KL(reference || model), in nats
    agreement: float  # the share of the tokens at which both find the same next one likeliest


@torch.no_grad()
def closeness(model: Model, reference: Model, batches: Iterable[torch.Tensor], device: torch.device) -> Closeness:
    """At full depth and in float32, over batches of token ids. The two models have one vocabulary."""
    divergence = 0.0
    agreeing = 0
    count = 0
    for batch in batches:
        ids = batch[:, :-1].to(device)
        our_states, their_states = (_last_states(each, ids).split(_LOGIT_ROWS) for each in (model, reference))
        for our_rows, their_rows in zip(our_states, their_states, strict=True):
            ours = _log_chances(model, our_rows)
            theirs = _log_chances(reference, their_rows)
            divergence += nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True).item()
            agreeing += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
        count += ids.numel()
    mean = divergence / count
    return Closeness(0.0 if mean < 0 else mean, agreeing / count)  # rounding may take it below 0


def _last_states(model: Model, ids: torch.Tensor) -> torch.Tensor:
    with streamed(model, ids.device):
        outputs = model.base_model(ids, exit_depth=model.config.num_hidden_layers, use_cache=False)
    return outputs.last_hidden_state.flatten(0, 1)


def _log_chances(model: Model, states: torch.Tensor) -> torch.Tensor:
    with streamed(model, states.device):
        return model.head_logits(states).log_softmax(-1)
