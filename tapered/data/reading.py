"""An account of what was read: printed for the user, and kept without the text in a checkpoint's history."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from .chats import Chat
from .rows import Record

_SHOWN_CHARACTERS = 160


@dataclass
class Reading:
    name: str
    columns: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    rows: int = 0
    files: int = 0  # of plain text
    empty_rows: int = 0  # that hold something, and nothing in the columns read
    tokens: int = 0
    is_chat: bool = False
    has_answers: bool = False
    answers_only: bool = False
    is_stopped: bool = False  # by max_tokens
    start: str = ""

    def note(self, record: Record) -> None:
        self.columns += [name for name in record.columns if name not in self.columns]
        self.unread += [name for name in record.unread if name not in self.unread][: 20 - len(self.unread)]
        self.is_chat |= isinstance(record.content, Chat)
        self.has_answers |= isinstance(record.content, Chat) or len(record.content) > 1

    def note_start(self, text: str) -> None:
        self.start = self.start or text[: _SHOWN_CHARACTERS + 1]

    def facts(self) -> dict[str, Any]:
        """With no name and no text, since a history is published."""
        return {name: getattr(self, name) for name in ("columns", "rows", "tokens", "is_chat", "answers_only")}

    def __str__(self) -> str:
        parts = [f"{self.files:,} text file{'s' * (self.files != 1)}"] if self.files else []
        if self.rows:
            columns = f"column{'s' * (len(self.columns) != 1)} {', '.join(self.columns)}"
            parts.append(f"{self.rows:,} row{'s' * (self.rows != 1)} ({columns})")
        way = ", through the chat template" * self.is_chat + ", stopped at --max-tokens" * self.is_stopped
        start = f"{self.start[:_SHOWN_CHARACTERS]!r}{'...' * (len(self.start) > _SHOWN_CHARACTERS)}"
        lines = [f"Read {self.name}: {' and '.join(parts)}, {self.tokens:,} tokens{way}.", f"  It starts: {start}"]
        if self.unread:
            lines.append(f"  Not read: {', '.join(self.unread)}")
        if self.empty_rows:
            lines.append(f"  {self.empty_rows:,} more rows are left out: they have no text in those columns.")
        if self.has_answers and not self.answers_only:
            lines.append("  Prompts count as text too. For the answers alone, give --answers-only.")
        return "\n".join(lines)

    def show(self) -> None:
        if os.environ.get("RANK", "0") == "0":  # every process of a launch reads the same
            print(self, file=sys.stderr)
