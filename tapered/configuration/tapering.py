"""`taper`: from a stock config to a tapered one."""

import re
import warnings
from typing import Unpack

from transformers import PreTrainedConfig

from ..aliases import Config
from ..errors import TaperedError, check_count
from .families import config_class, family_of
from .schedules import schedule_widths
from .shape import Shape, ShapeOptions

DEFAULT_START, DEFAULT_END = Shape.start, Shape.end


def taper(config: PreTrainedConfig, schedule: str = Shape.schedule, **shape: Unpack[ShapeOptions]) -> Config:
    """Return a tapered copy of a stock or tapered config.

    Args:
        config: The config to start from. It is not changed.
        schedule: "cosine", "linear", "sigmoid", "exponential", "uniform", or "keep" for the widths as they are.
        shape: The other fields of `tapered.configuration.shape.Shape`.
    """
    return shaped(config, Shape(schedule=schedule, **shape))


def shaped(config: PreTrainedConfig, shape: Shape) -> Config:
    tapered, widths, dwa, depth_sampler = as_tapered_config(config), shape.widths, shape.dwa, shape.depth_sampler
    if widths is None:
        widths = schedule_widths(tapered.widths, shape.schedule, shape.start, shape.end, shape.budget, shape.reverse)
    elif shape.changes("start", "end", "budget", "reverse"):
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


def as_tapered_config(config: PreTrainedConfig) -> Config:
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
        warnings.warn(f"DWA does nothing here: its period is {period}, and there are {layers} layers.", stacklevel=4)
    return dilation, period
