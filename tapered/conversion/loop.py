"""The one loop of every conversion: weigh the units, choose which go, cut and refit, and heal.

With no healing it has a single round, and keeps nothing on disk. With healing, each round's cut model is a checkpoint
in a folder of its own. So a killed run goes on from the last of them, and Trainer never sees a model change its shape.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..aliases import Config, Model
from ..checkpoint.output import remove
from ..configuration.model_shape import ModelShape
from ..surgery.rebuilding import rebuild, unshare_weights
from .cut import Cut
from .cutting.growing import grown
from .cutting.narrowing import Projection
from .healing.training import Healing, trained_folder
from .processes import first_process_first, is_first_process, wait_for_all
from .sizing.goals import Goal
from .streaming import WeightStore
from .weighing.weighing import Weighing

_MOST_ROUNDS = 8
_ROUNDS_PER_E_FOLD = 3.2
_SHARE_BETWEEN_CUTS = 0.1  # of all steps
_SHARE_BEFORE_LAST_CUT = 0.5  # at most
_EARLINESS = 1.5  # the first units are the cheapest to lose, and a model that is small early trains faster


@dataclass(frozen=True)
class Round:
    progress: float  # how much of the way to the goal its cut goes, on a log scale
    steps: range  # of the healing that follows
    is_last: bool


_WHOLE_WAY = Round(1.0, range(0), is_last=True)


def plan_rounds(steps: int, remaining_share: float, narrows: bool = False) -> list[Round]:
    """A deeper cut is made in more rounds. `remaining_share` is what is left of the part that is cut.

    Narrowing the hidden size has one more round to itself.
    """
    cuts = min(_MOST_ROUNDS, max(1, math.ceil(-_ROUNDS_PER_E_FOLD * math.log(remaining_share))))
    count = cuts + narrows
    between = int(steps * min(_SHARE_BETWEEN_CUTS, _SHARE_BEFORE_LAST_CUT / max(1, count - 1)))
    if not between:
        cuts = count = 1
    rounds = []
    for index in range(count):
        progress = 1 - max(0.0, 1 - (index + 1) / cuts) ** _EARLINESS
        is_last = index == count - 1
        stop = steps if is_last else between * (index + 1)
        rounds.append(Round(progress, range(between * index, stop), is_last))
    return rounds


@dataclass(frozen=True)
class Loop:
    """Takes `source` to its `goals`.

    Args:
        weigh: Makes the weighing of a model, for a round's number.
        with_dwa: Gives a config the DWA that the result is to have.
        seed: Fixes the units that are added.
        work: Where the weights of grown blocks may wait.
        narrow: Gives a model a smaller hidden size. The last round does that, once the goals are reached.
    """

    source: Model
    goals: Sequence[Goal]
    weigh: Callable[[Model, int], Weighing]
    with_dwa: Callable[[Config], Config]
    seed: int
    work: Path | None = None
    narrow: Callable[[Model], tuple[Model, Projection]] | None = None

    def cut_once(self) -> Cut:
        """The whole way, with no healing."""
        return self.cut(Cut.whole(self.source))

    def cut_and_heal(self, rounds: Sequence[Round], healing: Healing, folder: Path) -> None:
        """Run the rounds that are not in `folder` yet. Every process calls this, and the first one cuts."""
        folders = [_round_folder(folder, index) for index in range(len(rounds))]
        done = [index for index, each in enumerate(folders) if each.exists()]
        first = max(done, default=0)
        is_first_healed = trained_folder(folders[first]).exists()
        wait_for_all()  # all have seen the same folders before one changes them

        for index in range(first, len(rounds)):
            with first_process_first():
                if is_first_process() and not folders[index].exists():
                    before = Cut.whole(self.source) if index == 0 else self.saved(folder, index - 1, healed=True)
                    self.cut(before, index, rounds[index]).save(folders[index])
                    del before  # it maps the files that are removed next
                    remove(_round_folder(folder, index - 1))
            if index == first and is_first_healed:
                continue
            cut = self.saved(folder, index, healed=False)
            self._announce(cut.model, index, rounds)
            student = unshare_weights(cut.model.float())
            plan = rounds[index]
            healing.train(student, cut.sources, plan.steps, plan.is_last, folders[index], cut.projection)

    def saved(self, folder: Path, index: int, healed: bool) -> Cut:
        """The model of a round, before or after its healing."""
        return Cut.saved_in(_round_folder(folder, index), healed, like=self.source)

    def cut(self, before: Cut, number: int = 0, plan: Round = _WHOLE_WAY) -> Cut:
        """One round's cut. Its `number` picks the rows that it weighs on."""
        model = before.model
        sources = before.sources
        for goal in self.goals:
            weighing = self.weigh(model, number)
            shape = goal.shape(weighing, sources, plan.progress)
            model = weighing.cut(shape.within(ModelShape.of(model.config)))
            del weighing  # with its statistics
            torch.manual_seed(self.seed)
            model = grown(model, shape, WeightStore(self.work))
            sources = [sources[index] for index in shape.sources]
        if not plan.is_last:
            return Cut(model, sources)
        projection = before.projection
        if self.narrow is not None:
            torch.manual_seed(self.seed)
            model, projection = self.narrow(model)
        # DWA belongs to the layers that stay, and trains with them.
        return Cut(rebuild(model, self.with_dwa(model.config)), sources, projection)

    def _announce(self, model: Model, index: int, rounds: Sequence[Round]) -> None:
        if is_first_process():
            left = rounds[-1].steps.stop - rounds[index].steps.start
            print(
                f"Round {index + 1} of {len(rounds)}: healing {model.num_parameters():,} parameters, "
                f"with {left:,} steps left in all",
                file=sys.stderr,
            )


def _round_folder(folder: Path, index: int) -> Path:
    return folder / f"round-{index}"
