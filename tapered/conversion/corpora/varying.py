"""New rows for a task whose answers copy words from their prompts.

A small model that sees the same rows again learns their words by heart, where it should learn to copy. So the words
that an answer copies are exchanged, in the prompt and the answer alike, for others that were copied to the same place.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...aliases import Model, Tokenizer
from ...data import Examples
from ...data.encoding import RowEncoder
from ...data.examples import IGNORED, Batch, pad
from ...inference.losses import score_labels
from ...inference.prefix import Prefix
from ..streaming import BATCH_TOKENS
from .copies import Copy, Place, find_copies, phrases

_LONGEST_ANSWER = 1000  # characters. Longer ones are prose, whose words cannot be exchanged
_FEWEST_ALIKE = 3  # rows with other words in one frame, before the frame is taken not to depend on them
_MOST_WITH_RIVALS = 0.2  # of a place's rows, before its answers are taken to choose and not just to copy
_EXCHANGE_CHANCE = 0.7
_MIXING_CHANCE = 0.5
_CHECKED_ROWS = 64
_LEAST_AGREEMENT = 0.75  # as a share of that on the real rows, which the source may know by heart


@dataclass(frozen=True)
class _Row:
    prompt: str
    answer: str
    end_token: int
    copies: list[Copy]

    @property
    def frame(self) -> str:
        """The answer without what it copies."""
        return _replaced(self.answer, [(copy.in_answer, copy.text, "") for copy in self.copies])

    @property
    def passed_over(self) -> set[str]:
        """The phrases of the prompt that the answer does not copy."""
        return phrases(_replaced(self.prompt, [(copy.in_prompt, copy.text, "\0") for copy in self.copies]))


class Variations:
    """Finds the copies in a task's rows, and makes new rows of at most `longest` tokens from them.

    Every row starts with `prefix`, which the new ones leave out.
    """

    def __init__(self, rows: Examples, tokenizer: Tokenizer, longest: int, prefix: Sequence[int] = ()) -> None:
        self.prefix = list(prefix)
        self.real_rows = rows.without_first(len(prefix))
        self.tokenizer = tokenizer
        self.encoder = RowEncoder(tokenizer, longest)
        by_frame: dict[str, dict[int, _Row]] = defaultdict(dict)
        for index in np.flatnonzero(rows.is_whole).tolist():
            row = self._as_text(rows[index])
            if row is not None:
                by_frame[row.frame][index] = row

        usable: dict[int, _Row] = {}
        for alike in by_frame.values():
            if len({row.answer for row in alike.values()}) >= _FEWEST_ALIKE:
                usable |= alike
        self.texts = _exchangeable_texts(usable.values())
        # Where most texts occur once, as titles and names do, any words might come. So new texts are mixed from them.
        self.words = {place: " ".join(texts).split() for place, texts in self.texts.items() if _are_mostly_new(texts)}
        self.rows = {index: row for index, row in usable.items() if self._exchangeable(row)}

    def _exchangeable(self, row: _Row) -> list[Copy]:
        return [copy for copy in row.copies if copy.place in self.texts]

    def _as_text(self, batch: Batch) -> _Row | None:
        """The row, if it has one answer, which copies something, and if its text gives its tokens back."""
        ids = batch["input_ids"].tolist()
        is_answer = (batch["labels"] != IGNORED).tolist()
        start = is_answer.index(True)
        if not all(is_answer[start:]):
            return None
        opening = self.encoder.opening_tokens
        first = len(opening) if ids[: len(opening)] == opening else 0
        prompt = self.tokenizer.decode(ids[first:start], clean_up_tokenization_spaces=False)
        answer = self.tokenizer.decode(ids[first:-1], clean_up_tokenization_spaces=False)[len(prompt) :]
        copies = find_copies(prompt, answer) if len(answer) <= _LONGEST_ANSWER else []
        if not copies or self.encoder.pair(prompt, answer) != (ids[:start], ids[start:-1]):
            return None
        return _Row(prompt, answer, ids[-1], copies)

    def of(self, index: int, random: np.random.Generator, may_mix: bool = True) -> Batch | None:
        """A variation of the row at `index`, or `None` if it has none."""
        row = self.rows.get(index)
        if row is None:
            return None
        in_prompt = []
        in_answer = []
        for copy in self._exchangeable(row):
            if random.random() < _EXCHANGE_CHANCE:
                text = self._draw(copy.place, random, may_mix)
                in_prompt.append((copy.in_prompt, copy.text, text))
                in_answer.append((copy.in_answer, copy.text, text))
        prompt_ids, answer_ids = self.encoder.pair(_replaced(row.prompt, in_prompt), _replaced(row.answer, in_answer))
        answer_ids.append(row.end_token)
        if len(prompt_ids) + len(answer_ids) > self.encoder.limit:
            return None
        shared = len(self.prefix)
        if len(prompt_ids) <= shared or prompt_ids[:shared] != self.prefix:
            return None
        prompt_ids = prompt_ids[shared:]
        labels = [IGNORED] * len(prompt_ids) + answer_ids
        return {"input_ids": torch.tensor(prompt_ids + answer_ids), "labels": torch.tensor(labels)}

    def _draw(self, place: Place, random: np.random.Generator, may_mix: bool) -> str:
        texts = self.texts[place]
        text = texts[random.integers(len(texts))]
        if not may_mix or place not in self.words or random.random() >= _MIXING_CHANCE:
            return text
        words = self.words[place]
        return " ".join(words[index] for index in random.integers(len(words), size=len(text.split())))

    @torch.no_grad()
    def seem_true_to(self, source: Model, device: torch.device) -> bool:
        """Whether the source gives the answers of some variations, and not only those of the rows that they come from.

        It does not where the rest of an answer is worked out from several copies, as a sum is.
        """
        random = np.random.default_rng(0)
        real = []
        varied = []
        for index in random.choice(list(self.rows), 2 * _CHECKED_ROWS).tolist():
            row = self.real_rows[index]
            variation = self.of(index, random, may_mix=False)
            if variation is not None and not torch.equal(variation["input_ids"], row["input_ids"]):
                real.append(row)
                varied.append(variation)
        prefix = Prefix(source, self.prefix, device)
        right_real = _count_right(source, real[:_CHECKED_ROWS], prefix, device)
        right_varied = _count_right(source, varied[:_CHECKED_ROWS], prefix, device)
        return right_varied >= _LEAST_AGREEMENT * right_real


def _exchangeable_texts(rows: Collection[_Row]) -> dict[Place, list[str]]:
    """All that was copied to each place at which one text is as true as another."""
    by_place: dict[Place, list[str]] = defaultdict(list)
    for row in rows:
        for copy in row.copies:
            by_place[copy.place].append(copy.text)

    # A prompt that holds another text of the place offers a choice, as a list of classes or of candidates does.
    distinct = {place: set(texts) for place, texts in by_place.items()}
    with_rivals: Counter[Place] = Counter()
    for row in rows:
        passed_over = row.passed_over
        with_rivals.update(copy.place for copy in row.copies if not passed_over.isdisjoint(distinct[copy.place]))

    exchangeable = {}
    for place, texts in by_place.items():
        is_choice = with_rivals[place] > _MOST_WITH_RIVALS * len(texts)
        is_class = not place.label and not _are_mostly_new(texts)  # whose name a prompt has by chance
        if not is_choice and not is_class:
            exchangeable[place] = texts
    return exchangeable


def _are_mostly_new(texts: list[str]) -> bool:
    return 2 * len(set(texts)) > len(texts)


def _count_right(model: Model, rows: list[Batch], prefix: Prefix, device: torch.device) -> int:
    """The rows in which every token of the answer is the model's likeliest."""
    depth = model.config.num_hidden_layers
    size = max(1, BATCH_TOKENS // max((len(row["labels"]) for row in rows), default=1))
    count = 0
    for start in range(0, len(rows), size):
        batch = pad(rows[start : start + size])
        scores = score_labels(model, batch["input_ids"].to(device), batch["labels"].to(device), [depth], prefix)
        _, likeliest = scores[depth]
        labels = batch["labels"][:, 1:]
        predicted = labels.masked_scatter(labels != IGNORED, likeliest.cpu())
        count += int((predicted == labels).all(1).sum())
    return count


def _replaced(text: str, edits: list[tuple[int, str, str]]) -> str:
    """Each edit is a position, the text that is there, and the text to put in its place."""
    for start, old, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[start + len(old) :]
    return text
