"""Rows that each stay a sequence of their own, and of which only the answers are scored."""

import hashlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from ..aliases import Config, Tokenizer
from ..errors import TaperedError
from .answers import AnswerMarker
from .reading import Reading
from .sources import Data, DataLike
from .tokens import check_vocabulary, token_limit, window_length

IGNORED = -100  # the label that transformers' losses skip
Batch = dict[str, torch.Tensor]
_DEFAULT_LENGTH = 2048
_POOL_BATCHES = 16


@dataclass(frozen=True, eq=False)
class Examples(torch.utils.data.Dataset):
    """Token ids beside their labels, read from disk as they are needed."""

    pairs: np.ndarray  # (tokens, 2)
    starts: np.ndarray
    lengths: np.ndarray
    is_whole: np.ndarray  # false for a row that was cut short
    left_out: int = 0  # rows that were cut short before their answer
    reading: Reading | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Batch:
        ids, labels = torch.from_numpy(self._pairs_of(index).astype(np.int64)).T
        return {"input_ids": ids, "labels": labels}

    def _pairs_of(self, index: int) -> np.ndarray:
        return self.pairs[self.starts[index] : self.starts[index] + self.lengths[index]]

    @property
    def token_count(self) -> int:
        return int(self.lengths.sum())

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pairs.data).hexdigest()

    def select(self, rows: np.ndarray) -> "Examples":
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows], is_whole=self.is_whole[rows])

    def spread(self, count: int | None) -> "Examples":
        """Up to `count` evenly spaced rows."""
        return self.select(np.linspace(0, len(self) - 1, min(count or len(self), len(self))).astype(np.int64))

    def prompt_keys(self) -> np.ndarray:
        """A number for each row, shared by the rows that are alike up to their last answer."""
        keys = bytearray()
        for ids, labels in (self._pairs_of(index).T for index in range(len(self))):
            last_start = np.flatnonzero(np.diff((labels != IGNORED).astype(np.int8)) > 0)[-1] + 1
            keys += hashlib.sha256(ids[:last_start].tobytes()).digest()[:8]
        return np.frombuffer(keys, np.uint64)

    def unknown_ends(self, settings: GenerationConfig) -> list[int]:
        """The tokens that close these answers, and that generation with `settings` would not stop at."""
        ends = np.unique(self.pairs[(self.starts + self.lengths - 1)[self.is_whole], 0]).tolist()
        return [token for token in ends if token not in stop_tokens(settings)]

    def teach_ends(self, settings: GenerationConfig) -> None:
        """Make generation stop where the answers do. A base model's settings seldom list its template's end token."""
        if unknown := self.unknown_ends(settings):
            settings.eos_token_id = [*stop_tokens(settings), *unknown]

    def batches(self, tokens: int) -> list[np.ndarray]:
        """The indices of all rows, in groups of like length that hold at most `tokens` with their padding."""
        order, groups = np.argsort(-self.lengths, kind="stable"), []
        while len(order):
            group, order = np.split(order, [max(1, tokens // self.lengths[order[0]])])
            groups.append(group)
        return groups

    def batch(self, rows: np.ndarray) -> Batch:
        return pad([self[row] for row in rows])


def stop_tokens(settings: GenerationConfig) -> list[int]:
    ends = settings.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def pad(rows: Sequence[Batch]) -> Batch:
    """On the right, where a causal model needs no mask: no real token can see what follows it."""
    return {
        name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=filler)
        for name, filler in (("input_ids", 0), ("labels", IGNORED))
    }


class SimilarLengths(torch.utils.data.Sampler[int]):
    """A shuffle in which each run of `batch` rows has like lengths, so that little of it is padding.

    transformers' own grouping goes from long to short over 50 batches, and a short run would see that as a curriculum.
    """

    def __init__(self, lengths: np.ndarray, batch: int, seed: int) -> None:
        self.lengths, self.batch, self.seed, self.epoch = lengths, batch, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        order, rest = np.split(random.permutation(len(self)), [len(self) - len(self) % self.batch])
        pools = np.arange(len(order)) // (_POOL_BATCHES * self.batch)
        batches = order[np.lexsort((self.lengths[order], pools))].reshape(-1, self.batch)
        return iter([*random.permutation(batches).flatten().tolist(), *rest.tolist()])


def read_task_rows(data: DataLike | Examples, tokenizer: Tokenizer, config: Config, seq_len: int | None) -> Examples:
    """Read all of `data` into a temporary file. Rows of more than `seq_len` tokens are cut short, with a warning."""
    if isinstance(data, Examples):
        return data
    data, longest = Data.of(data), window_length(seq_len, config, _DEFAULT_LENGTH)
    limit, lengths, is_whole, left_out, count = token_limit(data), [], [], 0, 0
    reading = Reading(str(data), answers_only=True)
    with tempfile.TemporaryFile() as file:
        for ids, marks in data.marked(tokenizer, AnswerMarker(tokenizer).mark, reading):
            check_vocabulary(ids, config.vocab_size)
            reading.note_start(reading.start or tokenizer.decode(ids))
            if not any(marks[1:longest]):
                left_out += 1
                continue
            file.write(np.stack([ids, np.where(marks, ids, IGNORED)], axis=1)[:longest].astype(np.int32).tobytes())
            lengths.append(min(len(ids), longest))
            is_whole.append(len(ids) <= longest)
            if (count := count + lengths[-1]) >= limit:
                reading.is_stopped = True
                break
        has_room = longest < config.max_position_embeddings
        fix = "Raise --seq-len, or shorten them." if has_room else "The model has no more positions, so shorten them."
        if not lengths:
            raise TaperedError(f"In no row of {data} does the answer start within {longest} tokens. {fix}")
        if cut := is_whole.count(False) + left_out:
            warnings.warn(
                f"{cut:,} of {len(lengths) + left_out:,} rows of {data} are cut short at {longest} tokens. "
                f"{left_out:,} of those lose their whole answer, and are left out. {fix}",
                stacklevel=1,
            )
        file.flush()
        reading.tokens = count
        reading.show()
        pairs, sizes = np.memmap(file, dtype=np.int32, mode="r", shape=(count, 2)), np.array(lengths)
        return Examples(pairs, sizes.cumsum() - sizes, sizes, np.array(is_whole), left_out, reading)
