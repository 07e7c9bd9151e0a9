"""From whatever `--data` names to windows of tokens, or to rows with their answers marked."""

from .examples import Examples, read_examples
from .reading import Reading
from .sources import Data, DataLike, local_paths
from .tokens import Split, Tokens, tokenize, window_length

__all__ = [
    "Data",
    "DataLike",
    "Examples",
    "Reading",
    "Split",
    "Tokens",
    "local_paths",
    "read_examples",
    "tokenize",
    "window_length",
]
