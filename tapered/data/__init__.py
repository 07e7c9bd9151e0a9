"""From whatever `--data` names to windows of tokens, or to rows with their answers marked."""

from .examples import Examples
from .reading import Reading
from .sources import Data, DataLike, local_paths
from .task_rows import read_task_rows
from .tokens import Split, Tokens, tokenize, window_length

read_examples = read_task_rows  # its name in version 0.2, which programs may still import

__all__ = [
    "Data",
    "DataLike",
    "Examples",
    "Reading",
    "Split",
    "Tokens",
    "local_paths",
    "read_examples",
    "read_task_rows",
    "tokenize",
    "window_length",
]
