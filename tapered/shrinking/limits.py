"""What `--minutes` and `--heal-tokens` leave for the next leg."""

import math
import time
from collections.abc import Callable

from .journal import Journal, Leg
from .options import Options

_TRAINING_PASSES = 4  # a step with a teacher takes about as long as this many readings of its tokens
_CUTTING_TOKENS = 40_000  # and the first cut as long as reading this many
_CLOSING_SECONDS = 30  # to time the models and write the result, and for Python to start and end


class Limits:
    """The time counts from `started`, by `time.monotonic`, and includes what earlier runs have noted."""

    def __init__(self, options: Options, journal: Journal, started: float) -> None:
        self.options = options
        self.journal = journal
        self._zero = started - journal.seconds

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._zero

    @property
    def seconds_left(self) -> float:
        return math.inf if self.options.minutes is None else 60 * self.options.minutes - self.seconds_spent

    def timer(self, share: float) -> Callable[[], bool]:
        """Tells when this share of the time that is left now has passed."""
        until = (1 - share) * self.seconds_left
        return lambda: self.seconds_left < until

    def steps_in(self, seconds: float, pace: Leg | None, step_tokens: float) -> float:
        """Of one leg that may take this long, at the pace of an earlier one, or with `None` of the source."""
        token_seconds = self.journal.token_seconds
        if pace is None or not pace.step_seconds:
            return (seconds - _CUTTING_TOKENS * token_seconds) / (_TRAINING_PASSES * step_tokens * token_seconds)
        return (seconds - pace.other_seconds) / pace.step_seconds

    def seconds_to_heal(self, like: Leg | None) -> float:
        """With time kept back for the verdict on a model like this leg's. Its speed gains less than its size does."""
        size = 1.0 if like is None else like.size
        return self.seconds_left - math.sqrt(size) * self.journal.verdict_seconds - _CLOSING_SECONDS

    def affordable_steps(self, pace: Leg | None, step_tokens: float) -> float:
        in_time = self.steps_in(self.seconds_to_heal(pace), pace, step_tokens)
        if self.options.heal_tokens is None:
            return in_time
        return min(in_time, (self.options.heal_tokens - sum(leg.tokens for leg in self.journal.legs)) / step_tokens)

    def __str__(self) -> str:
        if self.options.minutes is None:
            return f"{self.seconds_spent / 60:.1f} min so far"
        return f"{max(0.0, self.seconds_left) / 60:.1f} min left"
