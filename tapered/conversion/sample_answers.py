"""A chat model's answers to a few requests, before and after. They show what no figure does."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..aliases import Model, Tokenizer
from ..data.chats import Chat
from ..data.encoding import RowEncoder
from ..data.requests import Request
from ..data.rows import Record
from ..data.templates import chat_frame
from ..inference.answering import Answerer
from ..inference.streaming import generating_on

_REQUESTS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "Give me one tip for sleeping better.",
)
_NEW_TOKENS = 32


@dataclass(frozen=True)
class SampleAnswer:
    """Greedy answers. One that was cut short ends with "..."."""

    request: str
    before: str
    after: str


def sample_answers(
    source: Model, tokenizer: Tokenizer, result: Model, result_tokenizer: Tokenizer, device: torch.device
) -> list[SampleAnswer]:
    """None at all for a model that cannot chat."""
    if not _can_chat(source, tokenizer):
        return []
    befores = greedy_answers(source, tokenizer, _REQUESTS, _NEW_TOKENS, device)
    afters = greedy_answers(result, result_tokenizer, _REQUESTS, _NEW_TOKENS, device)
    return [
        SampleAnswer(request, before, after)
        for request, before, after in zip(_REQUESTS, befores, afters, strict=True)
        if before is not None and after is not None
    ]


def _can_chat(model: Model, tokenizer: Tokenizer) -> bool:
    """A template may come with tokens that were added to the tokenizer, and never to the model."""
    frame = chat_frame(tokenizer)
    if frame is None or tokenizer.eos_token_id is None:
        return False
    tokens = tokenizer(frame.start + " ".join(_REQUESTS) + frame.before_answer, verbose=False).input_ids
    return max(*tokens, tokenizer.eos_token_id) < model.config.vocab_size


def greedy_answers(
    model: Model, tokenizer: Tokenizer, texts: Sequence[str], new_tokens: int, device: torch.device
) -> list[str | None]:
    """To each text as a user's turn. `None` where that leaves the model no room."""
    chats = [Chat([{"role": "user", "content": text}]) for text in texts]
    requests = [Request.of(number, Record(number, ("messages",), chat)) for number, chat in enumerate(chats, 1)]
    encoder = RowEncoder(tokenizer, model.config.max_position_embeddings)
    answerer = Answerer(model, encoder, new_tokens, model.config.num_hidden_layers, device)
    with generating_on(model, device):
        rows = answerer.answer_rows(requests, "Answering")
    return [None if row is None else row.texts[0].strip() + ("" if row.have_ended else "...") for row in rows]
