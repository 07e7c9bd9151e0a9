"""`tapered plan`: what a conversion would change, from the config alone."""

from dataclasses import asdict, dataclass
from typing import Any, Unpack

from ...aliases import Config, Name
from ...checkpoint.source import Source
from ...configuration.shape import Shape, ShapeOptions
from ...configuration.tapering import taper
from ...inference.cost import count_parameters, empty_model

_BAR_COLUMNS = 48


@dataclass(frozen=True)
class Plan:
    source_widths: list[int]
    widths: list[int]
    parameters_before: int
    parameters_after: int

    @classmethod
    def between(cls, source: Config, target: Config) -> "Plan":
        before, after = (count_parameters(empty_model(config)) for config in (source, target))
        return cls(source.widths, target.widths, before, after)

    @property
    def changes(self) -> list[int]:
        return [new - old for old, new in zip(self.source_widths, self.widths, strict=True)]

    @property
    def shrinks(self) -> bool:
        return min(self.changes) < 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        removed, added = sum(-c for c in self.changes if c < 0), sum(c for c in self.changes if c > 0)
        change = self.parameters_after / self.parameters_before - 1
        return (
            f"Neurons:    {removed:,} of {sum(self.source_widths):,} removed, {added:,} untrained ones added\n"
            f"Parameters: {self.parameters_before:,} -> {self.parameters_after:,} ({change:+.1%})"
        )

    def __str__(self) -> str:
        scale = _BAR_COLUMNS / max(*self.widths, *self.source_widths)
        lines = [f"{'depth':>5} {'source':>7} {'width':>7}  # kept   + added   . removed"]
        for depth, (old, new) in enumerate(zip(self.source_widths, self.widths, strict=True), 1):
            kept, longest = max(1, round(min(old, new) * scale)), round(max(old, new) * scale)
            lines.append(f"{depth:>5} {old:>7} {new:>7}  {'#' * kept}{('+' if new > old else '.') * (longest - kept)}")
        return "\n".join([*lines, self.summary()])


def plan(name: Name, schedule: str = Shape.schedule, **shape: Unpack[ShapeOptions]) -> Plan:
    """The widths and parameter counts that `taper`'s `schedule` and `shape` give for a folder or Hub `name`."""
    source = Source(name).config
    return Plan.between(source, taper(source, schedule, **shape))
