"""The source's answers, which are kept in a file as they come, so that a killed run need not ask again."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..data.requests import Request, Written
from ..errors import TaperedError
from ..inference.answering import Answerer, RowAnswers
from ..progress import progress

_FIRST_ROWS = 16  # these show soon whether the source can answer at all
_GROWTH = 4  # each group has this many times the rows before it
_ROWS_AT_ONCE = 512


class SourceAnswers:
    """A line of the file holds a whole group of rows. One that a kill cut short is written again."""

    def __init__(self, path: Path, requests: Sequence[Request]) -> None:
        self.path = path
        self.requests = requests
        *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
        self._whole_bytes = sum(len(line) + 1 for line in lines)
        self.rows = [_row_from(row) for line in lines for row in json.loads(line)]

    def complete(self, answerer: Answerer, title: str, is_enough: Callable[[], bool]) -> None:
        """Answer the rows that are left, or as many as it takes until `is_enough`."""
        if len(self.rows) == len(self.requests):
            return
        with (
            self.path.open("ab") as file,
            progress(title, total=len(self.requests), initial=len(self.rows), unit="row") as bar,
        ):
            file.truncate(self._whole_bytes)
            while len(self.rows) < len(self.requests) and not (len(self.rows) > _FIRST_ROWS and is_enough()):
                group = self.requests[len(self.rows) :][: min(_ROWS_AT_ONCE, _GROWTH * len(self.rows) or _FIRST_ROWS)]
                answers = [row for row in answerer.answer_rows(group) if row is not None]
                assert len(answers) == len(group)  # rows that are too long were left out as they were read
                if not self.rows:
                    _check_first(answers, answerer.new_tokens)
                self._whole_bytes += file.write(json.dumps([_as_data(row) for row in answers]).encode() + b"\n")
                file.flush()
                self.rows += answers
                bar.update(len(group))

    def answered(self) -> list[Request]:
        """The unlabelled rows so far, each with its answer. Those whose answers did not end are left out."""
        pairs = zip(self.requests, self.rows, strict=False)
        return [replace(request, written=row.written[0]) for request, row in pairs if row.written[0].end is not None]


def _check_first(answers: Sequence[RowAnswers], limit: int) -> None:
    """Nothing else would show that a source's answers to unlabelled prompts are not answers."""
    answers = [row for row in answers if row.expected is None]
    fix = "If it cannot do the task yet, give rows with answers. Otherwise write the prompts as it is served"
    empty = sum(not row.texts[0].strip() and row.have_ended for row in answers)
    if empty and empty == len(answers) > _FIRST_ROWS // 2:
        raise TaperedError(f"The source's first {empty} answers are all empty. {fix}, as chats if it takes those.")
    endless = [row.written[0].text for row in answers if row.written[0].end is None]
    if 2 * len(endless) > len(answers):
        raise TaperedError(
            f"The source did not end {len(endless)} of its first {len(answers)} answers within {limit} tokens. One "
            f"starts {endless[0][:60]!r}. {fix}, as chats if it takes those, or raise --max-new-tokens."
        )


def _as_data(row: RowAnswers) -> list[object]:
    return [[[each.text, each.end] for each in row.written], row.expected]


def _row_from(data: list[list]) -> RowAnswers:
    written, expected = data
    return RowAnswers([Written(*each) for each in written], expected)
