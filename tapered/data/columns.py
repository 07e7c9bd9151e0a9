"""Which columns of a row to read. A column is taken for its name or for holding a chat, never for being left over."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import TaperedError
from .chats import is_chat, nested

Row = dict[str, Any]

ALPACA = ("instruction", "output")
CHATS = ("messages", "conversations", "conversation")
SHAPES = (("text",), ("prompt", "completion"), ALPACA, *((name,) for name in CHATS))
# These name a row's text only where nothing beside them could be text.
_TEXT_NAMES = ("content", "body", "sentence", "document", "article", "paragraph", "passage", "story", "review")
_KEY_NAME = re.compile(r"(.*[_ -])?(id|idx|uid|uuid|key|index|name|url|path|source|label|lang|language|date|split)")
_NUMBER = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)


def wanted_names(text_columns: Sequence[str]) -> set[str]:
    """The names by which a table's header is known."""
    return {name.casefold() for name in text_columns or sum(SHAPES, _TEXT_NAMES)}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def known_shapes(row: Row, needs_answer: bool) -> list[tuple[str, ...]]:
    """Those that a row with lower-case names has, leaving out any that it has only as empty columns."""
    shapes = [shape for shape in SHAPES if row.keys() >= set(shape)]
    shapes = [shape for shape in shapes if not all(is_empty(row[name]) for name in shape)] or shapes
    if ("text",) in shapes and len(shapes) > 1 and (needs_answer or ALPACA in shapes):
        # Alpaca's own file has its rows twice, in parts and as text.
        return [shape for shape in shapes if (shape != ("text",)) == needs_answer]
    return shapes


def choose_columns(row: Row, needs_answer: bool) -> tuple[str, ...]:
    """`row` has lower-case names."""
    choices = known_shapes(row, needs_answer)
    if not choices:
        rest = [name for name, value in row.items() if not _is_no_text(name, value) and name not in ("system", "tools")]
        if len(rest) == 1:
            name, value = rest[0], nested(row[rest[0]])
            is_text = not isinstance(value, list | dict) and len(row) == 1
            choices = [(name,)] if is_text or is_chat(value) or name in _TEXT_NAMES else []
    if len(choices) != 1:
        raise TaperedError(
            f"Its columns are: {', '.join(row)[:300]}. Name the one to read with --text-column. "
            "Repeat that to read several, such as a prompt and then its answer."
        )
    return choices[0]


def _is_no_text(name: str, value: Any) -> bool:
    if isinstance(value, list | dict) or name in _TEXT_NAMES:
        return False
    return bool(not name or _KEY_NAME.fullmatch(name) or _NUMBER.fullmatch(str(value)))
