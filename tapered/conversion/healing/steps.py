"""The rows of each step of a healing. They follow from the step's number, so nothing grows with their count."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ...data.examples import Batch, SimilarLengths, pad
from ..corpora.corpus import Rows, Vary
from ..processes import process_count

_STEP_TOKENS = 1024  # at most on average, in rows that number a power of two
_PASS_TOKENS = 4096  # a step that long rows would take past this is made in several passes
_VARIED_SHARE = 0.7  # of the steps that would see their rows again, where every row can be varied


class Steps:
    """Enough steps to hold `tokens`.

    Rows are put in batches of like length once, and each pass over the data takes those batches in a new order. The
    source's states for a row then never depend on which rows were padded beside it, or on where a run was resumed.
    """

    def __init__(self, rows: Rows, tokens: int, seed: int, vary: Vary | None = None) -> None:
        self.rows = rows
        self.seed = seed
        self.vary = vary
        fitting = min(len(rows), _STEP_TOKENS / rows.lengths.mean())
        wanted = 2 ** int(math.log2(max(1, fitting)))
        # A step has the same rows on any number of processes that divides them.
        self.rows_for_each_process = math.ceil(wanted / process_count())
        self.size = self.rows_for_each_process * process_count()
        order = list(SimilarLengths(rows.lengths, self.size, seed))
        self.batches = np.resize(order, (math.ceil(len(rows) / self.size), self.size))
        self.tokens_per_step = float(self.size * rows.lengths.mean())
        self.count = math.ceil(tokens / self.tokens_per_step)
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)
        self._step = functools.lru_cache(maxsize=1)(self._rows_of)

    @property
    def repeats_rows(self) -> bool:
        return self.count > len(self.batches)

    def _rows_at_once(self, longest: int) -> int:
        """The most of a process's rows that divide them evenly and fit in one pass."""
        for count in range(self.rows_for_each_process, 1, -1):
            if self.rows_for_each_process % count == 0 and (count - 1) * longest < _PASS_TOKENS:
                return count
        return 1

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.batches))

    def row(self, step: int, position: int) -> Batch:
        """One row of a step.

        `is_new` marks a variation, which the source has not been run on. `rows_at_once` is the same for all rows of a
        step, so that every process makes as many passes.
        """
        return self._step(step)[position]

    def _rows_of(self, step: int) -> list[Batch]:
        epoch, place = divmod(step, len(self.batches))
        indices = self.batches[self._order(epoch)[place]].tolist()
        variations = self._variations(step, indices) if epoch > 0 else {}
        rows = [variations.get(position) or self.rows[index] for position, index in enumerate(indices)]
        rows_at_once = torch.tensor(self._rows_at_once(max(len(row["input_ids"]) for row in rows)))
        return [
            row | {"is_new": torch.tensor(position in variations), "rows_at_once": rows_at_once}
            for position, row in enumerate(rows)
        ]

    def _variations(self, step: int, indices: list[int]) -> dict[int, Batch]:
        """By position. A varied step does without the source's states, so one with few rows to vary seldom is one."""
        draw = np.random.default_rng([self.seed, 1, step]).random()
        if self.vary is None or draw >= _VARIED_SHARE:
            return {}
        variations = {}
        for position, index in enumerate(indices):
            row = self.vary(index, np.random.default_rng([self.seed, 2, step, position]))
            if row is not None:
                variations[position] = row
        return variations if draw < _VARIED_SHARE * len(variations) / len(indices) else {}


class StepRows(torch.utils.data.Dataset):
    """The rows of some steps, one after another, for Trainer."""

    def __init__(self, steps: Steps, numbers: range) -> None:
        self.steps = steps
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers) * self.steps.size

    def __getitem__(self, index: int) -> Batch:
        step, position = divmod(index, self.steps.size)
        return self.steps.row(self.numbers[step], position)


def collate(rows: Sequence[Batch]) -> dict[str, list[Batch]]:
    """A process's rows of one step, as padded passes."""
    size = int(rows[0]["rows_at_once"])
    passes = []
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        marks = {name: torch.tensor([bool(row.get(name)) for row in part]) for name in ("is_new", "is_written")}
        passes.append(pad(part) | marks)
    return {"passes": passes}
