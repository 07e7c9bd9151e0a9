"""A mean score, or the share of another model's that it is, with its 95% interval."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96
MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class Estimate:
    """A figure from some rows. In 19 runs of 20, the figure for all such rows is between `low` and `high`."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} (95% interval {self.low:.3f} to {self.high:.3f})"

    def decides(self, bar: float) -> bool:
        """Whether the whole interval is on one side of `bar`."""
        return self.low >= bar or self.high < bar


@dataclass(frozen=True)
class Share:
    """The sum of `scores` over that of `baseline`, on the same rows. With no baseline, it is the mean score."""

    scores: Sequence[float]
    baseline: Sequence[float] | None = None

    def estimate(self, rows: int | None = None) -> Estimate:
        """With `rows`, as it would be on that many rows like these."""
        scale = 1.0 if rows is None else rows / len(self.scores)
        if self.baseline is None:
            return _wilson(float(np.mean(self.scores)), scale * len(self.scores))
        return _paired(np.array(self.scores), np.array(self.baseline), scale)

    def rows_to_decide(self, bar: float) -> int | None:
        """The rows that would show which side of `bar` it is on, if they scored as these do. `None` if none would."""
        counts = range(len(self.scores), MOST_ROWS)
        index = bisect.bisect_left(counts, True, key=lambda rows: self.estimate(rows).decides(bar))
        return counts[index] if index < len(counts) else None


def _wilson(mean: float, rows: float) -> Estimate:
    """Wilson's interval. It is wider than need be for scores between 0 and 1, which vary less than right and wrong."""
    centre = mean * rows + _Z**2 / 2
    reach = _Z * math.sqrt(rows * mean * (1 - mean) + _Z**2 / 4)
    low, high = ((centre + side * reach) / (rows + _Z**2) for side in (-1, 1))
    return Estimate(mean, min(mean, max(0.0, low)), max(mean, min(1.0, high)))


def _paired(scores: np.ndarray, baseline: np.ndarray, scale: float) -> Estimate:
    """Only rows that gain or lose add error. They are often few, so each kind gets the skewed interval of a count.

    The two reaches on each side are then added in squares, as independent errors are.
    """
    share = float(scores.sum() / baseline.sum())
    residuals = scores - share * baseline
    lost_below, lost_above = _reach_of_count(scale * np.square(residuals[residuals < 0]).sum())
    gained_below, gained_above = _reach_of_count(scale * np.square(residuals[residuals > 0]).sum())
    total = scale * float(baseline.sum())
    low = share - math.hypot(lost_above, gained_below) / total
    high = share + math.hypot(lost_below, gained_above) / total
    return Estimate(share, max(0.0, low), high)


def _reach_of_count(count: float) -> tuple[float, float]:
    """How far its score interval goes below and above a count."""
    reach = _Z * math.sqrt(count + _Z**2 / 4)
    return reach - _Z**2 / 2, reach + _Z**2 / 2
