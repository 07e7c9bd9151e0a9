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
from ..data import Data, DataLike, Examples, Reading, tokenize, window_length
from ..data.chats import answer_text, plain_text
from ..data.encoding import RowEncoder
from ..data.examples import IGNORED
from ..data.tokens import check_vocabulary
from ..errors import TaperedError, check_count
from .information import MAX_PROFILE_ROWS, MIN_PROFILE_ROWS

_ANSWER_TOKENS = 16  # each costs a head at every depth
_TEXT_TOKENS = 32
_MOST_CHARACTERS_PER_TOKEN = 64  # a longer prompt loses its start before it is tokenised
TASK_COLUMNS = ("prompt", "completion")
_PAIRS = (("prompt", "answer"), TASK_COLUMNS, ("question", "answer"))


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
    data = Data.of(data)
    samples = check_count("samples", samples, MIN_PROFILE_ROWS, MAX_PROFILE_ROWS)
    columns = pair_columns(data)
    if columns is None:
        length = window_length(seq_len, config, _TEXT_TOKENS)
        tokens = tokenize(data, tokenizer, config.vocab_size)
        split = length - min(_ANSWER_TOKENS, length // 2)
        windows = [tokens.window(start, length).tolist() for start in tokens.spread(samples, length)]
        examples = [Example(window[:split], window[split:]) for window in windows]
    else:
        rows = _sample(data.rows(columns), samples, seed)
        length = window_length(seq_len, config)
        encoder = RowEncoder(tokenizer, _MOST_CHARACTERS_PER_TOKEN * length)
        examples = [_from_row(row, columns, encoder) for row in rows]
        cut = sum(len(example.prompt) + len(example.answer) > length for example in examples)
        if cut:
            warnings.warn(f"{cut} rows lose the start of their prompt to fit in {length} tokens.", stacklevel=2)
        examples = [_fit(example, length) for example in examples]
        ids = [token for example in examples for token in (*example.prompt, *example.answer)]
        check_vocabulary(ids, config.vocab_size)
        start = tokenizer.decode([*examples[0].prompt, *examples[0].answer], clean_up_tokenization_spaces=False)
        Reading(str(data), list(columns), rows=len(rows), tokens=len(ids), start=start).show()
    if len(examples) < MIN_PROFILE_ROWS:
        raise TaperedError(f"The data gives only {len(examples)} examples. Give enough for {MIN_PROFILE_ROWS}.")
    return examples


def examples_of_task(rows: Examples) -> list[Example]:
    """The first answer of each of a task's rows."""
    examples = []
    for index in range(len(rows)):
        ids = rows[index]["input_ids"].tolist()
        is_answer = (rows[index]["labels"] != IGNORED).tolist()
        start = is_answer.index(True)
        stop = [*is_answer, False].index(False, start)
        examples.append(Example(ids[:start], ids[start:stop][:_ANSWER_TOKENS]))
    if len(examples) < MIN_PROFILE_ROWS:
        raise TaperedError(f"The data gives only {len(examples)} examples. Give enough for {MIN_PROFILE_ROWS}.")
    return examples


def pair_columns(data: Data) -> tuple[str, str] | None:
    """The names of the prompt and the answer, if every source has them and no others were named."""
    if data.text_columns:
        return None
    found = set()
    for source in data.parts():
        try:
            row = next(source.rows([name for pair in _PAIRS for name in pair]), {})
        except TaperedError:  # reading it as text will name the fault, if there is one
            row = {}
        pairs = [pair for pair in _PAIRS if all(isinstance(row.get(name), str | int | float) for name in pair)]
        found.add(pairs[0] if pairs else None)
    if len(found) > 1:
        raise TaperedError("The data mixes kinds of rows, or rows and running text. Give one kind.")
    return found.pop()


def _sample(rows: Iterator[dict[str, Any]], count: int, seed: int) -> list[dict[str, Any]]:
    """A uniform sample in one pass, holding no more than `count` rows."""
    rng = random.Random(seed)
    kept = list(itertools.islice(rows, count))
    for seen, row in enumerate(rows, count + 1):
        slot = rng.randrange(seen)
        if slot < count:
            kept[slot] = row
    return kept


def _from_row(row: dict[str, Any], columns: tuple[str, str], encoder: RowEncoder) -> Example:
    prompt = plain_text(row.get(columns[0]))
    answer = answer_text(row.get(columns[1]))
    if not prompt or not answer:
        raise TaperedError(f"A row has no {' or no '.join(columns)}: {str(row)[:200]}. Fill it in, or remove it.")
    if columns != TASK_COLUMNS:  # an answer is the next word, where a completion is the very text that follows
        is_unspaced = (prompt[-1].isalnum() or prompt[-1] in ".?!:") and answer[0].isalnum()
        if is_unspaced or (prompt.endswith(" ") and prompt.strip()):
            prompt = prompt.removesuffix(" ")
            answer = f" {answer}"
    lost = max(0, len(prompt) - encoder.limit // 4)  # a character may take four tokens
    prompt_ids, answer_ids = encoder.pair(prompt[lost:], answer)

    spans = [(start - lost, end - lost) for start, end in _spans(row.get("signal"))]
    offsets = encoder.tokenizer(prompt[lost:], add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    marked = []
    for position, (start, end) in enumerate(offsets, start=len(prompt_ids) - len(offsets)):
        if any(start < span_end and span_start < end for span_start, span_end in spans):
            marked.append(position)
    return Example(prompt_ids, answer_ids[:_ANSWER_TOKENS], marked)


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
