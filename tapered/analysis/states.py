"""Every depth's state at the positions that predict an answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ..errors import TaperedError
from .examples import Example, batches
from .subject import Subject

READOUTS = ("raw", "normed", "paper")


@dataclass(frozen=True)
class States:
    """`raw` is `(L + 1, scored, hidden)`, and the others have an entry for each scored token."""

    raw: torch.Tensor  # Y_0 to Y_L, all before the final norm
    targets: torch.Tensor  # the token that each position predicts
    example: torch.Tensor  # the example that it belongs to
    step: torch.Tensor  # its place in the answer, from 0


@torch.no_grad()
def collect_states(model: PreTrainedModel, examples: Sequence[Example], batch_size: int = 16) -> States:
    """The state at every depth, before the final norm, of each position that predicts a token of an answer."""
    if not examples:
        raise TaperedError("There are no examples. Give some from read_examples.")
    with Subject(model) as subject:
        collected = [
            torch.stack([state[batch.is_scored.to(state.device)].float().cpu() for state in subject.states(batch.ids)])
            for batch in batches(examples, batch_size, subject.device)
        ]
    places = [(token, index, step) for index, e in enumerate(examples) for step, token in enumerate(e.answer)]
    return States(torch.cat(collected, dim=1), *torch.tensor(places).T)


@torch.no_grad()
def read_out(model: PreTrainedModel, states: States, readout: str, step: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Z for depths 0 to L, and Y, at one step of the answers.

    "raw" reads every depth before the final norm, and "normed" after it. "paper" reads only the last one after it,
    as `hidden_states` does.
    """
    if readout not in READOUTS:
        raise TaperedError(f"readout is {readout!r}. Use one of: {', '.join(READOUTS)}.")
    z = states.raw[:, states.step == step]
    with Subject(model) as subject:
        if readout != "raw":
            normed = slice(0 if readout == "normed" else -1, None)
            z[normed] = subject.final_norm(z[normed].to(subject.device, subject.model.dtype)).to(z)
        return z, subject.embed(states.targets[states.step == step])
