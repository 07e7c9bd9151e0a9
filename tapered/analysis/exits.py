"""What can really be read from each depth: by the model's own head, and by a fresh linear probe."""

from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel

from .states import States
from .subject import Subject

_ROWS = 256
_RIDGE = 0.1  # for each training token, on features of unit variance


@dataclass(frozen=True)
class ExitScores:
    """Each list has an entry for each depth from 1."""

    loss: list[float]
    accuracy: list[float]
    added_loss_error: list[float]  # the standard error, over examples, of the loss less the full depth's
    whole_answers: list[float] = field(default_factory=list)  # the share of examples with every scored token right


@torch.no_grad()
def exit_scores(model: PreTrainedModel, states: States) -> ExitScores:
    """The loss in nats and the accuracy of each exit, through the final norm, any lens and the head."""
    losses, hits = torch.empty(2, len(states.raw) - 1, len(states.targets))
    with Subject(model) as subject:
        for depth, state in enumerate(states.raw[1:], 1):
            for rows in torch.arange(len(state)).split(_ROWS):
                logits = subject.exit_logits(state[rows], depth)
                targets = states.targets[rows].to(subject.device)
                losses[depth - 1, rows] = nn.functional.cross_entropy(logits, targets, reduction="none").cpu()
                hits[depth - 1, rows] = (logits.max(-1).indices == targets).float().cpu()
    added = losses - losses[-1]
    # Tokens of one example are not independent, so the error comes from the examples' sums.
    sums = torch.zeros(len(added), int(states.example.max()) + 1)
    sums.index_add_(1, states.example, added - added.mean(1, keepdim=True))
    errors = sums.square().sum(1).sqrt() / added.shape[1]
    misses = torch.zeros_like(sums).index_add_(1, states.example, 1 - hits)
    whole_answers = (misses == 0).float().mean(1)
    return ExitScores(losses.mean(1).tolist(), hits.mean(1).tolist(), errors.tolist(), whole_answers.tolist())


def probe_accuracy(states: States) -> tuple[list[float], float]:
    """A ridge classifier's accuracy at each depth, and that of always guessing the commonest token.

    Each half of the examples is scored by a probe that was fitted on the other half.
    """
    hits = torch.zeros(len(states.raw) - 1)
    guessed = 0
    for held_out in (states.example % 2 == 0, states.example % 2 == 1):
        classes, labels = states.targets[~held_out].unique(return_inverse=True)
        one_hot = nn.functional.one_hot(labels).double()
        truth = states.targets[held_out]
        prior = one_hot.mean(0)
        guessed += int((classes[prior.argmax()] == truth).sum())
        for index, state in enumerate(states.raw[1:]):
            unit = nn.functional.normalize(state.double(), dim=1)
            unit = (unit - unit[~held_out].mean(0)) / (unit[~held_out].std(0) + 1e-9)
            fitted = unit[~held_out]
            gram = fitted.T @ fitted + _RIDGE * len(fitted) * torch.eye(fitted.shape[1])
            scores = unit[held_out] @ torch.linalg.solve(gram, fitted.T @ (one_hot - prior)) + prior
            hits[index] += (classes[scores.argmax(1)] == truth).sum()
    return (hits / len(states.targets)).tolist(), guessed / len(states.targets)
