"""New rows for a task whose answers copy words from their prompts.

A small model that sees the same rows again learns their words by heart, where it should learn to copy. So the words
that an answer copies are exchanged, in the prompt and the answer alike, for others that were copied to the same place.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from ...aliases import Tokenizer
from ...data import Examples
from ...data.encoding import RowEncoder
from ...data.examples import IGNORED, Batch

_WORD = re.compile(r"\w+")
_LAST_WORD = re.compile(r"\w+\W*$")
_LONGEST_ANSWER = 1000  # characters. Longer ones are prose, whose words cannot be exchanged
_FEWEST_ALIKE = 3  # rows with other words in one frame, before the frame is taken not to depend on them
_EXCHANGE_CHANCE = 0.7
_MIXING_CHANCE = 0.5


@dataclass(frozen=True)
class _Place:
    """Copies are exchanged only within one place, since the rest of an answer may depend on them, as a class does."""

    label: str  # the word and signs just before the copy, such as artist="
    other_words: tuple[str, ...]  # those of the answer that are neither copies nor labels


@dataclass(frozen=True)
class _Copy:
    """Words that an answer has from its prompt, and where they start in each."""

    text: str
    in_prompt: int
    in_answer: int
    place: _Place


@dataclass(frozen=True)
class _Row:
    prompt: str
    answer: str
    end_token: int
    copies: list[_Copy]

    @property
    def frame(self) -> str:
        """The answer without what it copies."""
        return _replaced(self.answer, [(copy.in_answer, copy.text, "") for copy in self.copies])


class Variations:
    """Finds the copies in a task's rows, and makes new rows of at most `longest` tokens from them."""

    def __init__(self, rows: Examples, tokenizer: Tokenizer, longest: int) -> None:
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
        by_place: dict[_Place, list[str]] = defaultdict(list)
        for row in usable.values():
            for copy in row.copies:
                by_place[copy.place].append(copy.text)

        # Where most texts occur once, as titles and names do, any words might come. So new texts are mixed from them.
        self.words = {place: " ".join(texts).split() for place, texts in by_place.items() if _are_mostly_new(texts)}
        # A few texts with no label are the names of classes, which a prompt has only by chance.
        self.texts = {place: texts for place, texts in by_place.items() if place.label or place in self.words}
        self.rows = {index: row for index, row in usable.items() if self._exchangeable(row)}

    def _exchangeable(self, row: _Row) -> list[_Copy]:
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
        copies = _find_copies(prompt, answer) if len(answer) <= _LONGEST_ANSWER else []
        if not copies or self.encoder.pair(prompt, answer) != (ids[:start], ids[start:-1]):
            return None
        return _Row(prompt, answer, ids[-1], copies)

    def of(self, index: int, random: np.random.Generator) -> Batch | None:
        """A variation of the row at `index`, or `None` if it has none."""
        row = self.rows.get(index)
        if row is None:
            return None
        in_prompt = []
        in_answer = []
        for copy in self._exchangeable(row):
            if random.random() < _EXCHANGE_CHANCE:
                text = self._draw(copy.place, random)
                in_prompt.append((copy.in_prompt, copy.text, text))
                in_answer.append((copy.in_answer, copy.text, text))
        prompt_ids, answer_ids = self.encoder.pair(_replaced(row.prompt, in_prompt), _replaced(row.answer, in_answer))
        answer_ids.append(row.end_token)
        if len(prompt_ids) + len(answer_ids) > self.encoder.limit:
            return None
        labels = [IGNORED] * len(prompt_ids) + answer_ids
        return {"input_ids": torch.tensor(prompt_ids + answer_ids), "labels": torch.tensor(labels)}

    def _draw(self, place: _Place, random: np.random.Generator) -> str:
        texts = self.texts[place]
        text = texts[random.integers(len(texts))]
        if place not in self.words or random.random() >= _MIXING_CHANCE:
            return text
        words = self.words[place]
        return " ".join(words[index] for index in random.integers(len(words), size=len(text.split())))


def _are_mostly_new(texts: list[str]) -> bool:
    return 2 * len(set(texts)) > len(texts)


def _find_copies(prompt: str, answer: str) -> list[_Copy]:
    runs = _copied_runs(prompt, answer)
    labels = []
    other_words: list[str] = []
    previous_end = 0
    for text, _, in_answer in runs:
        before = answer[previous_end:in_answer]
        last_word = _LAST_WORD.search(before)
        labels.append("" if last_word is None else last_word[0])
        other_words += _WORD.findall(before)[:-1]
        previous_end = in_answer + len(text)
    other_words += _WORD.findall(answer[previous_end:])
    return [_Copy(*run, _Place(label, tuple(other_words))) for run, label in zip(runs, labels, strict=True)]


def _copied_runs(prompt: str, answer: str) -> list[tuple[str, int, int]]:
    """The longest runs of the answer's words that the prompt has exactly once, and where each starts in the two."""
    words = list(_WORD.finditer(answer))
    runs = []
    taken: set[int] = set()  # the prompt's characters that are copied already
    first = 0
    while first < len(words):
        start = words[first].start()
        last = first
        while last < len(words) and _occurrences(answer[start : words[last].end()], prompt):
            last += 1
        if last == first:
            first += 1
            continue
        text = answer[start : words[last - 1].end()]
        found = _occurrences(text, prompt)
        characters = set(range(found[0], found[0] + len(text)))
        is_label = answer[start + len(text) :].lstrip("\"' ").startswith(("=", ":", "("))  # as in artist="..."
        if len(found) == 1 and not characters & taken and not is_label:
            runs.append((text, found[0], start))
            taken |= characters
        first = last
    return runs


def _occurrences(words: str, text: str) -> list[int]:
    """Where `text` has these words, and not as a part of longer ones."""
    starts = []
    start = text.find(words)
    while start >= 0:
        neighbours = text[max(0, start - 1) : start] + text[start + len(words) :][:1]
        if not _WORD.search(neighbours):
            starts.append(start)
        start = text.find(words, start + 1)
    return starts


def _replaced(text: str, edits: list[tuple[int, str, str]]) -> str:
    """Each edit is a position, the text that is there, and the text to put in its place."""
    for start, old, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[start + len(old) :]
    return text
