"""One model's answers to some rows, beside the rows' own and those of another model."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data.requests import Request
from ..errors import TaperedError
from .answering import RowAnswers
from .intervals import Share
from .metrics import Metric


@dataclass(frozen=True)
class ComparedRow:
    """Each list has one text for each of the row's answers. A score is `None` where there is nothing to score by."""

    row: int
    prompt: str
    answer: list[str]
    expected: list[str] | None
    score: float | None
    other_answer: list[str] | None = None
    other_score: float | None = None
    agreement: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Without what it lacks, and with a single answer as a text."""
        present = {name: value for name, value in vars(self).items() if value is not None}
        return {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in present.items()
        }


@dataclass(frozen=True)
class Comparison:
    """`left_out` counts the rows that were too long for either model."""

    rows: list[ComparedRow]
    left_out: int = 0

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        answers: Sequence[RowAnswers | None],
        others: Sequence[RowAnswers | None] | None,
        metric: Metric,
    ) -> "Comparison":
        rows = []
        for index, (request, ours) in enumerate(zip(requests, answers, strict=True)):
            theirs = None if others is None else others[index]
            if ours is None or (others is not None and theirs is None):
                continue
            fields: dict[str, Any] = {"score": _score(ours, metric)}
            if theirs is not None:
                fields["other_answer"] = theirs.texts
                fields["other_score"] = _score(theirs, metric)
                fields["agreement"] = ours.agreement(metric, theirs)
            rows.append(ComparedRow(request.number, request.shown, ours.texts, ours.expected, **fields))
        if not rows:
            raise TaperedError("Every row is too long to be answered. Give shorter rows, or more --seq-len.")
        return cls(rows, len(requests) - len(rows))

    def _share(self, name: str) -> Share | None:
        values = [getattr(row, name) for row in self.rows if getattr(row, name) is not None]
        return Share(values) if values else None

    @cached_property
    def score(self) -> Share | None:
        """On the labelled rows."""
        return self._share("score")

    @cached_property
    def other_score(self) -> Share | None:
        return self._share("other_score")

    @cached_property
    def agreement(self) -> Share | None:
        """The score with the other model's answers as the expected ones."""
        return self._share("agreement")

    @cached_property
    def kept(self) -> Share | None:
        """The share of the other model's score, if that is not 0."""
        if self.score is None or self.other_score is None or not any(self.other_score.scores):
            return None
        return Share(self.score.scores, self.other_score.scores)

    @property
    def changed(self) -> list[ComparedRow]:
        """The rows that the two models answer differently, by the metric."""
        differing = [row for row in self.rows if row.answer != row.other_answer]
        return [row for row in differing if row.agreement is not None and row.agreement < 1]

    def write(self, path: Path) -> None:
        """As JSON lines. The file appears only when it is whole."""
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row.to_dict(), ensure_ascii=False) + "\n" for row in self.rows)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _score(answers: RowAnswers, metric: Metric) -> float | None:
    return None if answers.expected is None else answers.score(metric, answers.expected)
