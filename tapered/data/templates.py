"""What a chat template makes of a chat: the prompt that a server would send, and the text of the answer to it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError, first_line
from .chats import REASONING_KEYS, Chat, Turn
from .system_prompts import ignores_system_prompt
from .values import leaves

_MARK = "XQZMARKZQX"  # a text that no template has, and that none would change
_QUESTION: Turn = {"role": "user", "content": "Question"}
_MARKED_ANSWER: Turn = {"role": "assistant", "content": _MARK}
_CLOSING_TAG = re.compile(r"(</[^<>]+>|<[^<>|]+\|>|\[/\w+\])\s*$")
_OPENING_OVERLAP = 64  # characters at the end of a prompt, with which an answer such as "<think>..." may begin
_UNMISTAKABLE_LENGTH = 32


class PromptMisfit(TaperedError):
    """The answer reasons where the template's prompt does not, or the other way round. A switch may mend that."""


class ChatTemplate:
    """A tokenizer's chat template. Its errors say what is wrong with a row, and leave naming the row to the caller."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise TaperedError("is a chat, and the tokenizer has no chat template. Give it one, or give plain text.")
        self.tokenizer = tokenizer

    def render(self, turns: list[Turn], tools: list[Any] | None = None, ask: bool = False) -> str:
        """The text of these turns. `ask` opens the assistant's next turn."""
        try:
            return self._render([self._as_read(turn) for turn in turns], tools, ask)
        except Exception as error:  # a template can raise anything
            raise TaperedError(f"is refused by the chat template: {first_line(error)} Correct it.") from error

    def _render(self, turns: list[Turn], tools: list[Any] | None, ask: bool) -> str:
        return self.tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, add_generation_prompt=ask)

    def _as_read(self, turn: Turn) -> Turn:
        """The turn in the form that this template reads."""
        if "reasoning_content" in turn:
            turn = turn | dict.fromkeys(REASONING_KEYS, turn["reasoning_content"])
        if self.wants_parts:
            turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
        return turn

    @cached_property
    def wants_parts(self) -> bool:
        """Whether it reads content only as a list of parts, as many templates for pictures do."""
        return not self._shows(_MARK) and self._shows([{"type": "text", "text": _MARK}])

    def _shows(self, content: Any) -> bool:
        try:
            return _MARK in self._render([{"role": "user", "content": content}], None, ask=True)
        except Exception:  # a template can raise anything
            return False

    def whole_text(self, chat: Chat) -> str:
        """All of the chat, as running text."""
        text = self.render(chat.turns, chat.tools)
        count = len(chat.turns)
        first = 0
        if chat.system_prompt is not None and count > 1:
            # Some templates show the system turn only with a request that is still open.
            self.check_shown(chat, range(1), 2, self.render(chat.turns[:2], chat.tools, ask=True))
            first = 1
        self.check_shown(chat, range(first, count), count, text, ask=False)
        self.check_tools_shown(chat)
        return text

    def check_shown(self, chat: Chat, indices: range, count: int, text: str, ask: bool = True) -> None:
        """Refuse a chat if `text`, which has its first `count` turns, lacks one of those at `indices`.

        A template passes over what it does not know. It may drop earlier reasoning, as it would for a server.
        """
        doubtful = []
        for index in indices:
            turn = chat.turns[index]
            if index == 0 and turn["role"] == "system" and ignores_system_prompt(self.tokenizer):
                continue
            if not all(_holds(text, call["function"]["name"]) for call in turn.get("tool_calls", ())):
                raise _left_out("tool calls")
            is_telling = turn["role"] == "user" or len(turn["content"]) >= _UNMISTAKABLE_LENGTH
            if turn["role"] == "assistant" or not turn["content"] or (is_telling and _holds(text, turn["content"])):
                continue
            doubtful.append(index)
        if not doubtful:
            return

        # A short text may be there by chance, and a template may take a word such as /no_think out of a long one.
        turns = chat.turns[:count]
        for index in doubtful:
            turns[index] = turns[index] | {"content": f"{_MARK}{index}Q"}
        shown = set(re.findall(rf"{_MARK}(\d+)Q", self.render(turns, chat.tools, ask)))
        for index in doubtful:
            if str(index) not in shown:
                raise _left_out(f"{turns[index]['role']} turn")

    def check_tools_shown(self, chat: Chat) -> None:
        """Refuse a chat whose list of tools makes no difference to its first prompt."""
        if not chat.tools:
            return
        count = next((index for index, turn in enumerate(chat.turns) if turn["role"] == "assistant"), None)
        opening = chat.turns[: count or None]
        if self.render(opening, chat.tools, ask=True) == self.render(opening, None, ask=True):
            raise _left_out("tools")

    def answer_after(self, prompt: str, chat: Chat, index: int) -> str:
        """All that the template writes for the turn at `index`, after `prompt`, which asks for it."""
        turn = chat.turns[index]
        whole = self.render(chat.turns[: index + 1], chat.tools)
        answer = whole[len(prompt) :] if whole.startswith(prompt) else self._answer_after_rewriting(chat, index)
        written = prompt[-_OPENING_OVERLAP:] + answer
        for what, text in _texts_of(turn):
            if not _holds(written, text):
                raise _left_out(what)
        return answer

    def _answer_after_rewriting(self, chat: Chat, index: int) -> str:
        """Earlier turns can change once they are answered, as Mistral's do. So compare only what follows them."""
        *earlier, request, turn = chat.turns[: index + 1]
        marked = [*earlier, request | {"content": request["content"] + _MARK}]

        def after_request(turns: list[Turn], ask: bool = False) -> str:
            return self.render([*marked, *turns], chat.tools, ask).partition(_MARK)[2]

        asked = after_request([], ask=True)
        answered = after_request([turn])
        if asked and answered.startswith(asked):
            return answered[len(asked) :]

        # A request may also close an empty block of reasoning, which a finished turn does not show.
        opening = after_request([_MARKED_ANSWER]).partition(_MARK)[0]
        only_skips_reasoning = asked.startswith(opening) and _CLOSING_TAG.search(asked[len(opening) :])
        if only_skips_reasoning and answered.startswith(opening) and "reasoning_content" not in turn:
            return answered[len(opening) :]
        raise PromptMisfit(
            f"has an answer that cannot follow its prompt. The chat template asks with {asked[-40:]!r}, and writes "
            f"this turn as {answered[:60]!r}. Give rows that reason as the model does, or a --template-option."
        )

    @cached_property
    def plain_ending(self) -> str:
        """What follows the text of an answer that is the last turn."""
        return self.render([_QUESTION, _MARKED_ANSWER]).partition(_MARK)[2]

    @cached_property
    def ending_before_request(self) -> str:
        """What follows the text of an answer when the chat goes on."""
        return self.render([_QUESTION, _MARKED_ANSWER, _QUESTION]).partition(_MARK)[2]


