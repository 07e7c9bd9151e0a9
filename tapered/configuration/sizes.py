"""From a share of all parameters to a number of layers and a total width."""

import bisect
import math
from collections.abc import Callable
from functools import cached_property

from ..aliases import Config
from ..errors import TaperedError, check_positive
from ..families.abilities import can_lose_layers
from ..families.configs import with_layers
from .counting import Scheduled, total_parameters
from .quantized_blocks import BLOCK, LARGE_BLOCK

_LEAST_LARGE_BLOCKS = 4  # in the mean layer. With fewer, a step of one block is too coarse to follow the measurements
_LEAST_WIDTH_SHARE = 1 / 8  # whole layers go only to keep this much of the others' MLPs
_FEWEST_LAYERS = 2  # the first and the last, which nothing else can stand in for


def evenly_spaced_layers(layers: int, count: int) -> list[int]:
    """The indices of `count` of the layers, with the first and the last."""
    return [round(index * (layers - 1) / max(1, count - 1)) for index in range(count)]


class Sizes:
    """The sizes that a source can be given by narrower MLPs and fewer layers.

    `finish` adds what the result gains besides, such as a lens.
    """

    def __init__(self, source: Config, finish: Callable[[Config], Config] = lambda config: config) -> None:
        self.source = source
        self.finish = finish
        self.layers = source.num_hidden_layers
        self.parameters = total_parameters(source)
        self.scheduled = Scheduled(source)
        self.widths = self.scheduled.of(source.widths)
        self.unscheduled = self.layers - len(self.widths)
        self.neuron_price = (self._count(self.layers, 2) - self._count(self.layers, 1)) // len(self.widths)

    @cached_property
    def fewest_layers(self) -> int:
        # This arithmetic takes any one layer to cost what another does.
        are_alike = not self.unscheduled and self.source.kv_heads_per_layer is None
        return min(self.layers, _FEWEST_LAYERS) if are_alike and can_lose_layers(self.source) else self.layers

    def _count(self, layers: int, width: int) -> int:
        """The parameters with this many layers, where every scheduled one has this width."""
        config = with_layers(self.source, evenly_spaced_layers(self.layers, layers))
        widths = [width] * (layers - self.unscheduled)
        config.intermediate_size = self.scheduled.filled(widths) if self.unscheduled else widths
        return total_parameters(self.finish(config))

    def _total_width(self, size: float, layers: int) -> int:
        """The most that the widths can sum to with this many layers."""
        spare = math.floor(size * self.parameters) - self._count(layers, 1)
        return layers - self.unscheduled + spare // self.neuron_price

    def multiple(self, size: float | None = None) -> int:
        """The widths' step that serves and quantises best."""
        narrowest = min(self.widths)
        if size is not None and self.source.hidden_size % LARGE_BLOCK == 0:
            mean = self._total_width(check_size(size), self.layers) / len(self.widths)
            if min(mean, narrowest) >= _LEAST_LARGE_BLOCKS * LARGE_BLOCK:
                return LARGE_BLOCK
        return min(BLOCK, 2 ** int(math.log2(narrowest)))

    def smallest(self, multiple: int) -> float:
        """The least size that can be reached."""
        return as_size(self._count(self.fewest_layers, multiple), self.parameters)

    def fit(self, size: float, multiple: int) -> tuple[int, int]:
        """The number of layers, and the sum of their widths, that come closest to `size` without passing it."""
        size = check_size(size)
        mean_width = sum(self.widths) / len(self.widths)
        least_width = max(multiple, _LEAST_WIDTH_SHARE * mean_width)

        def leaves_room(layers: int) -> bool:
            return self._total_width(size, layers) >= layers * least_width

        layers = self.layers
        if not leaves_room(layers):
            deepest_first = range(self.layers, self.fewest_layers, -1)
            layers -= bisect.bisect_left(deepest_first, True, key=leaves_room)
        scheduled_layers = layers - self.unscheduled
        total = min(self._total_width(size, layers), round(mean_width * scheduled_layers))
        total -= total % multiple
        if total < scheduled_layers * multiple:
            smallest = self.smallest(multiple)
            raise TaperedError(
                f"size is {size}, and the smallest possible for this model is {smallest}: {layers} layers of width "
                f"{multiple}, beside the embeddings. Give at least {smallest}, or convert with --cut all."
            )
        return layers, total


def as_size(parameters: int, source_parameters: int) -> float:
    """Rounded up to three places, so that it can be given back as a size."""
    return math.ceil(1000 * parameters / source_parameters) / 1000


def check_size(size: float) -> float:
    """Return `size` as a float if it is a share."""
    if check_positive("size", size) > 1:
        raise TaperedError(f"size is {size}. Give a share of the source's parameters, above 0 and at most 1.")
    return float(size)
