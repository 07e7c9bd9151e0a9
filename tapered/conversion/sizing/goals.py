"""What a round of the loop aims at. Each goal turns a weighing into the shape to cut to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ...aliases import Config
from ...configuration.counting import Scheduled, total_parameters
from ...configuration.model_shape import BLOCK_KINDS, Kind, ModelShape
from ..options import Options
from ..weighing.weighing import Weighing
from .budget import Budget, layer_parameters
from .choosing import allocate


class Goal(ABC):
    """Something that the result must have, which is reached a part at a time."""

    @abstractmethod
    def shape(self, weighing: Weighing, sources: Sequence[int], progress: float) -> ModelShape:
        """The next shape, in terms of the model that is being weighed.

        Args:
            sources: For each of its layers, the index of the source's that it comes from.
            progress: How much of the way to go, from 0 to 1.
        """


@dataclass(frozen=True)
class LayerCount(Goal):
    """Fewer layers. The first and the last stay, since nothing else can stand in for them."""

    start: int
    goal: int

    def shape(self, weighing: Weighing, sources: Sequence[int], progress: float) -> ModelShape:
        shape = ModelShape.of(weighing.model.config)
        surplus = len(shape) - self.start + round(progress * (self.start - self.goal))
        if surplus <= 0:
            return shape
        harms = weighing.layer_harms()
        leaving = sorted(range(1, len(shape) - 1), key=lambda index: harms[index])[:surplus]
        return shape.keeping([index for index in range(len(shape)) if index not in leaving])


@dataclass(frozen=True)
class GivenShape(Goal):
    """A number of units for each block."""

    start: ModelShape
    goal: ModelShape

    def shape(self, weighing: Weighing, sources: Sequence[int], progress: float) -> ModelShape:
        shape = ModelShape.of(weighing.model.config)
        for kind in shape.kinds:
            starts = self.start.keeping(sources).counts(kind)
            goals = self.goal.counts(kind)
            if len(goals) < len(starts):  # it is not known yet which layers will stay, so none goes below any goal
                goals = [min(start, max(goals)) for start in starts]
            counts = [_part_way(start, goal, progress) for start, goal in zip(starts, goals, strict=True)]
            shape = shape.with_counts(kind, counts)
        return shape


@dataclass(frozen=True)
class TotalWidth(Goal):
    """The measured schedule: the sum of a shape's widths, spent where it does the most good."""

    even: GivenShape
    multiple: int
    rounds_every_width: bool

    def shape(self, weighing: Weighing, sources: Sequence[int], progress: float) -> ModelShape:
        even = self.even.shape(weighing, sources, progress)
        scheduled = Scheduled(weighing.model.config)
        harms = weighing.block_harms([Kind.MLP])
        curves = [by_kind[Kind.MLP] for by_kind in scheduled.of(harms)]
        widths = allocate(curves, sum(scheduled.of(even.widths)), self.multiple, self.rounds_every_width)
        return even.with_counts(Kind.MLP, scheduled.filled(widths))


@dataclass(frozen=True)
class ParameterCount(Goal):
    """A size, paid for by whatever does the least harm. `start` is the config before the first round."""

    budget: Budget
    start: Config

    def shape(self, weighing: Weighing, sources: Sequence[int], progress: float) -> ModelShape:
        config = weighing.model.config
        start = self.budget.narrowed(self.start)
        in_layers = layer_parameters(start)
        beside_layers = total_parameters(start) - in_layers
        allowed = _part_way(in_layers, self.budget.parameters - beside_layers, progress)
        excess = layer_parameters(self.budget.narrowed(config)) - allowed
        if excess <= 0:
            return ModelShape.of(config)
        harms = weighing.block_harms([kind for kind in BLOCK_KINDS if kind in self.budget.kinds])
        layer_harms = weighing.layer_harms() if self.budget.weighs_layers else None
        return self.budget.shape(config, harms, layer_harms, excess)


def _part_way(start: int, goal: int, progress: float) -> int:
    """On a log scale. Growth comes at once, so that the new units have all of the healing to learn in."""
    if goal >= start or progress >= 1:
        return goal
    return max(goal, round(start * (max(goal, 1) / start) ** progress))


def goals_for(options: Options, source: Config, target: Config, budget: Budget | None) -> list[Goal]:
    """The goals that these options set, in the order in which each round applies them."""
    if budget is not None:
        return [ParameterCount(budget, source)]
    goals: list[Goal] = []
    if target.num_hidden_layers < source.num_hidden_layers:
        goals.append(LayerCount(source.num_hidden_layers, target.num_hidden_layers))
    start = ModelShape.of(source)
    goal = ModelShape.of(target)
    if not options.is_measured:
        return [*goals, GivenShape(start, goal)]
    if options.budget == 1 and not options.rounds_every_width:  # moving a trained neuron can only lose
        return [GivenShape(start, goal.with_counts(Kind.MLP, start.widths))]
    return [*goals, TotalWidth(GivenShape(start, goal), options.multiple(source), options.rounds_every_width)]
