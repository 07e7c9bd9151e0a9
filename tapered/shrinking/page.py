"""The report as one HTML file that needs no other, and runs no script."""

import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ..conversion.sizing.planning import Plan
from .report import ShrinkReport

_MOST_ROWS = 1000
_WIDTH = 640
_HEIGHT = 300
_MARGIN = 48
_SIZE_TICKS = (1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
_SCORE_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)
_MOST_SCORE_TICKS = 6


class _Chart:
    """Places sizes on a log scale, from the source's at the left, and scores on a plain one."""

    width = _WIDTH
    height = _HEIGHT
    margin = _MARGIN

    def __init__(self, sizes: list[float], scores: list[float]) -> None:
        self.smallest = 0.8 * min(sizes)
        self.size_ticks = [tick for tick in _SIZE_TICKS if tick >= self.smallest]
        span = max(scores) - min(scores)
        step = next((step for step in _SCORE_STEPS if span / step < _MOST_SCORE_TICKS), span)
        first = math.floor(min(scores) / step)
        last = max(first + 1, math.ceil(max(scores) / step))
        self.score_ticks = [round(step * index, 3) for index in range(first, last + 1)]

    def x(self, size: float) -> float:
        return round(_MARGIN + (_WIDTH - 1.5 * _MARGIN) * math.log(size) / math.log(self.smallest), 1)

    def y(self, score: float) -> float:
        low, high = self.score_ticks[0], self.score_ticks[-1]
        return round(_HEIGHT - _MARGIN - (_HEIGHT - 1.5 * _MARGIN) * (score - low) / (high - low), 1)


@dataclass(frozen=True)
class _Blocks:
    """One kind of block: the units in each of the source's layers, before and after."""

    title: str
    before: list[int]
    after: list[int]


def _blocks(plan: Plan) -> list[_Blocks]:
    blocks = [_Blocks("Neurons in each MLP", plan.source_widths, plan.by_source_layer(plan.widths))]
    if plan.source_kv_heads is not None and plan.kv_heads is not None:
        blocks.append(_Blocks("Key-value heads", plan.source_kv_heads, plan.by_source_layer(plan.kv_heads)))
    return blocks


def render(report: ShrinkReport, name: str) -> str:
    scores = [leg.score or 0.0 for leg in report.rounds]
    chart = _Chart(
        [leg.size for leg in report.rounds], [*scores, report.kept.low, report.kept.high, report.options.keep, 1]
    )
    template = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    changed = report.comparison.changed[:_MOST_ROWS]
    return environment.from_string(template).render(
        report=report, name=name, chart=chart, blocks=_blocks(report.plan), changed=changed
    )