@dataclass(frozen=True)
class ChatFrame:
    """What a template writes around the texts of a chat."""

    start: str  # before the first request
    before_answer: str  # after a request
    before_next_request: str  # after an answer


def chat_frame(tokenizer: Tokenizer) -> ChatFrame | None:
    """`None` if the tokenizer has no template that takes a plain chat."""
    request: Turn = {"role": "user", "content": _MARK}
    try:
        template = ChatTemplate(tokenizer)
        first_turn = template.render([request], ask=True).split(_MARK)
        next_turn = template.render([_QUESTION, _MARKED_ANSWER, request]).split(_MARK)
    except TaperedError:
        return None
    if len(first_turn) != 2 or len(next_turn) != 3:
        return None
    return ChatFrame(first_turn[0], first_turn[1], next_turn[1])


def _texts_of(turn: Turn) -> Iterator[tuple[str, str]]:
    """Each text in an answer, with a name for it."""
    yield "reasoning", turn.get("reasoning_content", "")
    yield "reasoning" if "</think>" in turn["content"] else "answer's text", turn["content"]
    for call in turn.get("tool_calls", ()):
        for leaf in leaves([call["function"]["name"], call["function"]["arguments"]]):
            if isinstance(leaf, str):
                yield "tool calls", leaf


def _holds(rendered: str, text: str) -> bool:
    """Whether `text` is in `rendered`. A template may space it otherwise, or quote it as JSON or Python does."""
    if text.strip() in rendered:
        return True
    forms = (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1])
    squeezed = re.sub(r"\s+", "", rendered)
    return any(re.sub(r"\s+", "", form) in squeezed for form in forms)


def _left_out(what: str) -> TaperedError:
    kind = PromptMisfit if what == "reasoning" else TaperedError
    return kind(f"would lose its {what} in this chat template. Use a model whose template keeps that.")
