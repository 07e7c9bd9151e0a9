"""Exact match: the share of rows whose answer the model writes, greedily and with its own generation settings."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from ..aliases import Model, Tokenizer
from ..data.examples import IGNORED, Batch, Examples, stop_tokens
from ..errors import TaperedError
from ..progress import progress
from .losses import score_labels
from .prefix import Prefix, generation_arguments, shared_prefix
from .streaming import inputs_on

_BATCH_TOKENS = 1024
_GENERATION_BATCH_TOKENS = 8192
_MOST_TOKENS_PER_TOKEN = 2  # how much longer than the row's own a spelling of its answer may be
# The arguments with which `generate` gives one greedy sequence a row, whatever the checkpoint's settings are.
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "max_length": None,
}
# The settings that change which token is taken even without sampling, each with the value at which it does not.
_SETTINGS_THAT_STEER = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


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


@dataclass(frozen=True)
class _Question:
    """One answer of a row, with the row's own tokens before it."""

    row: int
    prompt: list[int]
    answer: list[int]
    likeliest: list[int]  # the model's choice in place of each of the answer's tokens


def stop_strings(settings: GenerationConfig) -> list[str]:
    """The texts at which generation stops."""
    strings = settings.stop_strings or []
    return [strings] if isinstance(strings, str) else strings


def steering_settings(settings: GenerationConfig) -> dict[str, object]:
    """Those of the settings that make greedy generation take another token than the likeliest, or stop sooner."""
    found = {name: getattr(settings, name, None) for name in _SETTINGS_THAT_STEER}
    return {name: value for name, value in found.items() if value not in (None, _SETTINGS_THAT_STEER[name])}


@torch.no_grad()
def score_answers(
    model: Model,
    rows: Examples,
    tokenizer: Tokenizer,
    depth: int,
    depths: Sequence[int],
    device: torch.device,
) -> AnswerScores:
    """The loss at each of `depths`, and exact match at `depth`, which is one of them."""
    require_whole_row(rows)
    totals = dict.fromkeys(depths, 0.0)
    tokens = 0
    prefix = Prefix(model, shared_prefix(rows, model.config), device)
    judge = _Judge(model, tokenizer, depth, device, prefix)
    own_parts = rows.without_first(prefix.length)
    for group in progress("Scoring answers", own_parts.batches(_BATCH_TOKENS), unit="batch", leave=False):
        batch = own_parts.batch(group)
        scores = score_labels(model, batch["input_ids"].to(device), batch["labels"].to(device), depths, prefix)
        for each in depths:
            totals[each] += scores[each][0]
        counts = (batch["labels"][:, 1:] != IGNORED).sum(1).tolist()
        tokens += sum(counts)
        for index, likeliest in zip(group.tolist(), scores[depth][1].split(counts), strict=True):
            if rows.is_whole[index]:
                for question in _questions(index, rows[index], likeliest.tolist()):
                    judge.ask(question)
    wrong = judge.wrong_rows()
    matches = [index not in wrong for index in np.flatnonzero(rows.is_whole).tolist()]
    return AnswerScores({each: total / tokens for each, total in totals.items()}, tokens, matches)


def require_whole_row(rows: Examples) -> None:
    """Refuse rows of which none can be judged."""
    if not rows.is_whole.any():
        raise TaperedError(
            "Every row to score is cut short, so no answer can be checked. Give shorter rows, or more --seq-len."
        )


def _questions(index: int, row: Batch, likeliest: list[int]) -> list[_Question]:
    ids = row["input_ids"].tolist()
    choices = iter(likeliest)
    questions = []
    start = 0
    for is_answer, run in itertools.groupby((row["labels"] != IGNORED).tolist()):
        stop = start + len(list(run))
        if is_answer:
            questions.append(
                _Question(index, ids[:start], ids[start:stop], list(itertools.islice(choices, stop - start)))
            )
        start = stop
    return questions


