"""Finds the words that an answer copies from its prompt."""

from dataclasses import dataclass

import regex  # unlike re, it counts a combining mark as part of its word

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # with no spaces to go by, each character stands as a word
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_MOST_COMPARED_WORDS = 4


@dataclass(frozen=True)
class Place:
    """Where in an answer a copy stands. The rest of the answer is part of that, since a class may go with the copy."""

    label: str  # the word and signs just before it, such as artist="
    other_words: tuple[str, ...]  # those of the answer that are neither copies nor labels


@dataclass(frozen=True)
class Copy:
    """Words that an answer has from its prompt, and where they start in each."""

    text: str
    in_prompt: int
    in_answer: int
    place: Place


def find_copies(prompt: str, answer: str) -> list[Copy]:
    """The longest runs of the answer's words that the prompt has exactly once."""
    runs = _copied_runs(prompt, answer)
    labels = []
    other_words: list[str] = []
    previous_end = 0
    for text, _, in_answer in runs:
        words = list(_WORD.finditer(answer, previous_end, in_answer))
        labels.append(answer[words[-1].start() : in_answer] if words else "")
        other_words += [word[0] for word in words[:-1]]
        previous_end = in_answer + len(text)
    other_words += _WORD.findall(answer, previous_end)
    return [Copy(*run, Place(label, tuple(other_words))) for run, label in zip(runs, labels, strict=True)]


def _copied_runs(prompt: str, answer: str) -> list[tuple[str, int, int]]:
    """Each one's text, and where it starts in the prompt and in the answer."""
    edges = {edge for word in _WORD.finditer(prompt) for edge in word.span()}
    words = list(_WORD.finditer(answer))
    runs = []
    taken: set[int] = set()  # the prompt's characters that are copied already
    first = 0
    while first < len(words):
        start = words[first].start()
        last = first
        while last < len(words) and _occurrences(answer[start : words[last].end()], prompt, edges):
            last += 1
        if last == first:
            first += 1
            continue
        text = answer[start : words[last - 1].end()]
        found = _occurrences(text, prompt, edges)
        characters = set(range(found[0], found[0] + len(text)))
        is_label = answer[start + len(text) :].lstrip("\"' ").startswith(("=", ":", "("))  # as in artist="..."
        if len(found) == 1 and not characters & taken and not is_label:
            runs.append((text, found[0], start))
            taken |= characters
        first = last
    return runs


def _occurrences(words: str, text: str, edges: set[int]) -> list[int]:
    """Where `text` has these words, and not as a part of longer ones. `edges` are where its words start and end."""
    starts = []
    start = text.find(words)
    while start >= 0:
        if start in edges and start + len(words) in edges:
            starts.append(start)
        start = text.find(words, start + 1)
    return starts


def phrases(text: str) -> set[str]:
    """Every run of a few of its words."""
    words = list(_WORD.finditer(text))
    found = set()
    for index, first in enumerate(words):
        for last in words[index : index + _MOST_COMPARED_WORDS]:
            found.add(text[first.start() : last.end()])
    return found
