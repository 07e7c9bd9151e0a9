"""From whatever `--data` names to windows of tokens."""

from .sources import Data, DataLike, local_paths
from .tokens import Split, Tokens, tokenize, window_length

__all__ = ["Data", "DataLike", "Split", "Tokens", "local_paths", "tokenize", "window_length"]
