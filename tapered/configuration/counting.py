"""Parameters, counted from a config alone."""

import torch
from torch import nn

from ..aliases import Config, Model
from .families import model_class


def empty_model(config: Config) -> Model:
    """A causal language model with shapes and no storage."""
    with torch.device("meta"):
        return model_class(config.family, "ForCausalLM")(config)


def count_parameters(module: nn.Module) -> int:
    """A tied tensor counts once."""
    return sum(parameter.numel() for parameter in module.parameters())
