"""Running a checkpoint at a chosen depth: what it scores, what it costs and what it writes."""

from .evaluation import Evaluation, evaluate
from .generation import Generation, generate

__all__ = ["Evaluation", "Generation", "evaluate", "generate"]
