"""A token stream as equal windows for Trainer."""

import hashlib

import numpy as np
import torch

from ..data import Tokens


class PackedWindows(torch.utils.data.Dataset):
    """Windows with no padding. Documents follow each other, with an end-of-sequence token between them."""

    def __init__(self, tokens: Tokens, starts: np.ndarray, length: int) -> None:
        self.tokens = tokens
        self.starts = starts
        self.length = length

    @classmethod
    def of(cls, tokens: Tokens, length: int) -> "PackedWindows":
        """All of the text, less a remainder shorter than one window."""
        length = min(length, len(tokens))
        return cls(tokens, tokens.spread(None, length), length)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(len(self), self.length)

    @property
    def token_count(self) -> int:
        return len(self) * self.length

    def fingerprint(self) -> str:
        return hashlib.sha256(self.tokens.ids.data).hexdigest()

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = self.tokens.window(self.starts[index], self.length)
        return {"input_ids": window, "labels": window}
