"""`taper`: from a stock config to a tapered one."""

import copy
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from transformers import PreTrainedConfig

from ..aliases import Config
from ..errors import TaperedError, check_count
from ..families.detecting.multimodal import other_parameters, with_text
from ..families.lookup import as_family_config, family_for, is_multimodal, text_part
from .counting import Scheduled
from .schedules import WIDTH_MULTIPLE, check_schedule, schedule_widths
from .shape import Shape, ShapeOptions
from .sizes import Sizes, evenly_spaced_layers, with_layers

DEFAULT_START, DEFAULT_END = Shape.start, Shape.end


def taper(config: PreTrainedConfig, schedule: str = Shape.schedule, **shape: Unpack[ShapeOptions]) -> Config:
    """Return a tapered copy of a stock or tapered config.

    Args:
        config: The config to start from. It is not changed. Of a multimodal one, `text_config` is tapered.
        schedule: "cosine", "linear", "sigmoid", "exponential", "uniform", or "keep" for the widths as they are.
        shape: The other fields of `tapered.configuration.shape.Shape`.
    """
    text = shaped(config, Shape(schedule=schedule, **shape))
    return with_text(config, text) if is_multimodal(config) else text


def shaped(config: PreTrainedConfig, shape: Shape, exit_lens: bool = False) -> Config:
    """With `size`, the result may have fewer layers. They are spaced evenly here, and a conversion picks its own."""
    tapered, widths, schedule = as_tapered_config(config), shape.widths, shape.schedule
    check_schedule(schedule)
    if widths is not None:
        if shape.changes("start", "end", "budget", "reverse", "size", "multiple_of"):
            raise TaperedError(
                "widths gives the list outright. Drop it, or drop start, end, budget, reverse, size and multiple_of."
            )
        return finished(tapered, widths, shape, exit_lens)
    if schedule == "keep" and shape.changes("size", "multiple_of"):
        raise TaperedError("The schedule keep leaves every width as it is. Drop size and multiple_of.")
    budget, multiple = shape.budget, width_multiple(tapered, shape)
    if shape.size is not None:
        if shape.changes("budget"):
            raise TaperedError("size counts all parameters, and budget only the MLPs'. Give one of the two.")
        counted = replace(shape, depth_sampler=None)  # it has no parameters, and may name a depth that a trial lacks
        with warnings.catch_warnings(action="ignore"):  # of shapes that are only tried
            sizes = Sizes(tapered, lambda trial: finished(trial, trial.widths, counted, exit_lens))
            layers, total = sizes.fit(shape.size, multiple)
        tapered = with_layers(tapered, evenly_spaced_layers(tapered.num_hidden_layers, layers))
        schedule = "measured" if shape.is_measured else schedule
    source = (scheduled := Scheduled(tapered)).of(tapered.widths)
    budget = budget if shape.size is None else total / sum(source)
    widths = scheduled.filled(
        schedule_widths(source, schedule, shape.start, shape.end, budget, shape.reverse, multiple)
    )
    return finished(tapered, widths, shape, exit_lens)


def width_multiple(config: Config, shape: Shape) -> int:
    if shape.multiple_of is not None:
        return check_count("multiple_of", shape.multiple_of, high=min(config.widths))
    return WIDTH_MULTIPLE if shape.size is None else Sizes(config).multiple(shape.size)


def finished(config: Config, widths: Sequence[int], shape: Shape, exit_lens: bool) -> Config:
    """A copy with these widths, and the DWA and depth sampler of `shape`."""
    tapered, dwa, depth_sampler = copy.deepcopy(config), shape.dwa, shape.depth_sampler
    tapered.intermediate_size = [check_count(f"The width of layer {i}", width) for i, width in enumerate(widths)]
    tapered.exit_lens = tapered.exit_lens or exit_lens
    if dwa is not None:
        tapered.dwa_dilation, tapered.dwa_period = _parse_dwa(dwa, tapered.num_hidden_layers)
    if isinstance(depth_sampler, str):
        tapered.depth_sampler = None if depth_sampler == "none" else depth_sampler
    elif depth_sampler is not None:
        tapered.depth_sampler = [check_count("A depth in depth_sampler", depth) for depth in depth_sampler]
    tapered.validate_depth()
    return tapered


def as_tapered_config(config: PreTrainedConfig) -> Config:
    """A tapered config that describes the same model as `config`, or the text decoder of a multimodal one."""
    text = as_family_config(text_part(config), family_for(config))
    if is_multimodal(config):
        text.other_parameters = other_parameters(config, text)
    return text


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
