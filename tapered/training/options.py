"""The options of a training run that are ours and not Trainer's."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..checkpoint.loading import Name
from ..data import DataLike
from ..errors import TaperedError
from ..tapering import taper

_SHAPE = ("schedule", "start", "end", "budget", "reverse", "widths")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields from `schedule` to `depth_sampler` are `taper`'s. With none of them, the model keeps its shape.

    Args:
        from_scratch: Take only the config, and draw new weights.
        tokenizer: From scratch, a tokenizer's Hub name or folder. The default is the model's, or else a new one.
        lora: Train LoRA adapters of rank `lora_rank`, and DWA.
        seq_len: The tokens in a window.
        eval_data: Text to score at the end, and whenever Trainer's `eval_strategy` says.
        dtype: Of the arithmetic. The weights at work are float32, and are saved in the source's dtype.
    """

    schedule: str | None = None
    start: float | None = None
    end: float | None = None
    budget: float | None = None
    reverse: bool | None = None
    widths: Sequence[int] | None = None
    dwa: str | None = None
    depth_sampler: str | Sequence[int] | None = None
    from_scratch: bool = False
    tokenizer: Name | None = None
    lora: bool = False
    lora_rank: int = 16
    seq_len: int | None = None
    eval_data: DataLike | None = None
    device: str | None = None
    dtype: str | None = None

    @classmethod
    def split(cls, given: dict[str, Any]) -> tuple["Options", dict[str, Any]]:
        """Our options, and those that remain for Trainer."""
        ours = {field.name for field in dataclasses.fields(cls)}
        options = cls(**{name: value for name, value in given.items() if name in ours})
        if "lora_rank" in given and not options.lora:
            raise TaperedError("--lora-rank describes --lora. Give both, or neither.")
        rate = 1e-3 if options.from_scratch else 5e-4 if options.lora else 1e-4
        return options, {"learning_rate": rate} | {name: value for name, value in given.items() if name not in ours}

    def target(self, config: Any) -> Any:
        """The config of the model to train."""
        shape = {name: value for name in _SHAPE if (value := getattr(self, name)) is not None}
        if self.from_scratch and self.lora:
            raise TaperedError("LoRA adapts trained weights, and --from-scratch has none. Give one of the two.")
        if shape not in ({}, {"schedule": "keep"}) and not self.from_scratch:
            raise TaperedError("Fine-tuning keeps the widths. Run `tapered convert` first, or pass --from-scratch.")
        if self.tokenizer is not None and not self.from_scratch:
            raise TaperedError("A trained model needs its own tokenizer. Drop --tokenizer, or pass --from-scratch.")
        target = taper(config, dwa=self.dwa, depth_sampler=self.depth_sampler, **shape or {"schedule": "keep"})
        target.depth_sampler_unused = False
        return target
