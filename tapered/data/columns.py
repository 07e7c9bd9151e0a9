"""Which columns of a row to read. A column is taken for its name or for holding a chat, never for being left over."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import TaperedError
from .chats import is_chat, is_surely_chat, standard_turn
from .values import is_empty, nested

Row = dict[str, Any]
Columns = tuple[str, ...]

TEXT = ("text",)
ALPACA = ("instruction", "output")
CHATS = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
PAIRS = (("prompt", "completion"), ALPACA)
SHAPES = (TEXT, *PAIRS, *((name,) for name in CHATS))
# These name a row's text only where nothing beside them could be text.
_TEXT_NAMES = ("content", "body", "sentence", "document", "article", "paragraph", "passage", "story", "review")
_PROMPT_NAMES = ("prompt", "question", "instruction", "input", *CHATS)
_ANSWER_NAMES = ("completion", "response", "answer", "output", "chosen")
_KEY_NAME = re.compile(r"(.*[_ -])?(id|idx|uid|uuid|key|index|name|url|path|source|label|lang|language|date|split)")
_LONGEST_LABEL = 3  # words
_NUMBER = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)


def wanted_names(text_columns: Sequence[str]) -> set[str]:
    """The names by which a table's header is known."""
    if text_columns:
        return {name.casefold() for name in text_columns}
    return {*_TEXT_NAMES, *(name for shape in SHAPES for name in shape)}


def with_answer_column(row: Row) -> Row:
    """A row that has only a prompt, with an empty column for its answer. It then has the shape of those with one."""
    if not isinstance(row, dict):
        return row
    names = {str(name).strip().casefold() for name in row}
    if names.isdisjoint(_ANSWER_NAMES) and names.isdisjoint(CHATS):
        for prompt, answer in PAIRS:
            if prompt in names:
                return row | {answer: None}
    return row


def known_shapes(row: Row, needs_answer: bool) -> list[Columns]:
    """Those that a row with lower-case names has, leaving out any that it has only as empty columns."""
    shapes = [shape for shape in SHAPES if _has_shape(row, shape)]
    filled = [shape for shape in shapes if not all(is_empty(row[name]) for name in shape)]
    shapes = filled or shapes
    if TEXT not in shapes or len(shapes) == 1:
        return shapes
    if needs_answer:
        return [shape for shape in shapes if shape != TEXT]
    return [TEXT] if ALPACA in shapes else shapes  # Alpaca's own file has its rows twice, in parts and as text


def _has_shape(row: Row, shape: Columns) -> bool:
    if not row.keys() >= set(shape):
        return False
    # A column called "conversation" or "messages" may also hold an id or a count.
    first = row[shape[0]]
    return shape[0] not in CHATS or is_empty(first) or isinstance(nested(first), list | dict)


def choose_columns(row: Row, needs_answer: bool) -> Columns:
    """`row` has lower-case names."""
    choices = known_shapes(row, needs_answer)
    if choices == [TEXT]:
        choices += [(name,) for name, value in row.items() if name != "text" and is_surely_chat(nested(value))]
    elif not choices:
        choices = _only_candidate(row)
    if len(choices) != 1:
        filled = [name for name, value in row.items() if not is_empty(value)]
        raise TaperedError(f"Its columns are: {', '.join(row)[:300]}. {naming_advice(filled)}")
    return choices[0]


def _only_candidate(row: Row) -> list[Columns]:
    rest = [name for name, value in row.items() if not _is_no_text(name, value) and name not in (*SYSTEM, *TOOLS)]
    if len(rest) != 1:
        return []
    name = rest[0]
    is_only_text = len(row) == 1 and name not in CHATS and not isinstance(nested(row[name]), list | dict)
    return [(name,)] if is_only_text or is_surely_chat(nested(row[name])) or name in _TEXT_NAMES else []


def _is_no_text(name: str, value: Any) -> bool:
    if isinstance(value, list | dict) or len(str(value).split(maxsplit=_LONGEST_LABEL)) > _LONGEST_LABEL:
        return False
    if name in CHATS:
        return not isinstance(nested(value), list)
    return not name or bool(_KEY_NAME.fullmatch(name) or _NUMBER.fullmatch(str(value)))


def naming_advice(names: Sequence[str]) -> str:
    """How to say which of these columns, in lower case, are to be read."""
    prompts = [name for name in _PROMPT_NAMES if name in names]
    answers = [name for name in _ANSWER_NAMES if name in names]
    if len(prompts) == 1 and len(answers) == 1:
        return f"To read a prompt and its answer, give --text-column {prompts[0]} --text-column {answers[0]}."
    return "Name the one to read with --text-column. Repeat that to read several, such as a prompt and then its answer."


def check_nothing_is_missed(row: Row, columns: Columns, needs_answer: bool) -> None:
    """Refuse a row, whose `columns` were chosen and not named, if another column changes what it means."""
    others = {name for name, value in row.items() if not is_empty(value) and name not in columns}
    for shape in known_shapes(row, needs_answer):
        if shape != columns and others & set(shape):
            raise TaperedError(
                f"has {' and '.join(shape)}, where earlier rows have {' and '.join(columns)}. "
                "Give one kind of row in a file, or name the column to read with --text-column."
            )
    for name in sorted(others & _meaningful_beside(row, columns)):
        order = [*columns, name] if name in _ANSWER_NAMES else [name, *columns]
        flags = " ".join(f"--text-column {column}" for column in order)
        raise TaperedError(f"has {name} beside {' and '.join(columns)}. Name the columns in order, such as {flags}.")
    if needs_answer and row.get("label") is False:
        raise TaperedError("has the label false, which marks a bad answer. Remove such rows, or that column.")


def _meaningful_beside(row: Row, columns: Columns) -> set[str]:
    if columns == ALPACA:
        return {"context", "inputs"}
    first = nested(row[columns[0]])
    if len(columns) == 1:
        holds_chat = is_chat(first) if columns[0] in CHATS else columns != TEXT and is_surely_chat(first)
        ends_with_request = holds_chat and standard_turn(first[-1])["role"] != "assistant"
        return set(_ANSWER_NAMES) if ends_with_request else set()
    is_text_pair = not is_surely_chat(first) and not is_surely_chat(row[columns[-1]])
    return {"input", "context", *SYSTEM, *TOOLS} if is_text_pair else set()
