"""The data, with text that the source wrote beside it."""

import numpy as np
import torch

from ...data.examples import Batch
from .corpus import Rows


class MixedRows:
    """Rows of one length, of which `share` are `written`. Whichever kind is too few is repeated."""

    def __init__(self, data: Rows, written: Rows, share: float) -> None:
        self.data = data
        self.written = written
        total = max(len(data) / (1 - share), len(written) / share)
        self._data_count = round((1 - share) * total)
        self.lengths = np.full(self._data_count + round(share * total), data.lengths[0])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Batch:
        if index < self._data_count:
            return self.data[index % len(self.data)]
        return self.written[(index - self._data_count) % len(self.written)] | {"is_written": torch.tensor(True)}
