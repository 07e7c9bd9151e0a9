"""All that a search has decided and found so far. A killed run goes on from it, and other processes follow it."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Leg:
    """Some steps of training, after a cut if its rung is new. It has a `score` once it is over."""

    rung: float  # the size that was asked of the cut, or 1 for the tuning of the source
    parent: int | None  # the leg whose model it starts from, or `None` for the source
    steps: int
    first_step: int = 0
    is_final: bool = False  # the size is settled, and it only heals
    size: float = 1.0
    score: float | None = None  # on the search rows, in the terms of `--keep`
    error: float = 0.0  # about one standard error of that
    is_perfect: bool = False  # it has every search row right
    loss: float = 0.0  # in nats for each token of those rows' answers
    tokens: int = 0
    step_seconds: float = 0.0
    other_seconds: float = 0.0  # to cut and to score

    def follows_cut(self, legs: Sequence["Leg"]) -> bool:
        return self.parent is None or legs[self.parent].rung != self.rung


@dataclass
class Journal:
    seconds: float = 0.0  # that all runs have spent
    token_seconds: float = 0.0  # for the source to read or write one token
    verdict_seconds: float = 0.0  # for it to answer the verdict's rows
    untuned: Leg | None = None  # the source's own score, where there are labels
    tunings: list[Leg] = field(default_factory=list)
    is_tuning_over: bool = False
    is_prepared: bool = False  # the source's answers and scores are all there
    source_scores: list[float] | None = None  # on the search rows, if those are labelled
    varies_rows: bool = False
    legs: list[Leg] = field(default_factory=list)
    ending: str | None = None

    @property
    def best_tuning(self) -> int | None:
        """The index of the tuning that scored highest, or `None` if none beat the source."""
        if self.untuned is None:
            return None
        scores = [leg.score or 0.0 for leg in (self.untuned, *self.tunings)]
        best = scores.index(max(scores))
        return best - 1 if best else None

    @classmethod
    def read(cls, path: Path) -> "Journal":
        if not path.exists():
            return cls()
        journal = cls(**json.loads(path.read_text()))
        fields = vars(journal)
        journal.untuned = fields["untuned"] and Leg(**fields["untuned"])
        journal.tunings = [Leg(**leg) for leg in fields["tunings"]]
        journal.legs = [Leg(**leg) for leg in fields["legs"]]
        return journal

    def write(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        os.replace(partial, path)
