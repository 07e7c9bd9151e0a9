"""Examples to analyse: a prompt and what follows it, from running text or from rows."""

import itertools
import json
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..aliases import Tokenizer
from ..data import Data, DataLike, Reading, tokenize, window_length
from ..data.tokens import check_vocabulary
from ..errors import TaperedError, check_count
from .information import MAX_PROFILE_ROWS, MIN_PROFILE_ROWS

_ANSWER_TOKENS = 16  # each costs a head at every depth
_TEXT_TOKENS = 32
_PAIRS = (("prompt", "answer"), ("prompt", "completion"), ("question", "answer"))


@dataclass(frozen=True)
class Example:
    """Information is measured on the answer's first token, and loss and accuracy on all of them."""

    prompt: Sequence[int]
    answer: Sequence[int]
    signal: Sequence[int] = ()  # positions in the prompt that are marked

    def __post_init__(self) -> None:
        if not len(self.prompt) or not len(self.answer):
            raise TaperedError("An example's prompt or answer has no token. Give both some text.")


@dataclass(frozen=True)
class Batch:
    """Padded on the right, where a causal model cannot see it."""

    ids: torch.Tensor  # (batch, tokens)
    is_real: torch.Tensor  # not padding
    is_scored: torch.Tensor  # the next token belongs to the answer
    targets: torch.Tensor  # (scored,)


def batches(examples: Sequence[Example], size: int, device: torch.device) -> Iterator[Batch]:
    for start in range(0, len(examples), check_count("batch_size", size)):
        group = examples[start : start + size]
        rows = [torch.tensor([*example.prompt, *example.answer[:-1]]) for example in group]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        positions = torch.arange(ids.shape[1])
        is_real = positions < torch.tensor([[len(row)] for row in rows])
        is_scored = is_real & (positions >= torch.tensor([[len(example.prompt) - 1] for example in group]))
        targets = torch.tensor([token for example in group for token in example.answer])
        yield Batch(*(tensor.to(device) for tensor in (ids, is_real, is_scored, targets)))


def read_examples(
    data: DataLike,
    tokenizer: Tokenizer,
    config: PreTrainedConfig,
    samples: int = 100,
    seq_len: int | None = None,
    seed: int = 0,
) -> list[Example]:
    """Up to `samples` examples, from all over the data.

    Rows with `prompt` and `answer` columns are taken as they are, with prompts cut on the left to `seq_len`. A
    `signal` column lists the `[start, end]` character spans to mark. Anything else is running text, in windows.
    """
    data, samples = Data.of(data), check_count("samples", samples, MIN_PROFILE_ROWS, MAX_PROFILE_ROWS)
    columns = None if data.text_columns else _pair_columns(data)
    if columns is None:
        length, tokens = window_length(seq_len, config, _TEXT_TOKENS), tokenize(data, tokenizer, config.vocab_size)
        split = length - min(_ANSWER_TOKENS, length // 2)
        windows = [tokens.window(start, length).tolist() for start in tokens.spread(samples, length)]
        examples = [Example(window[:split], window[split:]) for window in windows]
    else:
        rows, length = _sample(data.rows(columns), samples, seed), window_length(seq_len, config)
        examples = [_from_row(row, columns, tokenizer) for row in rows]
        if cut := sum(len(example.prompt) + len(example.answer) > length for example in examples):
            warnings.warn(f"{cut} rows lose the start of their prompt to fit in {length} tokens.", stacklevel=2)
        examples = [_fit(example, length) for example in examples]
        ids = [token for example in examples for token in (*example.prompt, *example.answer)]
        check_vocabulary(ids, config.vocab_size)
        start = tokenizer.decode([*examples[0].prompt, *examples[0].answer])
        Reading(str(data), list(columns), rows=len(rows), tokens=len(ids), start=start).show()
    if len(examples) < MIN_PROFILE_ROWS:
        raise TaperedError(f"The data gives only {len(examples)} examples. Give enough for {MIN_PROFILE_ROWS}.")
    return examples


def _pair_columns(data: Data) -> tuple[str, str] | None:
    """The names of the prompt and the answer, if every source has them."""
    found = set()
    for source in data.parts():
        try:
            row = next(source.rows([name for pair in _PAIRS for name in pair]), {})
        except TaperedError:  # reading it as text will name the fault, if there is one
            row = {}
        found.add(next((pair for pair in _PAIRS if all(isinstance(row.get(name), str | int) for name in pair)), None))
    if len(found) > 1:
        raise TaperedError("The data mixes kinds of rows, or rows and running text. Give one kind.")
    return found.pop()


def _sample(rows: Iterator[dict[str, Any]], count: int, seed: int) -> list[dict[str, Any]]:
    """A uniform sample in one pass, holding no more than `count` rows."""
    rng, kept = random.Random(seed), list(itertools.islice(rows, count))
    for seen, row in enumerate(rows, count + 1):
        if (slot := rng.randrange(seen)) < count:
            kept[slot] = row
    return kept


def _from_row(row: dict[str, Any], columns: tuple[str, str], tokenizer: Tokenizer) -> Example:
    if any(row.get(name) in (None, "") for name in columns):
        raise TaperedError(f"A row has no {' or no '.join(columns)}: {str(row)[:200]}. Fill it in, or remove it.")
    prompt, answer = (str(row[name]) for name in columns)
    if prompt[-1].isalnum() or prompt[-1] in ".?!:":
        answer = f" {answer}" if answer[0].isalnum() else answer
    # Tokenised together, as the model would meet them: a space at the seam belongs to the answer's first token.
    encoded = tokenizer(prompt + answer, return_offsets_mapping=True, verbose=False)
    offsets = encoded.offset_mapping
    split = next((index for index, (_, end) in enumerate(offsets) if end > len(prompt)), len(offsets))
    spans = _spans(row.get("signal"))
    marked = [i for i, (start, end) in enumerate(offsets[:split]) if any(start < b and a < end for a, b in spans)]
    return Example(encoded.input_ids[:split], encoded.input_ids[split : split + _ANSWER_TOKENS], marked)


def _spans(signal: Any) -> list[tuple[int, int]]:
    try:
        spans = json.loads(signal) if signal and isinstance(signal, str) else signal or []
        return [(int(start), int(end)) for start, end in spans]
    except (TypeError, ValueError) as error:
        raise TaperedError(f"A row's signal is {str(signal)[:100]}. Give character spans, such as [[0, 3]].") from error


def _fit(example: Example, length: int) -> Example:
    answer = example.answer[: length // 2] if len(example.prompt) + len(example.answer) > length else example.answer
    lost = max(0, len(example.prompt) + len(answer) - length)
    signal = [position - lost for position in example.signal if position >= lost]
    return replace(example, prompt=example.prompt[lost:], answer=answer, signal=signal)
