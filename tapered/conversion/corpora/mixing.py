"""The data, with text that the source wrote beside it."""

import numpy as np
import torch

from ...data.examples import Batch
from .corpus import Rows


class MixedRows:
    """Some rows of `data` and then some of `written`, by their numbers. All have one length."""

    def __init__(self, data: Rows, data_numbers: np.ndarray, written: Rows, written_numbers: np.ndarray) -> None:
        self.data = data
        self.data_numbers = data_numbers
        self.written = written
        self.written_numbers = written_numbers
        self.lengths = np.full(len(data_numbers) + len(written_numbers), data.lengths[0])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Batch:
        if index < len(self.data_numbers):
            return self.data[self.data_numbers[index]]
        return self.written[self.written_numbers[index - len(self.data_numbers)]] | {"is_written": torch.tensor(True)}


def mix_to_train(data: Rows, written: Rows, share: float, count: int, random: np.random.Generator) -> MixedRows:
    """`count` rows, of which `share` are written. A kind that is too few for that is repeated.

    Where both are too few there are fewer rows, and the healing goes over them again.
    """
    count = min(count, round(max(len(data) / (1 - share), len(written) / share)))
    data_count = max(1, round((1 - share) * count))
    data_numbers = np.resize(random.permutation(len(data)), data_count)
    written_numbers = np.arange(count - data_count) % len(written)
    return MixedRows(data, data_numbers, written, written_numbers)


def mix_to_weigh(data: Rows, written: Rows, share: float, count: int, random: np.random.Generator) -> MixedRows:
    """Up to `count` rows, of which up to `share` are written. None is repeated, since that would tell nothing new."""
    written_numbers = random.permutation(len(written))[: int(share * count)]
    data_numbers = random.permutation(len(data))[: count - len(written_numbers)]
    return MixedRows(data, data_numbers, written, written_numbers)
