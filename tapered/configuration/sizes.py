"""From a share of all parameters to a number of layers and a total width."""

import bisect
import copy
import math
import re
from collections.abc import Callable, Sequence

from ..aliases import Config
from ..errors import TaperedError, check_positive
from ..families.lookup import FAMILIES
from .counting import Scheduled, empty_model, total_parameters

# llama.cpp quantises rows in blocks: 32 weights for Q8_0 and Q4_0, and 256 for the K-quants.
_BLOCK, _LARGE_BLOCK = 32, 256
_LEAST_LARGE_BLOCKS = 4  # in the mean layer. With fewer, a step of one block is too coarse to follow the measurements
_LEAST_WIDTH_SHARE = 1 / 8  # whole layers go only to keep this much of the others' MLPs
_FEWEST_LAYERS = 2  # the first and the last, which nothing else can stand in for


def with_layers(config: Config, kept: Sequence[int]) -> Config:
    """A copy that has only the layers at these indices, in its widths and in every other list by layer."""
    shallower = copy.deepcopy(config)
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers and re.search("layer|stock_inter", name):
            setattr(shallower, name, [value[index] for index in kept])
    shallower.intermediate_size = [config.widths[index] for index in kept]
    shallower.num_hidden_layers = len(kept)
    return shallower


def evenly_spaced_layers(layers: int, count: int) -> list[int]:
    return [round(index * (layers - 1) / max(1, count - 1)) for index in range(count)]


class Sizes:
    """The sizes that a source can be given. `finish` adds what the result gains besides, such as a lens."""

    def __init__(self, source: Config, finish: Callable[[Config], Config] = lambda config: config) -> None:
        self.source, self.finish, self.layers = source, finish, source.num_hidden_layers
        self.parameters, self.scheduled = total_parameters(source), Scheduled(source)
        self.widths = self.scheduled.of(source.widths)
        self.fixed = self.layers - len(self.widths)  # where there are any, no layer goes
        self.per_neuron = (self._count(self.layers, 2) - self._count(self.layers, 1)) // len(self.widths)
        self.fewest_layers = min(self.layers, _FEWEST_LAYERS) if _can_lose_layers(source) else self.layers

    def _count(self, layers: int, width: int) -> int:
        config = with_layers(self.source, evenly_spaced_layers(self.layers, layers))
        config.intermediate_size = self.scheduled.filled([width] * len(self.widths)) if self.fixed else [width] * layers
        return total_parameters(self.finish(config))

    def _total_width(self, size: float, layers: int) -> int:
        return layers - self.fixed + (math.floor(size * self.parameters) - self._count(layers, 1)) // self.per_neuron

    def multiple(self, size: float | None = None) -> int:
        """The widths' step that serves and quantises best."""
        narrowest = min(self.widths)
        if size is not None and self.source.hidden_size % _LARGE_BLOCK == 0:
            mean = self._total_width(_check_size(size), self.layers) / len(self.widths)
            if min(mean, narrowest) >= _LEAST_LARGE_BLOCKS * _LARGE_BLOCK:
                return _LARGE_BLOCK
        return min(_BLOCK, 2 ** int(math.log2(narrowest)))

    def smallest(self, multiple: int) -> float:
        """Rounded up to three places, so that it can be given back as a size."""
        return math.ceil(1000 * self._count(self.fewest_layers, multiple) / self.parameters) / 1000

    def fit(self, size: float, multiple: int) -> tuple[int, int]:
        """The number of layers, and the sum of their widths, that come closest to `size` without passing it."""
        size, mean = _check_size(size), sum(self.widths) / len(self.widths)
        least, counts = max(multiple, _LEAST_WIDTH_SHARE * mean), range(self.layers, self.fewest_layers, -1)
        layers = self.layers - bisect.bisect_left(counts, True, key=lambda n: self._total_width(size, n) >= n * least)
        total = min(self._total_width(size, layers), int(mean * (layers - self.fixed) + 0.5)) // multiple * multiple
        if total < (layers - self.fixed) * multiple:
            smallest = self.smallest(multiple)
            raise TaperedError(
                f"size is {size}, and the smallest possible for this model is {smallest}: {layers} layers of width "
                f"{multiple}, beside the embeddings. Give at least {smallest}, or a smaller --multiple-of."
            )
        return layers, total


def _check_size(size: float) -> float:
    if check_positive("size", size) > 1:
        raise TaperedError(f"size is {size}. Give a share of the source's parameters, above 0 and at most 1.")
    return float(size)


def _can_lose_layers(config: Config) -> bool:
    """Not if anything goes by a layer's index, or if the layers differ in more than their widths and windows."""
    by_index = ("dwa_period", "exit_lens", "exit_depth", "depth_sampler", "scale_attn_by_inverse_layer_idx")
    layers = empty_model(config).base_model.decoder_layers
    is_alike = len({tuple(layer.state_dict()) for layer in layers}) == 1
    # What a detected family's layers do with their index is not known.
    return (
        is_alike and config.family.model_type in FAMILIES and not any(getattr(config, name, None) for name in by_index)
    )
