"""A corpus as one stream of tokens on disk, and the windows cut from it."""

import itertools
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..aliases import Config, Tokenizer
from ..errors import TaperedError, check_count
from .reading import Reading
from .sources import Data, DataLike, Document
from .template_options import fixed_options

MIN_TOKENS = 16
_PIECE_CHARACTERS = 1 << 14
# Before a space between two words. Tokenizers split there anyway, so pieces give the tokens of the whole.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


class Tokens:
    """Token ids, read from disk as they are needed."""

    def __init__(self, ids: np.ndarray, first_token: int | None = None, reading: Reading | None = None) -> None:
        self.ids = ids
        self.reading = reading
        self.first_token = first_token  # starts every window, for models that expect a BOS token

    def __len__(self) -> int:
        return len(self.ids)

    def window(self, start: int, length: int) -> torch.Tensor:
        window = torch.from_numpy(self.ids[start : start + length].astype(np.int64))
        if self.first_token is not None and window[0] != self.first_token:
            window = torch.cat([torch.tensor([self.first_token]), window[:-1]])
        return window

    def windows(self, starts: np.ndarray, length: int) -> torch.Tensor:
        return torch.stack([self.window(start, length) for start in starts])

    def spread(self, count: int | None, length: int) -> np.ndarray:
        """The starts of `count` evenly spaced windows. Where they would overlap, of as many as fit."""
        fitting = len(self) // length
        if count is None or count > fitting:
            return np.arange(fitting) * length
        if len(self) <= 2**24:  # float32 holds these exactly, and gives the starts that published protocols use
            return torch.linspace(0, len(self) - length, count).long().numpy()
        return np.linspace(0, len(self) - length, count).astype(np.int64)

    def split(self, count: int, length: int, held_out: int) -> "Split":
        """Up to `count` windows to fit on, and up to `held_out` others that share no token with them."""
        length = min(length, len(self) // 2)
        starts = self.spread(count, length)
        gaps = starts[np.diff(starts, append=len(self)) >= 2 * length] + length
        if len(gaps) >= min(held_out, count):
            return Split(self, length, starts, _pick(gaps, held_out))
        starts = self.spread(None, length)
        held = _pick(starts, min(held_out, max(1, len(starts) // 8)))
        return Split(self, length, _pick(np.setdiff1d(starts, held), count), held)


def _pick(values: np.ndarray, count: int) -> np.ndarray:
    """The middle value of each of `count` equal parts."""
    count = min(count, len(values))
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]


@dataclass(frozen=True)
class Split:
    tokens: Tokens
    length: int
    calibration_starts: np.ndarray
    held_out_starts: np.ndarray

    @property
    def calibration(self) -> torch.Tensor:
        return self.tokens.windows(self.calibration_starts, self.length)

    @property
    def held_out(self) -> torch.Tensor:
        return self.tokens.windows(self.held_out_starts, self.length)

    def training_starts(self) -> np.ndarray:
        """Every window that shares no token with a held-out one."""
        starts = self.tokens.spread(None, self.length)
        return starts[(np.abs(starts[:, None] - self.held_out_starts) >= self.length).all(axis=1)]


def window_length(seq_len: int | None, config: Config, default: int = 512) -> int:
    """The length asked for, if the model has that many positions, or else a default that it has."""
    limit = config.max_position_embeddings
    return min(default, limit) if seq_len is None else check_count("seq_len", seq_len, low=2, high=limit)


def token_limit(data: Data) -> int:
    return sys.maxsize if data.max_tokens is None else check_count("max_tokens", data.max_tokens, low=MIN_TOKENS)


def first_token_of(tokenizer: Tokenizer) -> int | None:
    """The BOS token, if the tokenizer starts a text with one."""
    adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return tokenizer.bos_token_id if adds_bos else None


def check_vocabulary(ids: list[int], vocab_size: int) -> None:
    if max(ids, default=0) >= vocab_size:
        raise TaperedError(
            f"The tokenizer gave token {max(ids)}, and the model has {vocab_size} embeddings. "
            "Use the model's own tokenizer."
        )


def tokenize(data: DataLike | Tokens, tokenizer: Tokenizer, vocab_size: int) -> Tokens:
    """Read all of `data` into a temporary file, with an end-of-sequence token between documents."""
    if isinstance(data, Tokens):
        return data
    data = Data.of(data)
    limit = token_limit(data)
    first_token = first_token_of(tokenizer)
    reading = Reading(str(data), template_options=fixed_options(tokenizer))
    count = 0
    with tempfile.TemporaryFile() as file:
        for ids, so_far in _encode(data.documents(tokenizer, reading), tokenizer, first_token, reading):
            check_vocabulary(ids, vocab_size)
            file.write(np.array(ids, dtype=np.uint32).tobytes())
            count += len(ids)
            if count >= limit:
                count = limit
                reading = replace(reading, is_stopped=True, **so_far)
                break
        if count < MIN_TOKENS:
            raise TaperedError(f"The data holds only {count} tokens. Give text with at least {MIN_TOKENS}.")
        file.flush()
        reading.tokens = count
        reading.show()
        return Tokens(np.memmap(file, dtype=np.uint32, mode="r", shape=(count,)), first_token, reading)


def _encode(
    documents: Iterator[Document], tokenizer: Tokenizer, bos: int | None, reading: Reading
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Each piece's tokens, with the counts up to it, since the pieces are read a batch ahead."""
    eos = tokenizer.eos_token_id
    pieces = (
        (index == 0, piece, {"rows": reading.rows, "files": reading.files})
        for document in documents
        for index, piece in enumerate(_pieces(document))
    )
    previous = eos
    while batch := list(itertools.islice(pieces, 32)):
        reading.note_start(batch[0][1])
        encoded = tokenizer([piece for _, piece, _ in batch], add_special_tokens=False, verbose=False).input_ids
        for (starts_document, _, so_far), ids in zip(batch, encoded, strict=True):
            if starts_document and bos is not None and ids[:1] != [bos]:
                ids = [bos, *ids]
            if starts_document and eos is not None and previous != eos:
                ids = [eos, *ids]
            previous = ids[-1] if ids else previous
            yield ids, so_far


def _pieces(document: Document) -> Iterator[str]:
    """The text in pieces small enough that the tokenizer's memory does not grow with the document."""
    pending = ""
    for text in document:
        pending += text
        start = 0
        while len(pending) - start > _PIECE_CHARACTERS:
            word_break = _LAST_WORD_BREAK.match(pending, start, start + _PIECE_CHARACTERS)
            stop = word_break.end() if word_break else start + _PIECE_CHARACTERS
            yield pending[start:stop]
            start = stop
        pending = pending[start:]
    if pending:
        yield pending
