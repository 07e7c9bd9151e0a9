"""Transformers decoders with an MLP width for each layer, depth-weighted averaging and a run-time exit depth.

Importing this package registers its classes with transformers' Auto classes.
"""

from .analysis import analyze
from .conversion import convert, convert_checkpoint, export, plan, push
from .data import Data
from .errors import TaperedError
from .inference import evaluate, generate
from .registration import register
from .tapering import taper
from .training import train

__all__ = [
    "Data",
    "TaperedError",
    "analyze",
    "convert",
    "convert_checkpoint",
    "evaluate",
    "export",
    "generate",
    "plan",
    "push",
    "taper",
    "train",
]

register()
