"""What to do after each leg: go down a size, heal for longer, or stop. It decides from the scores alone."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .journal import Leg
from .ladder import Ladder

_LONGEST_LEG = 8  # times the first
_SHORTEST_LEG = 1 / 4
_MOST_LEGS = 6  # at one size
_LEAST_LOSS_SHARE = 0.03  # by which a leg must lower the loss, to have paid
_LEAST_LOSS_NATS = 0.001
_HOPEFUL_LEGS = 3  # a size is given up if this many more legs, gaining as the last did, would not pass


class Ending(enum.StrEnum):
    LIMIT = "limit"  # of minutes or of tokens
    NO_GAIN = "no gain"


@dataclass(frozen=True)
class Search:
    """Every leg is a whole schedule that ends at a learning rate of 0, so its score is that of a finished model.

    Args:
        first_steps: Of the first leg at each size. Each further one is twice as long as the one before.
        affordable: The steps that the limits leave, at the pace of a leg, or with `None` of the source.
    """

    ladder: Ladder
    keep: float
    first_steps: int
    affordable: Callable[[Leg | None], float]

    @property
    def has_fixed_size(self) -> bool:
        return self.ladder.options.size is not None

    def aim(self, leg: Leg) -> float:
        """A little above `keep`. Of many tries, the first to pass is apt to have been lucky with the search rows."""
        return self.keep + min(leg.error, (1 - self.keep) / 3)

    def passes(self, leg: Leg) -> bool:
        return leg.score is not None and leg.score >= self.aim(leg)

    def best(self, legs: Sequence[Leg]) -> int:
        """The index of the smallest model that passes, or if none does, of the one that scores highest."""
        indices = [index for index, leg in enumerate(legs) if leg.score is not None]
        passing = [index for index in indices if self.has_fixed_size or self.passes(legs[index])]
        if passing:
            rung = min(legs[index].rung for index in passing)
            indices = [index for index in passing if legs[index].rung == rung]
        return max(indices, key=lambda index: (legs[index].score, -legs[index].rung, -legs[index].loss))

    def next(self, legs: Sequence[Leg]) -> Leg | Ending:
        if self.has_fixed_size and not (legs and legs[-1].is_final):
            return self._towards_fixed_size(legs)
        if not legs:
            return Leg(self.ladder.rungs[0], None, self._at_least_one(self.affordable(None) / 2))
        last = legs[-1]
        if last.is_final:
            return self._longer(legs, len(legs) - 1, is_final=True) if _pays(_at_size(legs, last)) else Ending.NO_GAIN
        if not self.passes(last) and self._is_hopeful(_at_size(legs, last)):
            return self._longer(legs, len(legs) - 1)
        return self._down(legs) or self._settle(legs)

    def _at_least_one(self, affordable: float) -> int:
        return max(1, int(min(self.first_steps, affordable)))

    def _towards_fixed_size(self, legs: Sequence[Leg]) -> Leg:
        """At most half of what the limits allow is spent on the way. With too little left, it cuts the rest at once."""
        last = legs[-1] if legs else None
        left = [rung for rung in self.ladder.rungs if last is None or rung < last.rung]
        affordable = self.affordable(last)
        spent = sum(leg.steps for leg in legs)
        share = (affordable - spent) / (2 * max(1, len(left) - 1))
        parent = len(legs) - 1 if legs else None
        if len(left) == 1 or share < _SHORTEST_LEG * self.first_steps:
            return Leg(left[-1], parent, self._steps(2 * self.first_steps, affordable), is_final=True)
        return Leg(left[0], parent, self._at_least_one(share))

    def _steps(self, wanted: int, affordable: float) -> int:
        """What would be too little for a leg of its own is added to this one."""
        return wanted if affordable >= 2 * wanted else max(1, int(affordable))

    def _longer(self, legs: Sequence[Leg], parent: int, is_final: bool = False) -> Leg | Ending:
        leg = legs[parent]
        affordable = self.affordable(leg)
        if affordable < _SHORTEST_LEG * self.first_steps:
            return Ending.LIMIT
        wanted = min(2 * max(leg.steps, self.first_steps), _LONGEST_LEG * self.first_steps)
        return Leg(leg.rung, parent, self._steps(wanted, affordable), is_final=is_final)

    def _is_hopeful(self, at_size: Sequence[Leg]) -> bool:
        if not _pays(at_size):
            return False
        if len(at_size) < 2:
            return True
        before, last = at_size[-2:]
        assert before.score is not None and last.score is not None
        return last.score + _HOPEFUL_LEGS * max(last.score - before.score, last.error) >= self.aim(last)

    def _down(self, legs: Sequence[Leg]) -> Leg | None:
        """From a size that passed, or that failed by so little that chance could be the cause."""
        last = legs[-1]
        at_size = _at_size(legs, last)
        is_close = any(leg.score is not None and leg.score + leg.error >= self.aim(leg) for leg in at_size)
        earlier = [leg for leg in legs if leg.rung > last.rung]
        follows_a_pass = not earlier or any(map(self.passes, _at_size(legs, earlier[-1])))
        rung = self.ladder.below(last.rung, last.size)
        if any(leg.rung == rung for leg in legs):  # it has been there, and came back
            return None
        if rung is None or not (self.passes(last) or (is_close and follows_a_pass)):
            return None
        # The smaller model will hardly need fewer steps than this one did.
        if self.affordable(last) < sum(leg.steps for leg in at_size):
            return None
        return Leg(rung, len(legs) - 1, self._at_least_one(self.affordable(last)))

    def _settle(self, legs: Sequence[Leg]) -> Leg | Ending:
        best = self.best(legs)
        if not _pays(_at_size(legs, legs[best])):
            return Ending.NO_GAIN
        return self._longer(legs, best, is_final=self.passes(legs[best]))


def _at_size(legs: Sequence[Leg], like: Leg) -> list[Leg]:
    return [leg for leg in legs if leg.rung == like.rung]


def _pays(at_size: Sequence[Leg]) -> bool:
    """Whether one more leg is worth its time, to judge by the last."""
    *earlier, last = at_size
    if len(at_size) >= _MOST_LEGS or (last.is_perfect and (last.is_final or last.loss < _LEAST_LOSS_NATS)):
        return False
    if not earlier:
        return True
    return has_gained(earlier, last)


def has_gained(earlier: Sequence[Leg], last: Leg) -> bool:
    """The loss is the steadier guide, but it can rise while the score does, as a model grows too sure of itself."""
    lowest = min(leg.loss for leg in earlier)
    highest = max(leg.score or 0.0 for leg in earlier)
    lowers_loss = lowest - last.loss >= max(_LEAST_LOSS_NATS, _LEAST_LOSS_SHARE * lowest)
    return lowers_loss or (last.score or 0.0) > highest + last.error / 2
