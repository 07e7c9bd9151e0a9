"""The options of a conversion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..aliases import Config
from ..configuration.shape import Shape, ShapeOptions
from ..configuration.tapering import shaped, width_multiple
from ..data import DataLike, window_length
from ..errors import TaperedError, check_count


class ConvertOptions(ShapeOptions, total=False):
    """The types of `Options`' fields as keywords."""

    data: DataLike | None
    answers_only: bool
    eval_data: DataLike | None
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
        answers_only: `data` holds the rows of one task. Shrink for their answers, in steps while healing.
        eval_data: With `answers_only`, the rows to judge by. The default is to hold some of `data` out.
        samples: The number of calibration windows: 64 of `data`, or 96 that the model writes. Or else of rows.
        seq_len: The tokens in a window: 512 of `data`, or 128 that the model writes. Or else the most in a row.
        heal_tokens: Learn from the source on this many tokens.
        exit_lens: Fit a linear map for each early exit.
        seed: Fixes the written text, the new neurons and the order of fitting.
        device: Where the layer at work goes. The default is a GPU if there is one.
        dtype: Of the arithmetic while fitting, not of the result. The default is bfloat16 where the hardware has it.
    """

    data: DataLike | None = None
    answers_only: bool = False
    eval_data: DataLike | None = None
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
        if self.answers_only and self.data is None:
            raise TaperedError("--answers-only needs rows with answers. Give them with --data.")
        if self.eval_data is not None and not self.answers_only:
            raise TaperedError("--eval-data holds rows to measure exact match on. Give --answers-only too, or drop it.")

    def window_shape(self, config: Config) -> tuple[int, int]:
        """The number and length of the calibration windows. Written text is dear, and short rows are cheaper."""
        samples, length = (96, 128) if self.data is None else (64, 512)
        return self.samples or samples, window_length(self.seq_len, config, length)

    def target(self, config: Config) -> Config:
        """The result's config. For the measured schedule it has the right total, spread evenly for now."""
        if self.is_measured and self.changes("start", "end", "reverse", "widths"):
            raise TaperedError(
                "The measured schedule, which size implies, finds its own shape. Drop start, end, reverse and widths."
            )
        even = replace(self, schedule="uniform") if self.is_measured else self
        target = shaped(config, even, self.exit_lens)
        target.depth_sampler_unused |= target.depth_sampler not in (None, config.depth_sampler)
        return target

    def finished(self, config: Config, widths: Sequence[int]) -> Config:
        """The result's config, once its layers and widths are known."""
        return Options(widths=widths, dwa=self.dwa, depth_sampler=self.depth_sampler, exit_lens=self.exit_lens).target(
            config
        )

    def multiple(self, source: Config) -> int:
        return width_multiple(source, self)

    @property
    def rounds_every_width(self) -> bool:
        """Without these options, the measured schedule leaves a layer that it does not cut as it is."""
        return self.changes("size", "multiple_of")
