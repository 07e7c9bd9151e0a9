"""Conversations as people store them, in the one form that chat templates take."""

from dataclasses import dataclass
from typing import Any

from ..errors import TaperedError
from .values import is_empty, is_missing, json_text, leaves, scalar_text, unpacked

Turn = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one or two of these
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file")
_OTHER_PARTS = (*_MEDIA_PARTS, "thinking", "tool_use", "tool_result", "refusal")
_TEXT_KEYS = ("text", "value", "content")
_NOTES_ON_A_PART = ("annotations", "cache_control", "citations", "logprobs")  # which APIs add to their logs


@dataclass(frozen=True)
class Chat:
    """A conversation. Its first `given` turns belong to the prompt, whoever speaks in them."""

    turns: list[Turn]
    tools: list[Any] | None = None
    given: int = 0

    @property
    def system_prompt(self) -> str | None:
        first = self.turns[0]
        return first["content"] if first["role"] == "system" else None

    def answers(self) -> list[int]:
        """The indices of the turns to learn and to score."""
        indices = []
        for index in range(max(self.given, 1), len(self.turns)):
            turn = self.turns[index]
            weight = turn.get("weight", turn.get("train", 1))  # OpenAI's files mark a turn to pass over with 0
            if turn["role"] == "assistant" and weight:
                indices.append(index)
        return indices


def is_chat(value: Any) -> bool:
    """Whether this is a list of turns, with `role` and `content` or with ShareGPT's `from` and `value`."""
    return isinstance(value, list) and bool(value) and all(_speaker(turn) is not None for turn in value)


def is_surely_chat(value: Any) -> bool:
    """Whether a known speaker has a turn in it. Other lists of objects have a `role` too, such as a company's staff."""
    return is_chat(value) and any(str(_speaker(turn)).casefold() in _ROLES and _says_something(turn) for turn in value)


def _speaker(turn: Any) -> Any:
    fields = _with_lower_case_keys(turn) if isinstance(turn, dict) else {}
    if "role" in fields:
        return fields["role"]
    return fields.get("from") if "value" in fields else None


def _says_something(turn: Turn) -> bool:
    return bool(_with_lower_case_keys(turn).keys() & {"content", "value", "tool_calls", "function_call"})


def _with_lower_case_keys(turn: Turn) -> Turn:
    return {str(name).casefold(): value for name, value in turn.items() if not is_missing(value)}


def is_parts(value: Any) -> bool:
    """Whether this is content in parts, such as `[{"type": "text", "text": "Hello"}]`."""
    return isinstance(value, list) and all(_is_part(part) for part in value)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_OTHER_PARTS)


def plain_text(content: Any) -> str:
    """The text of a string, a single value, or a list of text parts."""
    if not is_parts(content):
        return scalar_text(content)
    return "".join(_text_of_part(part) for part in content)


def _text_of_part(part: dict[str, Any]) -> str:
    if part["type"] not in _TEXT_PARTS:
        raise TaperedError(f"has a part of type {part['type']!r}, and only text is read. Remove that part.")
    for key in _TEXT_KEYS:
        if not is_missing(part.get(key)):
            return scalar_text(part[key])
    raise TaperedError("has a text part with nothing in it. Put its text under the key text.")


def answer_text(content: Any) -> str:
    """As `plain_text`. An answer may also be an object or a list of them, which is read as its JSON."""
    is_objects = isinstance(content, list) and all(isinstance(item, dict) for item in content)
    if isinstance(content, dict) or (is_objects and not all(map(_is_nothing_but_a_part, content))):
        return json_text(content)
    return plain_text(content)


def _is_nothing_but_a_part(item: dict[str, Any]) -> bool:
    """An extracted entity may have the type "text" too, and then has more to say than a part does."""
    keys = {name for name, value in item.items() if not is_missing(value)}
    return _is_part(item) and (item["type"] not in _TEXT_PARTS or keys <= {"type", *_TEXT_KEYS, *_NOTES_ON_A_PART})


def standard_turn(given: Turn) -> Turn:
    """The turn with a `role` that templates know, text as its `content`, and any calls in OpenAI's form."""
    turn = _with_lower_case_keys(given)
    speaker = str(_speaker(turn))
    if speaker.casefold() not in _ROLES and "role" not in turn:
        raise TaperedError(f"has a turn from {speaker!r}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLES.get(speaker.casefold(), speaker)

    listed_calls = turn.pop("tool_calls", None)
    single_call = turn.pop("function_call", None)
    calls = unpacked(listed_calls or single_call or [], "tool calls")
    if not calls and not turn.keys() & {"content", "value"}:
        raise TaperedError(f"has a turn with no content, only {', '.join(turn)}. Put its text under content.")
    content = turn.get("content", turn.get("value"))
    if speaker.casefold() == "function_call":
        calls = unpacked(content, "function call")
        content = ""

    standard = {name: value for name, value in turn.items() if name not in ("from", "value", *REASONING_KEYS)}
    standard["role"] = role
    standard["content"] = _content_text(content, role)
    reasonings = [turn[key] for key in REASONING_KEYS if not is_empty(turn.get(key))]
    if reasonings:
        standard["reasoning_content"] = plain_text(reasonings[0])
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        standard["tool_calls"] = [_standard_call(call) for call in calls]
    return standard


def _content_text(content: Any, role: str) -> str:
    if _is_part(content) and role != "tool":
        return plain_text([content])
    if role == "tool" and isinstance(content, dict | list) and not (content and is_parts(content)):
        return json_text(content)
    return answer_text(content) if role == "assistant" else plain_text(content)


def _standard_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise TaperedError("has a tool call with no name. Correct it.")
    # OpenAI's files hold the arguments as JSON text, which a template would quote a second time.
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {}, "tool call's arguments")
    if any(leaf is not None and is_missing(leaf) for leaf in leaves(arguments)):
        raise TaperedError("has NaN in a tool call's arguments. Give a value or null, or remove that argument.")
    standard = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        standard["id"] = call["id"]
    return standard
