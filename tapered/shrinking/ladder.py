"""The sizes that the search goes down through, and what each may spend its parameters on."""

import functools
import itertools
from collections.abc import Iterator

from ..aliases import Config, Tokenizer
from ..checkpoint.repository import Repository
from ..conversion.sizing.budget import USUAL_FEWEST_TOKENS, Budget
from ..conversion.trimming import possible_trimming
from ..errors import TaperedError
from .options import Options

# Large steps come first, since the first units are the cheapest to lose, and a large model heals slowly.
_FIRST_SIZES = (0.7, 0.5, 0.35, 0.25, 0.19, 0.15)
_LATER_RATIO = 0.78
_LEAST_GAIN = 0.9  # a size is passed over unless it is at most this share of the one before
_RUNGS_PER_VOCABULARY = 3  # with other tokens, the source must read all rows again


def _usual_sizes() -> Iterator[float]:
    yield from _FIRST_SIZES
    for power in itertools.count(1):
        yield float(f"{_FIRST_SIZES[-1] * _LATER_RATIO**power:.2g}")


class Ladder:
    """Making one checks that the model can be cut as the options ask. `rungs` are sizes, from the largest."""

    def __init__(self, options: Options, config: Config, tokenizer: Tokenizer, files: Repository) -> None:
        self.options = options
        self.config = config
        self.trimming = possible_trimming(options.conversion_to(_FIRST_SIZES[0]), config, tokenizer, files)
        self.budget = functools.cache(self._budget)
        self.rungs = self._open_ended() if options.size is None else self._down_to(options.size)

    def _budget(self, size: float) -> Budget:
        options = self.options.conversion_to(size).with_possible_cuts(self.config, can_trim=self.trimming is not None)
        budget = options.cut_budget(self.config, len(self.trimming.required) if self.trimming else USUAL_FEWEST_TOKENS)
        assert budget is not None  # it has a size and a cut
        return budget

    def _open_ended(self) -> list[float]:
        """Where most of a model cannot be cut, as with large towers, the steps are shares of the part that can."""
        smallest = self.budget(1.0).smallest
        if smallest >= 1:
            raise TaperedError("Nothing of this model can be cut. Give another, or let more be cut with --cut.")
        if smallest > _FIRST_SIZES[2]:
            return sorted({round(smallest + (1 - smallest) * share, 3) for share in _FIRST_SIZES}, reverse=True)
        return list(itertools.takewhile(lambda size: size >= smallest, _usual_sizes()))

    def _down_to(self, size: float) -> list[float]:
        # Halving the hidden size is a large step by itself.
        lowest = 2 * size if self.budget(size).halves_hidden_size else size / _LEAST_GAIN
        return [*itertools.takewhile(lambda rung: rung > lowest, _usual_sizes()), size]

    def all_below(self, rung: float, size: float) -> list[float]:
        """The rungs left after a model of `size`, which may be far smaller than the `rung` that it was cut for."""
        lower = [each for each in self.rungs if each < rung]
        return [each for each in lower if each <= _LEAST_GAIN * size or each == self.options.size]

    def vocabulary_rungs(self, rung: float) -> list[float]:
        """The sizes for which the vocabulary has been trimmed by this rung, in order. One trimming serves a few."""
        if self.trimming is None:
            return []
        if self.options.size is not None:
            return self.rungs[-1:]
        groups = range(self.rungs.index(rung) // _RUNGS_PER_VOCABULARY + 1)
        return [self.rungs[min(len(self.rungs), (group + 1) * _RUNGS_PER_VOCABULARY) - 1] for group in groups]
