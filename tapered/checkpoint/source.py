"""The checkpoint that a command starts from."""

from functools import cached_property

import torch

from ..aliases import Model, Name, Tokenizer
from ..configuration.tapering import as_tapered_config
from .card import Origin
from .loading import has_tokenizer, load_model, load_tokenizer, read_config


class Source:
    """Making one reads and checks the config. Every other part is read when it is first needed, and only once."""

    def __init__(self, name: Name, dtype: torch.dtype | None = None) -> None:
        self.name, self.dtype, self._saved_config = name, dtype, read_config(name)
        self.config = as_tapered_config(self._saved_config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name, self._saved_config)

    def find_tokenizer(self) -> Tokenizer | None:
        return self.tokenizer if has_tokenizer(self.name) else None

    @cached_property
    def origin(self) -> Origin:
        return Origin.of(self.name)

    @cached_property
    def model(self) -> Model:
        return load_model(self.name, self.dtype, self._saved_config)
