"""What to do after each leg: go down a size, heal for longer, or stop. It decides from the scores alone.

A large model heals slowly, and the score that a model reaches depends more on its healing than on its size. So the
search first scouts: it goes down with one short leg at each size, while the score stays within reach of healing. Only
then does it heal at length. From there on it goes lower only after a pass, and back up if that size cannot pass.
"""

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .journal import Leg
from .ladder import Ladder

_REACH_WITH_LABELS = 0.2
_SCOUTING_SHARE = 1 / 6  # of the steps that the limits leave, for one short leg
_LONGEST_LEG = 8  # times the first
_SHORTEST_LEG = 1 / 4
_MOST_LEGS = 6  # after one cut
_LEAST_LOSS_SHARE = 0.03  # by which a leg must lower the loss, to have paid
_LEAST_LOSS_NATS = 0.001
_HOPEFUL_LEGS = 3  # a size is given up if this many more legs, gaining as the last did, would not pass
_RUNGS_BACK = 2  # from a size that is given up. Going down again keeps what was learned, and going up loses it

Stay = list[Leg]  # the legs at one size, since it was last cut to


class Ending(enum.StrEnum):
    LIMIT = "limit"  # of minutes or of tokens
    NO_GAIN = "no gain"


def reach_of_healing(keep: float, has_labels: bool) -> float:
    """What it may add to a short leg's score. Labels teach the task anew, and a source only halves the disagreement."""
    return _REACH_WITH_LABELS if has_labels else 1 - keep