class _Judge:
    """Finds the rows in which some answer is not the one that generation would write.

    Plain greedy decoding follows the row's answer up to the first token that is predicted otherwise. So the pass that
    gave the loss settles nearly every row. Where the settings steer generation, it is really run.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, depth: int, device: torch.device, prefix: Prefix) -> None:
        self.prefix = prefix
        self.model = model
        self.tokenizer = tokenizer
        self.depth = depth
        self.device = device
        self.ends = {tokenizer.eos_token_id, *stop_tokens(model.generation_config)}
        self.is_steered = bool(steering_settings(model.generation_config))
        self.stop_strings = stop_strings(model.generation_config)
        self._wrong: set[int] = set()
        # Those that wait are batched by their prompts' length, since a penalty would count any padding as text.
        self._waiting: dict[tuple[int, int], list[_Question]] = defaultdict(list)

    def ask(self, question: _Question) -> None:
        if not self.is_steered:
            if not self._follows(question):
                self._wrong.add(question.row)
            return
        key = (len(question.prompt), question.answer[-1])
        self._waiting[key].append(question)
        if len(self._waiting[key]) * len(question.prompt + question.answer) >= _GENERATION_BATCH_TOKENS:
            self._generate(self._waiting.pop(key))

    def wrong_rows(self) -> set[int]:
        while self._waiting:
            self._generate(self._waiting.popitem()[1])
        return self._wrong

    def _generate(self, questions: list[_Question]) -> None:
        prompts = torch.tensor([question.prompt for question in questions], device=self.model.device)
        length = prompts.shape[1]
        ends = self.ends | {questions[0].answer[-1]}
        longest = _MOST_TOKENS_PER_TOKEN * max(len(question.answer) for question in questions)
        own = generation_arguments(self.model, self.depth, self.prefix, len(questions))
        with inputs_on(self.model, self.device):
            sequences = self.model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                **GREEDY,
                max_new_tokens=min(longest, self.model.config.max_position_embeddings - length),
                eos_token_id=sorted(ends),
                pad_token_id=questions[0].answer[-1],
                tokenizer=self.tokenizer,
                **own,
            )
        for question, written in zip(questions, sequences[:, length:].tolist(), strict=True):
            answer = list(itertools.takewhile(lambda token: token not in ends, written))
            text = self._text(answer)
            has_ended = len(answer) < len(written) or any(stop in text for stop in self.stop_strings)
            if not has_ended or text.strip() != self._text(question.answer[:-1]).strip():
                self._wrong.add(question.row)

    def _follows(self, question: _Question) -> bool:
        """More passes are needed only while the model may be spelling the same text with other tokens."""
        wanted = self._text(question.answer[:-1]).strip()
        ends = self.ends | {question.answer[-1]}
        draft = question.answer
        likeliest = question.likeliest
        for _ in range(_MOST_TOKENS_PER_TOKEN * len(question.answer)):  # a model might write nothing but spaces
            written = _as_far_as_known(likeliest, draft, ends)
            if written[-1] in ends:
                return self._text(written[:-1]).strip() == wanted
            text = self._text(written).lstrip().rstrip("\ufffd")  # a token can end inside a character
            if not wanted.startswith(text) and text.rstrip() != wanted:
                return False
            rest = self.tokenizer(wanted[len(text) :], add_special_tokens=False).input_ids
            draft = written + rest + question.answer[-1:]
            if len(question.prompt + draft) > self.model.config.max_position_embeddings:
                return False
            ids = torch.tensor([question.prompt + draft], device=self.device)
            labels = torch.tensor([[IGNORED] * len(question.prompt) + draft], device=self.device)
            likeliest = score_labels(self.model, ids, labels, [self.depth])[self.depth][1].tolist()
        return False

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _as_far_as_known(likeliest: list[int], draft: list[int], ends: set[int]) -> list[int]:
    """What greedy decoding writes, up to and with the first token that ends it or that leaves the draft."""
    for index, (chosen, drafted) in enumerate(zip(likeliest, draft, strict=True)):
        if chosen != drafted or chosen in ends:
            return likeliest[: index + 1]
    return likeliest
