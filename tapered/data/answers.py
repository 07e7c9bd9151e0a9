"""From a row to tokens, with a mark on each that belongs to an answer."""

import os
from collections.abc import Iterator

from ..aliases import Tokenizer
from ..errors import TaperedError
from .chats import Chat, Turn
from .rows import Record, about_row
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

    def mark(self, record: Record) -> list[Marked]:
        """The sequences of one row."""
        if isinstance(chat := record.content, Chat):
            with about_row(record.number):
                chat.checked_text(self.tokenizer)
                if marked := list(self._chat(chat)):
                    return marked
                raise TaperedError("has no assistant turn that follows another. Correct or remove it.")
        *prompts, answer = chat
        if not prompts:
            raise TaperedError(
                "--answers-only needs rows with an answer, and these are plain text. Give prompt and completion "
                "columns, or messages, or name the prompt's column and then the answer's with --text-column."
            )
        if not any(prompts) or not answer.strip():
            lacking = "answer" if any(prompts) else "prompt"
            raise TaperedError(f"Row {record.number} has no {lacking}. Correct or remove it.")
        prompt, ids = self._pair("\n".join(filter(None, prompts)) + record.joint, answer, self.first_token)
        ids += [] if ids[-1:] == [self.tokenizer.eos_token_id] else [self.tokenizer.eos_token_id]
        return [(prompt + ids, [False] * len(prompt) + [True] * len(ids))]

    def _chat(self, chat: Chat) -> Iterator[Marked]:
        """One sequence, unless the template rewrites earlier turns, as those that drop old reasoning do."""
        ids: list[int] = []
        marks: list[bool] = []
        for index, turn in enumerate(chat.turns):
            # A weight of 0 is how OpenAI's files mark a turn that is not to be learned.
            if (
                index < max(chat.given, 1)
                or turn["role"] != "assistant"
                or not turn.get("weight", turn.get("train", 1))
            ):
                continue
            if not turn["content"].strip() and "tool_calls" not in turn:
                raise TaperedError("has an empty answer. Correct or remove it.")
            asked = chat.render(self.tokenizer, chat.turns[:index], ask=True)
            prompt, answer = self._pair(asked, self._last_turn(chat, chat.turns[: index + 1], asked), None)
            if prompt[: len(ids)] != ids:
                yield ids, marks
                marks = []
            answer = self._closed(answer)
            ids, marks = prompt + answer, marks + [False] * (len(prompt) - len(marks)) + [True] * len(answer)
        if ids:
            yield ids, marks

    def _last_turn(self, chat: Chat, turns: list[Turn], asked: str) -> str:
        """The text that the template gives the last turn, after the prompt `asked`."""
        whole = chat.render(self.tokenizer, turns)
        if whole.startswith(asked):
            return whole[len(asked) :]
        # The prompt changes once it is answered: Mistral's drops its system text. So see where another answer differs.
        other = chat.render(self.tokenizer, [*turns[:-1], {"role": "assistant", "content": "\0"}])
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
