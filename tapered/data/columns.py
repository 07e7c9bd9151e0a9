"""Which columns of a row to read. A column is taken for its name or for holding a chat, never for being left over."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import TaperedError
from .chats import is_chat, nested, standard_turn

Row = dict[str, Any]

ALPACA = ("instruction", "output")
CHATS = ("messages", "conversations", "conversation")
SYSTEM, TOOLS = ("system", "system_prompt"), ("tools", "functions")
SHAPES = (("text",), ("prompt", "completion"), ALPACA, *((name,) for name in CHATS))
# These name a row's text only where nothing beside them could be text.
_TEXT_NAMES = ("content", "body", "sentence", "document", "article", "paragraph", "passage", "story", "review")
_KEY_NAME = re.compile(r"(.*[_ -])?(id|idx|uid|uuid|key|index|name|url|path|source|label|lang|language|date|split)")
_LONGEST_LABEL = 3  # words
_NUMBER = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)


def wanted_names(text_columns: Sequence[str]) -> set[str]:
    """The names by which a table's header is known."""
    return {name.casefold() for name in text_columns or sum(SHAPES, _TEXT_NAMES)}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def known_shapes(row: Row, needs_answer: bool) -> list[tuple[str, ...]]:
    """Those that a row with lower-case names has, leaving out any that it has only as empty columns."""
    shapes = [shape for shape in SHAPES if row.keys() >= set(shape)]
    # A column called "conversation" or "messages" may also hold an id or a count.
    shapes = [
        s for s in shapes if s[0] not in CHATS or is_empty(row[s[0]]) or isinstance(nested(row[s[0]]), list | dict)
    ]
    shapes = [shape for shape in shapes if not all(is_empty(row[name]) for name in shape)] or shapes
    if ("text",) in shapes and len(shapes) > 1 and (needs_answer or ALPACA in shapes):
        # Alpaca's own file has its rows twice, in parts and as text.
        return [shape for shape in shapes if (shape != ("text",)) == needs_answer]
    return shapes


def choose_columns(row: Row, needs_answer: bool) -> tuple[str, ...]:
    """`row` has lower-case names."""
    choices = known_shapes(row, needs_answer)
    if choices == [("text",)]:
        choices += [(name,) for name, value in row.items() if name != "text" and is_chat(nested(value))]
    elif not choices:
        rest = [name for name, value in row.items() if not _is_no_text(name, value) and name not in (*SYSTEM, *TOOLS)]
        if len(rest) == 1:
            name, value = rest[0], nested(row[rest[0]])
            is_text = not isinstance(value, list | dict) and len(row) == 1 and name not in CHATS
            choices = [(name,)] if is_text or is_chat(value) or name in _TEXT_NAMES else []
    if len(choices) != 1:
        raise TaperedError(
            f"Its columns are: {', '.join(row)[:300]}. Name the one to read with --text-column. "
            "Repeat that to read several, such as a prompt and then its answer."
        )
    return choices[0]


def _is_no_text(name: str, value: Any) -> bool:
    if isinstance(value, list | dict) or len(str(value).split()) > _LONGEST_LABEL:
        return False
    is_key = not name or _KEY_NAME.fullmatch(name) or (name in CHATS and not isinstance(nested(value), list))
    return bool(is_key or _NUMBER.fullmatch(str(value)))


def check_nothing_is_missed(row: Row, columns: tuple[str, ...], needs_answer: bool) -> None:
    """Refuse a row, whose `columns` were chosen and not named, if another column changes what it means."""
    filled = {name for name, value in row.items() if not is_empty(value) and name not in columns}
    for shape in known_shapes(row, needs_answer):
        if shape != columns and filled & set(shape):
            raise TaperedError(
                f"has {' and '.join(shape)}, where earlier rows have {' and '.join(columns)}. "
                "Give one kind of row in a file, or name the column to read with --text-column."
            )
    last = nested(row[columns[-1]])
    if is_chat(last) and standard_turn(last[-1])["role"] != "assistant":
        missed = filled & {"completion", "response", "answer", "output", "chosen"}
    elif columns == ALPACA:
        missed = filled & {"context", "inputs"}
    else:
        is_text_pair = len(columns) == 2 and not any(is_chat(nested(row[name])) for name in columns)
        missed = filled & {"input", "context", *SYSTEM, *TOOLS} if is_text_pair else set()
    if missed:
        raise TaperedError(
            f"has {min(missed)} beside {' and '.join(columns)}. Name the columns in order with --text-column."
        )
    if needs_answer and row.get("label") is False:
        raise TaperedError("has the label false, which marks a bad answer. Remove such rows, or that column.")
