"""`tapered shrink`: from a model and its prompts to the smallest one that answers alike."""

from .command import shrink
from .options import Options
from .report import ShrinkReport

__all__ = ["Options", "ShrinkReport", "shrink"]
