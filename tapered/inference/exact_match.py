"""Exact match: the share of rows whose greedy answer is the row's own."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..aliases import Model, Tokenizer
from ..data.examples import IGNORED, Batch, Examples, stop_tokens
from ..errors import TaperedError
from ..progress import progress
from .losses import score_labels

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class AnswerScores:
    losses: dict[int, float]  # in nats for each answer token, by depth
    tokens: int
    matches: list[bool]  # one for each whole row

    @property
    def exact_match(self) -> float:
        return sum(self.matches) / len(self.matches)

    @property
    def standard_error(self) -> float:
        """With every row alike, one is assumed to differ: the formula would claim certainty."""
        count = len(self.matches)
        share = self.exact_match if 0 < self.exact_match < 1 else 1 / (count + 1)
        return math.sqrt(share * (1 - share) / count)


@torch.no_grad()
def score_answers(
    model: Model, rows: Examples, tokenizer: Tokenizer, depth: int, depths: Sequence[int], device: torch.device
) -> AnswerScores:
    """The loss at each of `depths`, and exact match at `depth`, which is one of them."""
    require_whole_row(rows)
    judge, totals, tokens, matches = _Judge(model, tokenizer, depth, device), dict.fromkeys(depths, 0.0), 0, {}
    for group in progress("Scoring answers", rows.batches(_BATCH_TOKENS), unit="batch"):
        batch = rows.batch(group)
        scores = score_labels(model, batch["input_ids"].to(device), batch["labels"].to(device), depths)
        totals = {k: total + scores[k][0] for k, total in totals.items()}
        counts = (batch["labels"][:, 1:] != IGNORED).sum(1).tolist()
        tokens += sum(counts)
        for index, predicted in zip(group, scores[depth][1].split(counts), strict=True):
            if rows.is_whole[index]:
                matches[index] = judge.matches(rows[index], predicted.tolist())
    return AnswerScores(
        {k: total / tokens for k, total in totals.items()}, tokens, [matches[i] for i in sorted(matches)]
    )


def require_whole_row(rows: Examples) -> None:
    if not rows.is_whole.any():
        raise TaperedError(
            "Every row to score is cut short, so no answer can be checked. Give shorter rows, or more --seq-len."
        )


class _Judge:
    """Greedy decoding follows the row's answer up to the first token that is predicted otherwise, so one pass settles
    nearly every row. More are needed only while the model may be spelling the same text with other tokens."""

    def __init__(self, model: Model, tokenizer: Tokenizer, depth: int, device: torch.device) -> None:
        self.model, self.tokenizer, self.depth, self.device = model, tokenizer, depth, device
        self.ends = {tokenizer.eos_token_id, *stop_tokens(model.generation_config)}

    def matches(self, row: Batch, predicted: list[int]) -> bool:
        """Whether every answer in the row matches, each given the row's own text before it."""
        ids, start, guesses = row["input_ids"].tolist(), 0, iter(predicted)
        for is_answer, run in itertools.groupby((row["labels"] != IGNORED).tolist()):
            stop = start + len(list(run))
            if is_answer and not self._writes(ids[:start], ids[start:stop], [*itertools.islice(guesses, stop - start)]):
                return False
            start = stop
        return True

    def _writes(self, prompt: list[int], answer: list[int], predicted: list[int]) -> bool:
        wanted, ends, draft = self._text(answer[:-1]).strip(), self.ends | {answer[-1]}, answer
        for _ in range(2 * len(answer)):  # a bound for a model that writes nothing but spaces
            pairs = enumerate(zip(predicted, draft, strict=True))
            written = predicted[: next((i + 1 for i, (ours, given) in pairs if ours != given or ours in ends), None)]
            if written[-1] in ends:
                return self._text(written[:-1]).strip() == wanted
            text = self._text(written).lstrip().rstrip("\ufffd")  # a token can end inside a character
            if not wanted.startswith(text) and text.rstrip() != wanted:
                return False
            draft = written + self.tokenizer(wanted[len(text) :], add_special_tokens=False).input_ids + answer[-1:]
            if len(prompt + draft) > self.model.config.max_position_embeddings:
                return False
            ids = torch.tensor([prompt + draft], device=self.device)
            labels = torch.tensor([[IGNORED] * len(prompt) + draft], device=self.device)
            predicted = score_labels(self.model, ids, labels, [self.depth])[self.depth][1].tolist()
        return False

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
