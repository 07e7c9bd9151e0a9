"""Transformers decoders with an MLP width for each layer, depth-weighted averaging and a run-time exit depth.

Importing this package registers its classes with transformers' Auto classes.
"""

from .errors import TaperedError
from .registration import register
from .tapering import taper

__all__ = ["TaperedError", "taper"]

register()
