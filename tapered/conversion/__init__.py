"""From a pretrained checkpoint to a tapered one."""

from ..checkpoint.publish import push
from ..importing import lazy_names
from .command import convert, convert_checkpoint
from .options import Options
from .report import Report
from .sizing.planning import Plan, plan

__all__ = ["Options", "Plan", "Report", "convert", "convert_checkpoint", "plan", "push"]
__getattr__ = lazy_names(__name__, {"export": "..export"})  # where it was released
