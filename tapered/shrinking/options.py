"""The options of `tapered shrink`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from .. import conversion
from ..configuration.sizes import check_size
from ..data import DataLike
from ..errors import TaperedError, check_count, check_positive
from ..inference.answering import DEFAULT_NEW_TOKENS
from ..inference.metrics import Scorer

_SCHEDULES = ("measured", "uniform")


class ShrinkOptions(TypedDict, total=False):
    """The types of `Options`' fields as keywords."""

    keep: float
    size: float | None
    minutes: float | None
    heal_tokens: int | None
    metric: str | Scorer
    drop_system_prompt: bool
    eval_data: DataLike | None
    max_new_tokens: int
    seq_len: int | None
    template_options: Mapping[str, Any] | None
    cut: str | Sequence[str]
    schedule: str
    tune: bool
    vary_rows: bool
    seed: int
    device: str | None
    dtype: str | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to keep, and within which limits.

    Args:
        keep: The share of the source's score to keep. With no labels, it is the agreement with the source.
        size: Stop at this share of the parameters. `keep` then only judges the result.
        minutes: Plan the work to end within this time.
        heal_tokens: Heal on at most this many tokens, in all rounds together. A prefix that all rows share is free.
        metric: "exact", "json", "chrf", "module:function", or a function, as in `evaluate`.
        drop_system_prompt: The result answers without the rows' system prompt as the source does with it.
        eval_data: The rows to search and judge by, half for each. The default is to hold some of `data` out.
        max_new_tokens: The most that the source writes for one prompt.
        seq_len: The most tokens in a row. The default is 2,048, or the model's limit.
        template_options: What the chat template reads besides the chat, such as `{"enable_thinking": False}`.
        cut: What may go, as in `convert`. `schedule` may be "uniform", which gives every layer one shape.
        tune: Tune the source first, if labelled rows show that it scores less than a half.
        vary_rows: When rows come round again, exchange the words that their answers copy.
        seed: Fixes the order of the rows. It does not change which are held out.
        device: The default is a GPU if there is one.
        dtype: Of the arithmetic while healing. The default is bfloat16 where the hardware has it. Scores use float32.
    """

    keep: float = 0.99
    size: float | None = None
    minutes: float | None = None
    heal_tokens: int | None = None
    metric: str | Scorer = "exact"
    drop_system_prompt: bool = False
    eval_data: DataLike | None = None
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    seq_len: int | None = None
    template_options: Mapping[str, Any] | None = None
    cut: str | Sequence[str] = "all"
    schedule: str = "measured"
    tune: bool = True
    vary_rows: bool = True
    seed: int = 0
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if check_positive("keep", self.keep) > 1:
            raise TaperedError(f"keep is {self.keep}. Give a share of at most 1, such as --keep 0.97.")
        if self.size is not None and check_size(self.size) >= 1:
            raise TaperedError(f"size is {self.size}. Give a share below 1, such as 0.2.")
        if self.minutes is not None:
            check_positive("minutes", self.minutes)
        if self.heal_tokens is not None:
            check_count("heal_tokens", self.heal_tokens, high=10**12)
        check_count("max_new_tokens", self.max_new_tokens)
        if self.schedule not in _SCHEDULES:
            raise TaperedError(f"schedule is {self.schedule!r:.60}. shrink takes {' or '.join(_SCHEDULES)}.")
        self.conversion_to(0.5)  # which checks the others

    def conversion_to(self, size: float) -> conversion.Options:
        """Those of a conversion that cuts to `size` as this does."""
        return conversion.Options(schedule=self.schedule, size=size, cut=self.cut, seed=self.seed)
