"""`tapered plan`: what a conversion would change, from the config alone."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

import torch

from ...aliases import Config, Name
from ...checkpoint.source import Source
from ...configuration.counting import total_parameters
from ...configuration.shape import Shape, ShapeOptions
from ...configuration.sizes import Sizes, evenly_spaced_layers
from ...configuration.tapering import taper
from ..options import Options

_BAR_COLUMNS = 48
_TWO_CORE_FLOPS = 7e10
_CUTTING_FLOPS_PER_PARAMETER = 2e5


@dataclass(frozen=True)
class Plan:
    """`layers` gives the index in the source of each layer that stays, where some go."""

    source_widths: list[int]
    widths: list[int]
    parameters_before: int
    parameters_after: int
    layers: list[int] | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    smallest_size: float | None = None
    cutting_seconds: float = 0.0  # these two are rough, and for two CPU cores
    healing_seconds: float = 0.0  # for each 100,000 tokens
    is_sketch: bool = False  # the widths are even, until a conversion has measured the weights

    @classmethod
    def between(cls, source: Config, target: Config, layers: list[int] | None = None) -> "Plan":
        before, after = (total_parameters(config) for config in (source, target))
        count, itemsize = target.num_hidden_layers, (source.dtype or torch.float32).itemsize
        is_shallower = count < source.num_hidden_layers
        layers = (layers or evenly_spaced_layers(source.num_hidden_layers, count)) if is_shallower else None
        return cls(source.widths, target.widths, before, after, layers, before * itemsize, after * itemsize)

    @property
    def changes(self) -> list[int]:
        """For each of the source's layers."""
        widths = dict(zip(self.layers or range(len(self.widths)), self.widths, strict=True))
        return [widths.get(index, 0) - old for index, old in enumerate(self.source_widths)]

    @property
    def shrinks(self) -> bool:
        return min(self.changes) < 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        removed, added = sum(-c for c in self.changes if c < 0), sum(c for c in self.changes if c > 0)
        change = self.parameters_after / self.parameters_before - 1
        lines = [
            f"Neurons:    {removed:,} of {sum(self.source_widths):,} removed, {added:,} untrained ones added",
            f"Parameters: {self.parameters_before:,} -> {self.parameters_after:,} ({change:+.1%})",
            f"Bytes:      {self.bytes_before:,} -> {self.bytes_after:,}",
        ]
        return "\n".join(
            ([f"Layers:     {len(self.source_widths)} -> {len(self.widths)}"] if self.layers else []) + lines
        )

    def __str__(self) -> str:
        scale = _BAR_COLUMNS / max(*self.widths, *self.source_widths)
        lines = [f"{'depth':>5} {'source':>7} {'width':>7}  # kept   + added   . removed"]
        for depth, (old, change) in enumerate(zip(self.source_widths, self.changes, strict=True), 1):
            new = old + change
            kept, longest = max(min(1, new), round(min(old, new) * scale)), round(max(old, new) * scale)
            lines.append(f"{depth:>5} {old:>7} {new:>7}  {'#' * kept}{('+' if new > old else '.') * (longest - kept)}")
        lines.append(self.summary())
        if self.smallest_size is not None:
            lines.append(f"Smallest:   --size {self.smallest_size}")
        if self.cutting_seconds:
            lines.append(
                f"Time:       on two CPU cores, roughly {math.ceil(self.cutting_seconds / 60)} min to cut, and "
                f"{math.ceil(self.healing_seconds / 60)} min for each 100,000 tokens of healing"
            )
        if self.is_sketch:
            lines.append("Only the totals are known yet: `tapered convert` measures where to cut.")
        return "\n".join(lines)


def plan(
    name: Name,
    schedule: str = Shape.schedule,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Plan:
    """The widths, sizes and rough time that `taper`'s `schedule` and `shape` give for a folder or Hub `name`."""
    source, options = (
        Source(name, None, revision, subfolder, trust_remote_code=trust_remote_code).config,
        Options(schedule=schedule, **shape),
    )
    is_sketch = options.is_measured and options.size is not None
    result = Plan.between(source, options.target(source) if is_sketch else taper(source, schedule, **shape))
    sizes, before, after = Sizes(source), result.parameters_before, result.parameters_after
    return replace(
        result,
        smallest_size=sizes.smallest(options.multiple_of or sizes.multiple()),
        cutting_seconds=_CUTTING_FLOPS_PER_PARAMETER * before / _TWO_CORE_FLOPS if result.shrinks else 0.0,
        healing_seconds=100_000 * (before + 6 * after) / _TWO_CORE_FLOPS,  # the source sees about half of the tokens
        is_sketch=is_sketch,
    )
