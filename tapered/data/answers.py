"""From a row to tokens, with a mark on each that belongs to an answer."""

import os
from collections.abc import Iterator
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError
from .files import is_chat
from .rows import require_chat_template
from .tokens import first_token_of

Marked = tuple[list[int], list[bool]]


class AnswerMarker:
    """A prompt always gets the tokens that it would get alone, as it does when the model is served."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eos_token_id is None:
            raise TaperedError("The tokenizer has no end token to close an answer with. Set its eos_token.")
        self.tokenizer, self.first_token = tokenizer, first_token_of(tokenizer)
        added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        self.special = added.union(tokenizer.all_special_ids)

    def mark(self, values: list[Any], number: int) -> list[Marked]:
        """The sequences of row `number`, from the values of its columns. Of several columns, the last answers."""
        *prompts, answer = values
        prompts = [value for value in prompts if value not in (None, "", [])]
        if all(map(is_chat, [*prompts, answer])):
            require_chat_template(self.tokenizer)
            given = [turn for chat in prompts for turn in chat]
            if marked := list(self._chat(given + answer, len(given))):
                return marked
            raise TaperedError(f"Row {number} has no assistant turn that follows another. Correct or remove it.")
        if len(values) == 1:
            raise TaperedError(
                "--answers-only needs rows with an answer, and these are plain text. Give prompt and completion "
                "columns, or messages, or name the prompt's column and then the answer's with --text-column."
            )
        if not prompts or answer is None or not str(answer).strip():
            raise TaperedError(f"Row {number} has no {'answer' if prompts else 'prompt'}. Correct or remove it.")
        if not all(isinstance(value, str | int | float) for value in [*prompts, answer]):
            raise TaperedError(f"Row {number} is neither all text nor all messages. Correct it.")
        prompt, ids = self._pair("\n".join(map(str, prompts)), str(answer), self.first_token)
        ids += [] if ids[-1:] == [self.tokenizer.eos_token_id] else [self.tokenizer.eos_token_id]
        return [(prompt + ids, [False] * len(prompt) + [True] * len(ids))]

    def _chat(self, turns: list[dict[str, Any]], first: int) -> Iterator[Marked]:
        """One sequence, unless the template rewrites earlier turns, as those that drop old reasoning do."""
        ids: list[int] = []
        marks: list[bool] = []
        for index in range(max(first, 1), len(turns)):
            if turns[index]["role"] != "assistant":
                continue
            asked = self.tokenizer.apply_chat_template(turns[:index], tokenize=False, add_generation_prompt=True)
            prompt, answer = self._pair(asked, self._last_turn(turns[: index + 1], asked), None)
            if prompt[: len(ids)] != ids:
                yield ids, marks
                marks = []
            answer = self._closed(answer)
            ids, marks = prompt + answer, marks + [False] * (len(prompt) - len(marks)) + [True] * len(answer)
        if ids:
            yield ids, marks

    def _last_turn(self, turns: list[dict[str, Any]], asked: str) -> str:
        """The text that the template gives the last turn, after the prompt `asked`."""
        whole = self.tokenizer.apply_chat_template(turns, tokenize=False)
        if whole.startswith(asked):
            return whole[len(asked) :]
        # The prompt changes once it is answered: Mistral's drops its system text. So see where another answer differs.
        other = self.tokenizer.apply_chat_template(
            [*turns[:-1], {"role": "assistant", "content": "\0"}], tokenize=False
        )
        shared = os.path.commonprefix([whole, other])  # noqa: RUF071 (they are no paths)
        return whole[len(shared if asked[-1:].isspace() else shared.rstrip()) :]

    def _pair(self, prompt: str, answer: str, first_token: int | None) -> tuple[list[int], list[int]]:
        texts = [prompt, prompt + answer, answer]
        asked, joint, alone = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        # Alone, an answer may gain a leading space. Joined, its first token may swallow the prompt's last.
        answered = joint[len(asked) :] if joint[: len(asked)] == asked else alone
        return asked if first_token is None or asked[:1] == [first_token] else [first_token, *asked], answered

    def _closed(self, answer: list[int]) -> list[int]:
        """Up to the token that ends the turn. What a template puts after that, the model never writes."""
        end = None
        for index in reversed(range(len(answer))):
            if answer[index] in self.special:
                end = index
            elif self.tokenizer.decode(answer[index]).strip():
                break
        return [*answer, self.tokenizer.eos_token_id] if end is None else answer[: end + 1]
