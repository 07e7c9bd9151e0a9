"""From rows to text: which column to read, and the chat template."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError
from .files import Row, is_chat

# Read without being asked for. The names in one entry are joined.
_USUAL_COLUMNS = (("text",), ("messages",), ("prompt", "completion"))


def wanted_names(text_columns: Sequence[str]) -> set[str]:
    return {name.casefold() for name in text_columns or sum(_USUAL_COLUMNS, ())}


def has_content(row: Row) -> bool:
    return any(value not in (None, "", []) for value in row.values())


def row_texts(rows: Iterable[Row], text_columns: Sequence[str], tokenizer: Tokenizer) -> Iterator[str]:
    """The text of each row that has any."""
    for number, values in row_values(rows, text_columns):
        text = _render([value for value in values if value not in (None, "", [])], number, tokenizer)
        if text.strip():
            yield text


def row_values(rows: Iterable[Row], text_columns: Sequence[str]) -> Iterator[tuple[int, list[Any]]]:
    """The number of each row that holds anything, and what it has in the columns to read."""
    columns: Sequence[str] = ()
    for number, row in enumerate(rows, 1):
        if not has_content(row):
            continue
        columns = columns or _choose_columns(row, text_columns)
        by_name = {name.casefold(): value for name, value in row.items()} | row
        if missing := [name for name in columns if name not in by_name and name.casefold() not in by_name]:
            raise TaperedError(
                f"Row {number} has no column {missing[0]!r}. Its columns are: {', '.join(row)}. "
                "Name one that every row has with --text-column."
            )
        yield number, [by_name.get(name, by_name.get(name.casefold())) for name in columns]


def require_chat_template(tokenizer: Tokenizer) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise TaperedError("It holds chat rows, and the tokenizer has no chat template. Give plain text instead.")


def _choose_columns(row: Row, text_columns: Sequence[str]) -> Sequence[str]:
    if text_columns:
        return text_columns
    names = {name.casefold() for name in row}
    choices: list[Sequence[str]] = [usual for usual in _USUAL_COLUMNS if names.issuperset(usual)]
    choices = choices or [(name,) for name, value in row.items() if isinstance(value, str | None) or is_chat(value)]
    if len(choices) != 1:
        raise TaperedError(
            f"Its columns are: {', '.join(row)}. Name the one to read with --text-column. "
            "Repeat that to read several, such as a prompt and then its answer."
        )
    return choices[0]


def _render(values: list[Any], number: int, tokenizer: Tokenizer) -> str:
    if values and all(map(is_chat, values)):
        require_chat_template(tokenizer)
        return tokenizer.apply_chat_template([turn for chat in values for turn in chat], tokenize=False)
    if not all(isinstance(value, str | int | float) for value in values):
        raise TaperedError(f"Row {number} holds neither text nor a list of role and content messages. Correct it.")
    return "\n".join(map(str, values))
