"""Conversations as people store them, in the one form that chat templates take."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError, first_line

Turn = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
_NESTED = re.compile(r"""\s*[\[{]\s*[\[{'"]""")
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_chat(value: Any) -> bool:
    """Whether this is a list of turns, with `role` and `content` or with ShareGPT's `from` and `value`."""
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(turn: Any) -> bool:
    names = {str(name).casefold() for name in turn} if isinstance(turn, dict) else set()
    return "role" in names or names >= {"from", "value"}


def unpacked(value: Any, name: str) -> Any:
    """Tables hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise TaperedError(f"has text that is not JSON in its {name}. Correct it.") from error


def nested(value: Any) -> Any:
    """The list or object that a table's cell holds as JSON, or as pandas writes it. Or else the cell."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) and _NESTED.match(value) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(value)
    return value


def is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def plain_text(content: Any) -> str:
    """A string, a number, or a list of text parts."""
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    if not is_parts(content):
        raise TaperedError(
            f"holds a {type(content).__name__} where text or messages belong. Give a row for each example."
        )
    for part in content:
        if part["type"] not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise TaperedError(f"has a part of type {part['type']!r}, and only text is read. Remove that part.")
    return "".join(part["text"] for part in content)


def standard_turn(given: Turn) -> Turn:
    # Parquet gives every turn the keys of all turns, with `None` for those that it lacks.
    turn = {name.casefold(): value for name, value in given.items() if value is not None}
    named = str(turn.get("role") or turn.get("from"))
    if named.casefold() not in _ROLES and "role" not in turn:
        raise TaperedError(f"has a turn from {named!r}. Use one of: {', '.join(_ROLES)}.")
    calls = unpacked(turn.pop("tool_calls", None) or turn.pop("function_call", None) or [], "tool calls")
    if not calls and not {"content", "value"} & turn.keys():
        raise TaperedError(f"has a turn with no content, only {', '.join(turn)}. Put its text under content.")
    content = turn.get("content", turn.get("value"))
    if named.casefold() == "function_call":
        calls, content = unpacked(content, "function call"), ""
    role = _ROLES.get(named.casefold(), named)
    is_result = role == "tool" and isinstance(content, dict | list) and not is_parts(content)
    standard = {name: value for name, value in turn.items() if name not in ("from", "value")}
    standard |= {"role": role, "content": json.dumps(content, ensure_ascii=False) if is_result else plain_text(content)}
    if calls:
        standard["tool_calls"] = [_standard_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return standard


def _standard_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise TaperedError("has a tool call with no name. Correct it.")
    # OpenAI's files hold the arguments as JSON text, which a template would quote a second time.
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {}, "tool call's arguments")
    standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return standard | ({"id": call["id"]} if call.get("id") else {})


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Any] | None = None
    given: int = 0  # the first turns, which belong to the prompt whoever speaks in them

    def render(self, tokenizer: Tokenizer, turns: list[Turn] | None = None, ask: bool = False) -> str:
        """The text of these turns, or of all. `ask` opens the assistant's next turn."""
        if not getattr(tokenizer, "chat_template", None):
            raise TaperedError("is a chat, and the tokenizer has no chat template. Give it one, or give plain text.")
        try:
            return tokenizer.apply_chat_template(
                self.turns if turns is None else turns, tools=self.tools, tokenize=False, add_generation_prompt=ask
            )
        except Exception as error:  # a template can raise anything
            raise TaperedError(f"is refused by the chat template: {first_line(error)} Correct it.") from error

    def checked_text(self, tokenizer: Tokenizer) -> str:
        """The whole text. A template passes over what it does not know, so see that each rarer thing leaves a mark."""
        text, mark = self.render(tokenizer), {"type": "function", "function": {"name": "\0", "arguments": {}}}
        for index, turn in enumerate(self.turns):
            change: Turn
            if "tool_calls" in turn:
                what, change = "tool calls", {"tool_calls": [*turn["tool_calls"][:-1], turn["tool_calls"][-1] | mark]}
            elif turn["role"] not in ("user", "assistant", "system"):
                what, change = f"{turn['role']!r} turn", {"content": "\0"}
            else:
                continue
            if self.render(tokenizer, [*self.turns[:index], turn | change, *self.turns[index + 1 :]]) == text:
                raise _left_out(what)
        if self.turns[0]["role"] == "system" and self.turns[0]["content"] and len(self.turns) > 1:
            # Some templates show it only with a request that is still open.
            opening, other = self.turns[:2], [self.turns[0] | {"content": "\0"}, self.turns[1]]
            if self.render(tokenizer, opening, ask=True) == self.render(tokenizer, other, ask=True):
                raise _left_out("system turn")
        if self.tools and Chat(self.turns).render(tokenizer) == text:
            raise _left_out("tools")
        return text


def _left_out(what: str) -> TaperedError:
    return TaperedError(
        f"would lose its {what} in this chat template. Use a model that has them, or write them as text."
    )
