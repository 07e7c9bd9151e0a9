"""From rows to what they say: some texts, or a chat."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError
from .chats import Chat, Turn, answer_text, is_chat, is_surely_chat, plain_text, standard_turn
from .columns import (
    ALPACA,
    CHATS,
    SYSTEM,
    TEXT,
    TOOLS,
    Row,
    check_nothing_is_missed,
    choose_columns,
    wanted_names,
)
from .templates import ChatTemplate
from .values import Cell, is_empty, leaves, nested, unpacked

__all__ = ["Record", "about_row", "has_content", "records", "row_texts", "wanted_names"]

MOST_TURNS = 10_000
MOST_CHARACTERS = 50_000_000


@dataclass(frozen=True)
class Record:
    """What was read from one row. Of several texts, the last answers the others."""

    number: int
    columns: tuple[str, ...]
    content: list[str] | Chat
    joint: str = ""  # between a prompt and its answer, where the shape does not leave that to the row
    unread: tuple[str, ...] = ()

    @property
    def prompt(self) -> str:
        """Of a row that is no chat: all that comes before its answer, or its only text."""
        assert not isinstance(self.content, Chat)
        return "\n".join(filter(None, self.content[:-1] or self.content)) + self.joint

    def text(self, tokenizer: Tokenizer) -> str:
        """The whole row as running text."""
        with about_row(self.number):
            if isinstance(self.content, Chat):
                return ChatTemplate(tokenizer).whole_text(self.content)
            return "\n".join(filter(None, self.content))


@contextlib.contextmanager
def about_row(number: int) -> Iterator[None]:
    """Errors raised within say what is wrong, and this says with which row."""
    try:
        yield
    except TaperedError as error:
        raise type(error)(f"Row {number} {error}") from error


def has_content(row: Row) -> bool:
    """Whether any column holds anything."""
    return not all(map(is_empty, row.values()))


def row_texts(rows: Iterable[Row], text_columns: Sequence[str], tokenizer: Tokenizer) -> Iterator[str]:
    """The text of each row that has any."""
    return filter(str.strip, (record.text(tokenizer) for record in records(rows, text_columns, tokenizer)))


def records(
    rows: Iterable[Row], text_columns: Sequence[str], tokenizer: Tokenizer | None, needs_answer: bool = False
) -> Iterator[Record]:
    """One for each row that holds anything. The first decides the columns, and the others must agree."""
    columns = tuple(text_columns)
    has_template = bool(getattr(tokenizer, "chat_template", None))
    for number, given in enumerate(rows, 1):
        if not isinstance(given, dict):
            raise TaperedError(f"Row {number} is a {type(given).__name__}. Give each row as a dict of columns.")
        if not has_content(given):
            continue
        row = {str(name).strip().casefold(): value for name, value in given.items()}
        columns = columns or choose_columns(row, needs_answer)
        is_alpaca = columns == ALPACA and not text_columns
        with about_row(number):
            values = _named_values(given, row, columns)
            if not text_columns:
                check_nothing_is_missed(row, columns, needs_answer)
            used, content = _read_alpaca(row, has_template) if is_alpaca else _read(values, row, needs_answer)
            if isinstance(content, Chat):
                _check_chat_size(content)
        taken = {name.casefold() for name in used}
        unread = tuple(name for name, value in row.items() if name not in taken and not is_empty(value))
        yield Record(number, used, content, "\n" if is_alpaca else "", unread)


def check_characters(texts: Iterable[str]) -> None:
    """Refuse a row whose texts are past the limit."""
    size = sum(len(text) for text in texts)
    if size > MOST_CHARACTERS:
        raise TaperedError(f"has {size:,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten or remove it.")


def _check_chat_size(chat: Chat) -> None:
    if len(chat.turns) > MOST_TURNS:
        raise TaperedError(f"has {len(chat.turns):,} turns, and the limit is {MOST_TURNS:,}. Split it.")
    check_characters(leaf for leaf in leaves(chat.turns) if isinstance(leaf, str))


def _named_values(given: Row, row: Row, columns: tuple[str, ...]) -> dict[str, Any]:
    """A name's own letter case goes first, for a row that has two columns which differ only in that."""
    values = {}
    for name in columns:
        if name not in given and name.casefold() not in row:
            raise TaperedError(
                f"has no column {name!r}. Its columns are: {', '.join(given)[:300]}. "
                "Name one that every row has with --text-column."
            )
        values[name] = given.get(name, row.get(name.casefold()))
    return values


