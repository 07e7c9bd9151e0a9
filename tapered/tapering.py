"""`taper`: from a stock config to a tapered one."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from .configuration import config_class
from .errors import TaperedError, check_count
from .families import family_of
from .schedules import schedule_widths

DEFAULT_START, DEFAULT_END = 1.5, 0.5


def taper(
    config: Any,
    schedule: str = "cosine",
    *,
    start: float = DEFAULT_START,
    end: float = DEFAULT_END,
    budget: float = 1.0,
    reverse: bool = False,
    widths: Sequence[int] | None = None,
    dwa: str | None = None,
    depth_sampler: str | Sequence[int] | None = None,
) -> Any:
    """Return a tapered copy of a stock or tapered config.

    Args:
        config: The config to start from. It is not changed.
        schedule: "cosine", "linear", "sigmoid", "exponential", "uniform", or "keep" for the widths as they are.
        start: The first layer's relative width. With `end` it gives the shape, which is then scaled to the budget.
        end: The last layer's relative width.
        budget: The sum of the new widths, as a multiple of the sum of the old.
        reverse: Turn the list around, so that the late layers are the wide ones.
        widths: One width for each layer, in place of a schedule.
        dwa: "DILATIONxPERIOD", such as "4x5", or "none". `None` keeps the config's setting.
        depth_sampler: "uniform", "log_uniform", a list of depths, or "none". `None` keeps the config's setting.
    """
    tapered = as_tapered_config(config)
    if widths is None:
        widths = schedule_widths(tapered.widths, schedule, start, end, budget, reverse)
    elif (start, end, budget, reverse) != (DEFAULT_START, DEFAULT_END, 1, False):
        raise TaperedError("widths gives the list outright. Drop it, or drop start, end, budget and reverse.")
    tapered.intermediate_size = [check_count(f"The width of layer {i}", width) for i, width in enumerate(widths)]
    if dwa is not None:
        tapered.dwa_dilation, tapered.dwa_period = _parse_dwa(dwa, tapered.num_hidden_layers)
    if isinstance(depth_sampler, str):
        tapered.depth_sampler = None if depth_sampler == "none" else depth_sampler
    elif depth_sampler is not None:
        tapered.depth_sampler = [check_count("A depth in depth_sampler", depth) for depth in depth_sampler]
    tapered.validate_depth()
    return tapered


def as_tapered_config(config: Any) -> Any:
    """A tapered config that describes the same model as `config`."""
    fields = config.to_dict()
    family = family_of(fields)
    if fields.pop("model_type") == family.model_type and family.width_field != "intermediate_size":
        fields.pop("intermediate_size", None)  # a stray key that the stock model ignores
    fields.pop("architectures", None)
    return config_class(family).from_dict(fields, attn_implementation=config._attn_implementation)


def _parse_dwa(pattern: str, layers: int) -> tuple[int, int] | tuple[None, None]:
    if pattern == "none":
        return None, None
    match = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", str(pattern))
    if not match:
        raise TaperedError(f"dwa is {pattern!r}. Give DILATIONxPERIOD, each at least 1, such as 4x5.")
    dilation, period = int(match[1]), int(match[2])
    if period > layers:
        warnings.warn(f"DWA does nothing here: its period is {period}, and there are {layers} layers.", stacklevel=3)
    return dilation, period