@dataclass(frozen=True)
class Search:
    """Every leg is a whole schedule that ends at a learning rate of 0, so its score is that of a finished model.

    Args:
        reach: How far below its aim a short leg may score, for the scouting to go on.
        first_steps: Of the first leg at each size. Each further one is twice as long as the one before.
        affordable: The steps that the limits leave, at the pace of a leg, or with `None` of the source.
    """

    ladder: Ladder
    keep: float
    reach: float
    first_steps: int
    affordable: Callable[[Leg | None], float]

    @property
    def has_fixed_size(self) -> bool:
        return self.ladder.options.size is not None

    def aim(self, leg: Leg) -> float:
        """A little above `keep`. Of many tries, the first to pass is apt to have been lucky with the search rows."""
        return self.keep + min(leg.error, (1 - self.keep) / 3)

    def passes(self, leg: Leg, allowance: float = 0.0) -> bool:
        return leg.score is not None and leg.score + allowance >= self.aim(leg)

    def best(self, legs: Sequence[Leg]) -> int:
        """The index of the smallest model that passes, or if none does, of the one that scores highest."""
        indices = [index for index, leg in enumerate(legs) if leg.score is not None]
        passing = [index for index in indices if self.has_fixed_size or self.passes(legs[index])]
        if passing:
            rung = min(legs[index].rung for index in passing)
            indices = [index for index in passing if legs[index].rung == rung]
        return max(indices, key=lambda index: (legs[index].score, -legs[index].rung, -legs[index].loss))

    def still_needed(self, legs: Sequence[Leg]) -> set[int]:
        """The indices of the legs whose models a later leg may start from, or that may be the result."""
        ends = [] if self.has_fixed_size else [stay[-1] for stay in self._open_stays(legs)]
        return {len(legs) - 1, self.best(legs), *(_index(legs, leg) for leg in ends)}

    def next(self, legs: Sequence[Leg]) -> Leg | Ending:
        if legs and legs[-1].is_final:
            return self._polish(legs, legs[-1])
        if self.has_fixed_size:
            return self._towards_fixed_size(legs)
        if not legs:
            return Leg(self.ladder.rungs[0], None, self._short(_SCOUTING_SHARE * self.affordable(None)))
        lower = self._down(legs)
        if lower is not None:
            return lower
        stay = self._most_promising(legs)
        if stay is not None:
            return self._longer(legs, stay[-1])
        return self._polish(legs, legs[self.best(legs)])

    def _short(self, affordable: float) -> int:
        return max(1, int(min(self.first_steps, affordable)))

    def _towards_fixed_size(self, legs: Sequence[Leg]) -> Leg:
        """At most half of what the limits allow is spent on the way. With too little left, it cuts the rest at once."""
        last = legs[-1] if legs else None
        left = self.ladder.rungs if last is None else self.ladder.all_below(last.rung, last.size)
        affordable = self.affordable(last)
        spent = sum(leg.steps for leg in legs)
        share = (affordable - spent) / (2 * max(1, len(left) - 1))
        parent = len(legs) - 1 if legs else None
        if len(left) == 1 or share < _SHORTEST_LEG * self.first_steps:
            return Leg(left[-1], parent, _within(2 * self.first_steps, affordable), is_final=True)
        return Leg(left[0], parent, self._short(share))

    def _down(self, legs: Sequence[Leg]) -> Leg | None:
        last = legs[-1]
        stays = _stays(legs)
        is_scouting = len(stays) == len(legs)
        rung = next(iter(self.ladder.all_below(last.rung, last.size)), None)
        if rung is None or not self.passes(last, self.reach if is_scouting else 0.0):
            return None
        affordable = self.affordable(last)
        if affordable < last.steps or (rung in stays and not self._is_hopeful(stays[rung])):
            return None
        if not is_scouting:  # a shorter leg than the one that passed would hardly pass at a smaller size
            return Leg(rung, len(legs) - 1, last.steps)
        return Leg(rung, len(legs) - 1, self._short(max(_SCOUTING_SHARE * affordable, min(last.steps, affordable / 2))))

    def _open_stays(self, legs: Sequence[Leg]) -> list[Stay]:
        """From the largest: those below every size that has passed, and above every one that was given up."""
        passed = min((leg.rung for leg in legs if self.passes(leg)), default=1.0)
        unpassed = [stay for rung, stay in sorted(_stays(legs).items(), reverse=True) if rung < passed]
        return list(itertools.takewhile(self._is_hopeful, unpassed))

    def _most_promising(self, legs: Sequence[Leg]) -> Stay | None:
        stays = self._open_stays(legs)
        if not stays:
            return None
        is_scouting = len(_stays(legs)) == len(legs)
        if is_scouting:
            within_reach = [stay for stay in stays if self.passes(stay[-1], self.reach)]
            return within_reach[-1] if within_reach else stays[0]
        in_hand = [stay for stay in stays if stay[-1] is legs[-1]]
        return in_hand[0] if in_hand else stays[max(0, len(stays) - _RUNGS_BACK)]

    def _is_hopeful(self, stay: Stay) -> bool:
        if len(stay) < 2:
            return True
        before, last = stay[-2:]
        gain = (last.score or 0.0) - (before.score or 0.0)
        return _pays(stay) and self.passes(last, _HOPEFUL_LEGS * max(gain, last.error))

    def _polish(self, legs: Sequence[Leg], leg: Leg) -> Leg | Ending:
        """A size that is settled heals for as long as that pays."""
        is_settled = self.has_fixed_size or leg.is_final or self.passes(leg)
        if not _pays(_stays(legs)[leg.rung]):
            return Ending.NO_GAIN
        return self._longer(legs, leg, is_final=is_settled)

    def _longer(self, legs: Sequence[Leg], leg: Leg, is_final: bool = False) -> Leg | Ending:
        affordable = self.affordable(leg)
        if affordable < _SHORTEST_LEG * self.first_steps:
            return Ending.LIMIT
        wanted = min(2 * max(leg.steps, self.first_steps), _LONGEST_LEG * self.first_steps)
        return Leg(leg.rung, _index(legs, leg), _within(wanted, affordable), is_final=is_final)


def _within(wanted: int, affordable: float) -> int:
    """What would be too little for a leg of its own is added to this one."""
    return wanted if affordable >= 2 * wanted else max(1, int(affordable))


def _index(legs: Sequence[Leg], leg: Leg) -> int:
    return next(index for index, each in enumerate(legs) if each is leg)


def _stays(legs: Sequence[Leg]) -> dict[float, Stay]:
    """By rung."""
    stays: dict[float, Stay] = {}
    for leg in legs:
        stays[leg.rung] = [leg] if leg.follows_cut(legs) else [*stays[leg.rung], leg]
    return stays


def _pays(stay: Stay) -> bool:
    """Whether one more leg is worth its time, to judge by the last."""
    *earlier, last = stay
    if len(stay) >= _MOST_LEGS or (last.is_perfect and (last.is_final or last.loss < _LEAST_LOSS_NATS)):
        return False
    return not earlier or has_gained(earlier, last)


def has_gained(earlier: Sequence[Leg], last: Leg) -> bool:
    """The loss is the steadier guide, but it can rise while the score does, as a model grows too sure of itself."""
    lowest = min(leg.loss for leg in earlier)
    highest = max(leg.score or 0.0 for leg in earlier)
    lowers_loss = lowest - last.loss >= max(_LEAST_LOSS_NATS, _LEAST_LOSS_SHARE * lowest)
    return lowers_loss or (last.score or 0.0) > highest + last.error / 2
