"""What becomes of an exit lens when the layers under it train."""

import torch

from ..aliases import Config, Model
from ..modeling.telescopic_tapered import can_draw


def stale_exits(config: Config) -> list[int]:
    """The exits with a lens that no loss will reach, so that the lens would belong to layers that are gone."""
    default = config.exit_depth or config.num_hidden_layers
    exits = range(1, config.num_hidden_layers) if config.exit_lens else ()
    return [
        depth for depth in exits if depth > default or (depth < default and not can_draw(config.depth_sampler, depth))
    ]


def drop_stale(model: Model, exits: list[int]) -> None:
    if model.base_model.lens is not None:
        with torch.no_grad():
            model.base_model.lens.offsets[[depth - 1 for depth in exits]] = 0


def describe_stale(config: Config, exits: list[int]) -> str:
    which = f" at depths {', '.join(map(str, exits))}" if len(exits) < config.num_hidden_layers - 1 else ""
    return f"The source's exit lens is dropped{which}, since training would leave it stale."
