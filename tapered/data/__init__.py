"""From whatever `--data` names to windows of tokens, or to rows with their answers marked."""

from .examples import Examples, read_examples
from .sources import Data, DataLike, local_paths
from .tokens import Split, Tokens, tokenize, window_length

__all__ = [
    "Data",
    "DataLike",
    "Examples",
    "Split",
    "Tokens",
    "local_paths",
    "read_examples",
    "tokenize",
    "window_length",
]
