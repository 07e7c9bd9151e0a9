"""From a pretrained checkpoint to a tapered one, and on to the Hub or another runtime."""

from .command import convert, convert_checkpoint
from .exporting import export
from .options import Options
from .planning import Plan, plan
from .publish import push
from .report import Report

__all__ = ["Options", "Plan", "Report", "convert", "convert_checkpoint", "export", "plan", "push"]
