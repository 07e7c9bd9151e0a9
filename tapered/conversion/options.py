"""The options of a conversion."""

from dataclasses import dataclass, replace

from ..aliases import Config
from ..configuration.shape import Shape, ShapeOptions
from ..configuration.tapering import shaped
from ..data import DataLike, window_length
from ..errors import TaperedError, check_count


class ConvertOptions(ShapeOptions, total=False):
    """The types of `Options`' fields as keywords."""

    data: DataLike | None
    samples: int | None
    seq_len: int | None
    heal_tokens: int
    exit_lens: bool
    seed: int
    device: str | None
    dtype: str | None


@dataclass(frozen=True, kw_only=True)
class Options(Shape):
    """A shape, whose `schedule` may also be "measured", and how to reach it.

    Args:
        data: Text to calibrate and heal on. With none, the model writes its own.
        samples: The number of calibration windows: 64 of `data`, or 96 that the model writes.
        seq_len: The tokens in a window: 512 of `data`, or 128 that the model writes.
        heal_tokens: After cutting, distil from the source on this many tokens.
        exit_lens: Fit a linear map for each early exit.
        seed: Fixes the written text, the new neurons and the order of fitting.
        device: Where the layer at work goes. The default is a GPU if there is one.
        dtype: Of the arithmetic while fitting, not of the result. The default is bfloat16 where the hardware has it.
    """

    data: DataLike | None = None
    samples: int | None = None
    seq_len: int | None = None
    heal_tokens: int = 0
    exit_lens: bool = False
    seed: int = 0
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        check_count("heal_tokens", self.heal_tokens, low=0, high=10**12)
        check_count("seed", self.seed, low=0, high=2**32 - 1)
        if self.samples is not None:
            check_count("samples", self.samples, high=10**6)

    @property
    def is_measured(self) -> bool:
        return self.schedule == "measured"

    def window_shape(self, config: Config) -> tuple[int, int]:
        """The number and length of the calibration windows. Written text is dear, and short rows are cheaper."""
        samples, length = (96, 128) if self.data is None else (64, 512)
        return self.samples or samples, window_length(self.seq_len, config, length)

    def target(self, config: Config) -> Config:
        """The result's config. For the measured schedule it has the right total, spread evenly for now."""
        if self.is_measured and self.changes("start", "end", "reverse", "widths"):
            raise TaperedError("The measured schedule finds its own shape. Drop start, end, reverse and widths.")
        target = shaped(config, replace(self, schedule="uniform") if self.is_measured else self)
        target.exit_lens = target.exit_lens or self.exit_lens
        target.depth_sampler_unused |= target.depth_sampler not in (None, config.depth_sampler)
        return target
