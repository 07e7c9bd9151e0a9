"""An account of what was read: printed for the user, and kept in a checkpoint's history."""

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from .chats import Chat
from .rows import Record

_SHOWN_CHARACTERS = 160
_MOST_UNREAD_NAMES = 20
_LONGEST_ENDING = 16


@dataclass
class Reading:
    """What one source of data turned out to hold."""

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
    template_options: dict[str, Any] = field(default_factory=dict)  # all that were fixed while it was read
    has_system_prompts: bool = False
    shared: dict[str, Any] | None = None  # the "system_prompt" and the "tools", where every row has the same
    prompt_ending: str | None = None  # the white space with which every plain prompt ends, if there are any
    special_tokens: list[str] = field(default_factory=list)  # those within answers, which a server must show
    open_rows: int = 0  # of `rows`, those that ask and have no answer
    long_rows: int = 0  # that were left out for their length
    drops_system_prompt: bool = False  # the model learns these rows without it

    def note(self, record: Record) -> None:
        """Take one more row into account."""
        for name in record.columns:
            if name not in self.columns:
                self.columns.append(name)
        for name in record.unread:
            if name not in self.unread and len(self.unread) < _MOST_UNREAD_NAMES:
                self.unread.append(name)

        told = {}
        if isinstance(record.content, Chat):
            self.is_chat = self.has_answers = True
            self.has_system_prompts |= bool(record.content.system_prompt)
            told = {"system_prompt": record.content.system_prompt, "tools": record.content.tools}
        else:
            self.has_answers |= len(record.content) > 1
            if self.answers_only:
                self._note_ending(record.prompt)
        so_far = told if self.shared is None else self.shared
        self.shared = {name: value for name, value in so_far.items() if value and told.get(name) == value}

    def _note_ending(self, prompt: str) -> None:
        ending = prompt[len(prompt.rstrip()) :] if self.prompt_ending is None else self.prompt_ending
        while not prompt.endswith(ending):
            ending = ending[1:]
        self.prompt_ending = ending[-_LONGEST_ENDING:]

    def note_start(self, text: str) -> None:
        """Keep the first text that is given, to show."""
        self.start = self.start or text[: _SHOWN_CHARACTERS + 1]

    def facts(self) -> dict[str, Any]:
        """For a history, which is published. Of the text it has only what a task's model must be told to work."""
        facts = {name: getattr(self, name) for name in ("columns", "rows", "tokens", "is_chat", "answers_only")}
        if self.is_chat and self.template_options:
            facts["template_options"] = self.template_options
        if self.answers_only and self.has_system_prompts:
            facts["has_system_prompts"] = True
        if self.prompt_ending and not self.is_chat:
            facts["prompt_ending"] = self.prompt_ending
        if self.special_tokens:
            facts["special_tokens"] = self.special_tokens
        if self.answers_only:
            facts |= self.shared or {}
        if self.drops_system_prompt:
            facts = {name: value for name, value in facts.items() if "system_prompt" not in name}
            facts["drops_system_prompt"] = True
        return facts

    def __str__(self) -> str:
        amounts = []
        if self.files:
            amounts.append(_counted(self.files, "text file"))
        if self.rows:
            label = "column" if len(self.columns) == 1 else "columns"
            amounts.append(f"{_counted(self.rows, 'row')} ({label} {', '.join(self.columns)})")
        summary = f"Read {self.name}: {' and '.join(amounts)}, {self.tokens:,} tokens"
        if self.is_chat:
            summary += ", through the chat template"
        if self.is_stopped:
            summary += ", stopped at --max-tokens"
        start = repr(self.start[:_SHOWN_CHARACTERS])
        if len(self.start) > _SHOWN_CHARACTERS:
            start += "..."

        lines = [f"{summary}.", f"  It starts: {start}"]
        if self.is_chat and self.template_options:
            options = [f"{name}={json.dumps(value)}" for name, value in self.template_options.items()]
            lines.append(f"  Template options: {', '.join(options)}")
        if self.open_rows:
            lines.append(f"  {_counted(self.open_rows, 'row')} with no answer")
        if self.unread:
            lines.append(f"  Not read: {', '.join(self.unread)}")
        if self.empty_rows:
            lines.append(f"  {self.empty_rows:,} more rows are left out: they have no text in those columns.")
        if self.has_answers and not self.answers_only:
            lines.append("  Prompts count as text too. For the answers alone, give --answers-only.")
        if self.answers_only and self.shared and not self.drops_system_prompt:
            what = " and ".join(name.replace("_", " ") for name in self.shared)
            lines.append(f"  Every row has the same {what}. A model that learns from them shows that in its card.")
        return "\n".join(lines)

    def show(self) -> None:
        if os.environ.get("RANK", "0") == "0":  # every process of a launch reads the same
            print(self, file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