def _read(values: dict[str, Any], row: Row, needs_answer: bool) -> tuple[tuple[str, ...], list[str] | Chat]:
    names = tuple(values)
    parses_strings = _strings_hold_chats(values)
    chats = [_chat_in(name.casefold(), value, parses_strings) for name, value in values.items()]
    *prompts, answer = values.values()
    if not any(chats):
        last = answer_text(answer) if prompts else plain_text(answer)
        return names, [_checked(text) for text in (*map(plain_text, prompts), last)]

    given = []
    for chat, prompt in zip(chats, prompts, strict=False):
        given += chat or _turns(plain_text(prompt), "user")
    answers = chats[-1] or _turns(answer_text(answer), "assistant")
    if needs_answer and prompts and not given and answers and answers[0]["role"] == "assistant":
        raise TaperedError("has no prompt. Correct or remove it.")
    if given and answers[: len(given)] == given:  # some data sets repeat the prompt in the completion
        answers = answers[len(given) :]
    return _chat(names, given + answers, len(given), row)


def _strings_hold_chats(values: dict[str, Any]) -> bool:
    """Whether columns that are not named as chats are chats that were saved as strings. The first column decides.

    An answer may well be JSON, and a prompt may quote a chat. So outside a table, every column must be one.
    """
    name, first = next(iter(values.items()))
    if (name.casefold(),) == TEXT or not is_surely_chat(nested(first)):
        return False
    return isinstance(first, Cell) or all(_are_turns(nested(value)) for value in values.values())


def _are_turns(value: Any) -> bool:
    return is_surely_chat(value) or is_surely_chat([value])


def _chat_in(name: str, value: Any, parses_strings: bool) -> list[Turn] | None:
    """The turns that a column holds, if it holds any. Preference rows hold their answer as one turn."""
    inner = nested(value) if parses_strings or name in CHATS else value
    if (name in CHATS and is_chat(inner)) or _are_turns(inner):
        return [standard_turn(turn) for turn in (inner if isinstance(inner, list) else [inner])]
    if name in CHATS and isinstance(inner, list) and inner:
        raise TaperedError(f"has {name} that are not turns. Give each one a role and a content.")
    return None


def _turns(text: str, role: str) -> list[Turn]:
    return [{"role": role, "content": _checked(text)}] if text else []


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TaperedError("holds half of a character, a lone surrogate. Correct it.") from error
    return str(text)


def _chat(names: tuple[str, ...], turns: list[Turn], given: int, row: Row) -> tuple[tuple[str, ...], Chat]:
    """With the row's `system` and `tools`, which are part of what the model is told."""
    tools = None
    tools_column = _first_filled(row, set(TOOLS) - set(names))
    if tools_column:
        names = (tools_column, *names)
        tools = [_standard_tool(tool) for tool in unpacked(row[tools_column], tools_column)]
    system = []
    system_column = _first_filled(row, set(SYSTEM) - set(names))
    if system_column and turns[0]["role"] != "system":
        names = (system_column, *names)
        value = row[system_column]
        system = _chat_in(system_column, value, parses_strings=False) or _turns(plain_text(value), "system")
    return names, Chat(system + turns, tools or None, len(system) + given)


def _standard_tool(tool: Any) -> Any:
    is_bare_function = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_bare_function else tool


def _first_filled(row: Row, names: Iterable[str]) -> str | None:
    return next((name for name in sorted(names) if not is_empty(row.get(name))), None)


def _read_alpaca(row: Row, has_template: bool) -> tuple[tuple[str, ...], list[str] | Chat]:
    """A chat where the tokenizer can render one, and otherwise a prompt that ends its line, and the answer."""
    names: tuple[str, ...] = tuple(name for name in ("history", "instruction", "input", "output") if name in row)
    history = [] if is_empty(row.get("history")) else unpacked(row["history"], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise TaperedError("has a history that is not a list of [request, answer] pairs. Correct it.")
    parts = [plain_text(row.get(name)) for name in ("instruction", "input")]
    request = "\n".join(filter(None, parts))
    answer = answer_text(row["output"])

    if not has_template and not history and not _first_filled(row, TOOLS):
        system_column = _first_filled(row, SYSTEM)
        if system_column:
            names = (system_column, *names)
            request = f"{plain_text(row[system_column])}\n{request}"
        return names, [_checked(request), _checked(answer)]

    turns = []
    for asked, said in history:
        turns += _turns(plain_text(asked), "user") + _turns(answer_text(said), "assistant")
    turns += _turns(request, "user")
    if not turns:
        raise TaperedError("has no instruction. Correct or remove it.")
    return _chat(names, turns + _turns(answer, "assistant"), len(turns), row)
