"""From rows to what they say: some texts, or a chat."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError
from .chats import Chat, Turn, is_chat, nested, plain_text, standard_turn, unpacked
from .columns import ALPACA, CHATS, SYSTEM, TOOLS, Row, check_nothing_is_missed, choose_columns, is_empty, wanted_names

__all__ = ["Record", "about_row", "has_content", "records", "row_texts", "wanted_names"]


@dataclass(frozen=True)
class Record:
    """What was read from one row. Of several texts, the last answers the others."""

    number: int
    columns: tuple[str, ...]
    content: list[str] | Chat
    joint: str = ""  # between a prompt and its answer, where the shape does not leave that to the row
    unread: tuple[str, ...] = ()

    def text(self, tokenizer: Tokenizer) -> str:
        with about_row(self.number):
            if isinstance(self.content, Chat):
                return self.content.checked_text(tokenizer)
            return "\n".join(filter(None, self.content))


@contextlib.contextmanager
def about_row(number: int) -> Iterator[None]:
    """Errors raised within say what is wrong, and this says with which row."""
    try:
        yield
    except TaperedError as error:
        raise TaperedError(f"Row {number} {error}") from error


def has_content(row: Row) -> bool:
    return not all(map(is_empty, row.values()))


def row_texts(rows: Iterable[Row], text_columns: Sequence[str], tokenizer: Tokenizer) -> Iterator[str]:
    """The text of each row that has any."""
    return filter(str.strip, (record.text(tokenizer) for record in records(rows, text_columns, tokenizer)))


def records(
    rows: Iterable[Row], text_columns: Sequence[str], tokenizer: Tokenizer | None, needs_answer: bool = False
) -> Iterator[Record]:
    """One for each row that holds anything. The first decides the columns, and the others must agree."""
    columns, has_template = tuple(text_columns), bool(getattr(tokenizer, "chat_template", None))
    for number, given in enumerate(rows, 1):
        if not isinstance(given, dict):
            raise TaperedError(f"Row {number} is a {type(given).__name__}. Give each row as a dict of columns.")
        if not has_content(given):
            continue
        row = {str(name).strip().casefold(): value for name, value in given.items()}
        columns = columns or choose_columns(row, needs_answer)
        with about_row(number):
            if missing := [name for name in columns if name not in given and name.casefold() not in row]:
                raise TaperedError(
                    f"has no column {missing[0]!r}. Its columns are: {', '.join(given)[:300]}. "
                    "Name one that every row has with --text-column."
                )
            if not text_columns:
                check_nothing_is_missed(row, columns, needs_answer)
            if is_alpaca := columns == ALPACA and not text_columns:
                used, content = _alpaca(row, has_template)
            else:
                used, content = _read({name: given.get(name, row.get(name.casefold())) for name in columns}, row)
        taken = {name.casefold() for name in used}
        unread = tuple(name for name, value in row.items() if name not in taken and not is_empty(value))
        yield Record(number, used, content, "\n" * is_alpaca, unread)


def _read(values: dict[str, Any], row: Row) -> tuple[tuple[str, ...], list[str] | Chat]:
    names, cells = tuple(values), [_cell(name.casefold(), value) for name, value in values.items()]
    if not any(map(is_chat, cells)):
        return names, [_text(cell) for cell in cells]
    *prompts, answer = cells
    given = [turn for prompt in prompts for turn in _turns(prompt, "user")]
    if given and is_chat(answer) and (whole := _turns(answer, ""))[: len(given)] == given:
        answer = whole[len(given) :]  # some data sets repeat the prompt in the completion
    return _chat(names, given + _turns(answer, "assistant"), len(given), row)


def _cell(name: str, value: Any) -> Any:
    inner = nested(value)
    return inner if is_chat(inner) or (name in CHATS and isinstance(inner, list)) else value


def _turns(value: Any, role: str) -> list[Turn]:
    if is_empty(value):
        return []
    return [standard_turn(turn) for turn in value] if is_chat(value) else [{"role": role, "content": _text(value)}]


def _text(value: Any) -> str:
    text = plain_text(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TaperedError("holds half of a character, a lone surrogate. Correct it.") from error
    return text


def _chat(names: tuple[str, ...], turns: list[Turn], given: int, row: Row) -> tuple[tuple[str, ...], Chat]:
    """With the row's `system` and `tools`, which are part of what the model is told."""
    told, listed = (_first_filled(row, set(choices) - set(names)) for choices in (SYSTEM, TOOLS))
    told = [] if turns[0]["role"] == "system" else told
    system = [turn for name in told for turn in _turns(row[name], "system")]
    tools = [
        tool if not isinstance(tool, dict) or "function" in tool else {"type": "function", "function": tool}
        for name in listed
        for tool in unpacked(row[name], name)
    ]
    return (*told, *listed, *names), Chat(system + turns, tools or None, len(system) + given)


def _first_filled(row: Row, names: Iterable[str]) -> list[str]:
    return [name for name in sorted(names) if not is_empty(row.get(name))][:1]


def _alpaca(row: Row, has_template: bool) -> tuple[tuple[str, ...], list[str] | Chat]:
    """A chat where the tokenizer can render one, and otherwise a prompt that ends its line, and the answer."""
    names = tuple(name for name in ("history", "instruction", "input", "output") if name in row)
    history = unpacked(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise TaperedError("has a history that is not a list of [request, answer] pairs. Correct it.")
    request = "\n".join(filter(None, (_text(row.get(name)) for name in ("instruction", "input"))))
    if not has_template and not history and not _first_filled(row, TOOLS):
        told = _first_filled(row, SYSTEM)
        return (*told, *names), ["\n".join([*(_text(row[name]) for name in told), request]), _text(row["output"])]
    turns = [turn for asked, said in history for turn in _turns(asked, "user") + _turns(said, "assistant")]
    turns += _turns(request, "user")
    if not turns:
        raise TaperedError("has no instruction. Correct or remove it.")
    return _chat(names, turns + _turns(row["output"], "assistant"), len(turns), row)
