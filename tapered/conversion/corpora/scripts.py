"""What a row of written text is to be: documents, or a chat. A script gives some tokens, and the model the rest."""

import itertools
import random
import sys
from collections.abc import Generator, Iterable, Iterator

from ...aliases import Model, Tokenizer
from ...data.encoding import RowEncoder
from ...data.examples import stop_tokens
from ...data.templates import ChatFrame, chat_frame
from .openings import document_opening, request_opening

# It yields the tokens of a row, without end. By yielding None, it asks which token the model would write next.
Script = Generator[int | None, int | None, None]

_ONE_DOCUMENT_IN = 4  # rows of a chat model. Some base models have a template too
_LONGEST_REQUEST = 24  # tokens, after its opening
_MOST_FIXED_SHARE = 0.75  # of a chat's row


def _frame_that_fits(encoder: RowEncoder, length: int) -> ChatFrame | None:
    """A long system prompt would fill the rows, and they would all be the same."""
    frame = chat_frame(encoder.tokenizer)
    if frame is None:
        return None
    fixed = len(encoder.tokens(frame.start + frame.before_answer))
    if fixed > _MOST_FIXED_SHARE * length:
        print(
            f"The chat template's own text takes {fixed:,} tokens, and a written row has {length:,}. So the model "
            "writes documents in place of chats. For chats, raise --seq-len or give them with --data.",
            file=sys.stderr,
        )
        return None
    return frame


class Scripts:
    """For rows of `length` tokens. Without a tokenizer, each row goes on from the token that starts a document."""

    def __init__(self, model: Model, tokenizer: Tokenizer | None, length: int, seed: int) -> None:
        self.config = model.config
        self.draws = random.Random(seed)
        self.encoder = None if tokenizer is None else RowEncoder(tokenizer, self.config.max_position_embeddings)
        self.frame = None if self.encoder is None else _frame_that_fits(self.encoder, length)
        self.ends = set(stop_tokens(model.generation_config))
        if self.encoder is not None:
            self.ends.add(self.encoder.tokenizer.eos_token_id)
            if self.frame is not None:
                self.ends.add(self.encoder.end_of_turn)

    def __iter__(self) -> Iterator[Script]:
        for row in itertools.count(1):
            if self.encoder is None:
                yield self._free_text()
            elif self.frame is None or row % _ONE_DOCUMENT_IN == 0:
                yield self._documents(self.encoder)
            else:
                yield self._chat(self.encoder, self.frame)

    def _start_token(self) -> int:
        """The token that starts a document, or a random one for a model that has none."""
        for token in (self.config.bos_token_id, self.config.eos_token_id):
            if isinstance(token, int) and 0 <= token < self.config.vocab_size:
                return token
        return self.draws.randrange(self.config.vocab_size)

    def _given(self, tokens: Iterable[int]) -> Script:
        for token in tokens:
            yield token if token < self.config.vocab_size else self._start_token()  # a tokenizer may have more

    def _free_text(self) -> Script:
        yield self._start_token()
        while True:
            yield (yield None)

    def _until_end(self) -> Generator[int | None, int | None, int]:
        """Returns the end token, which it does not write."""
        while (token := (yield None)) not in self.ends:
            yield token
        assert token is not None
        return token

    def _documents(self, encoder: RowEncoder) -> Script:
        yield from self._given(encoder.prompt(document_opening(self.draws)) or [self._start_token()])
        while True:
            yield (yield from self._until_end())
            yield from self._given(encoder.prompt(document_opening(self.draws)))

    def _chat(self, encoder: RowEncoder, frame: ChatFrame) -> Script:
        before_request = frame.start
        while True:
            opening = request_opening(self.draws)
            yield from self._given(encoder.tokens(before_request + opening))
            if not opening.endswith("."):
                yield from self._rest_of_request(encoder.tokenizer)
            yield from self._given(encoder.tokens(frame.before_answer))
            yield from self._until_end()
            before_request = frame.before_next_request

    def _rest_of_request(self, tokenizer: Tokenizer) -> Script:
        """It is cut short, since a model that learned only answers does not know where a request ends."""
        for _ in range(_LONGEST_REQUEST):
            token = yield None
            text = tokenizer.decode([token])
            if token in self.ends or "\n" in text:
                return
            yield token
            if "?" in text:
                return
