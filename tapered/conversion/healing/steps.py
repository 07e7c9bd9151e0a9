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
        self.count = math.ceil(tokens / (self.size * rows.lengths.mean()))
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)
        self._step = functools.lru_cache(maxsize=1)(self._rows_of)

    @property
    def repeats_rows(self) -> bool:
        return self.count > len(self.batches)

    @property
    def rows_at_once(self) -> int:
        """The most of a process's rows that divide them evenly and fit in one pass."""
        longest = self.rows.lengths.max()
        for count in range(self.rows_for_each_process, 1, -1):
            if self.rows_for_each_process % count == 0 and (count - 1) * longest < _PASS_TOKENS:
                return count
        return 1

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.batches))

    def row(self, step: int, position: int) -> Batch:
        """One row of a step. `is_new` marks a variation, which the source has not been run on."""
        return self._step(step)[position]

    def _rows_of(self, step: int) -> list[Batch]:
        epoch, place = divmod(step, len(self.batches))
        indices = self.batches[self._order(epoch)[place]].tolist()
        variations = self._variations(step, indices) if epoch > 0 else {}
        rows = []
        for position, index in enumerate(indices):
            row = variations.get(position) or self.rows[index]
            rows.append(row | {"is_new": torch.tensor(position in variations)})
        return rows

    def _variations(self, step: int, indices: list[int]) -> dict[int, Batch]:
        """By position. A varied step does without the source's states, so one with few rows to vary seldom is one."""
        if self.vary is None:
            return {}
        variations = {}
        for position, index in enumerate(indices):
            row = self.vary(index, np.random.default_rng([self.seed, 2, step, position]))
            if row is not None:
                variations[position] = row
        chance = _VARIED_SHARE * len(variations) / len(indices)
        return variations if np.random.default_rng([self.seed, 1, step]).random() < chance else {}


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


def collate(rows: Sequence[Batch]) -> Batch:
    """Pad the rows of one pass."""
    return pad(rows) | {"is_new": torch.stack([row["is_new"] for row in rows])}
