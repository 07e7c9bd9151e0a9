"""Parameters, counted from a config alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..aliases import Config, Model
from ..families.lookup import model_class


def empty_model(config: Config) -> Model:
    """A causal language model with shapes and no storage."""
    with torch.device("meta"):
        return model_class(config.family, "ForCausalLM")(config)


def count_parameters(module: nn.Module) -> int:
    """A tied tensor counts once."""
    return sum(parameter.numel() for parameter in module.parameters())


def total_parameters(config: Config) -> int:
    """With those of the towers, for the text decoder of a multimodal model."""
    return count_parameters(empty_model(config)) + getattr(config, "other_parameters", 0)


def expert_layers(config: Config) -> list[int]:
    return config.family.expert_layers(config)


class Scheduled:
    """The layers over which a schedule shares out a width: all, or in a mixture those that have experts.

    A dense layer's neuron and one in every expert are not alike in cost, so no total can count both.
    """

    def __init__(self, config: Config) -> None:
        self.source, self.indices = config.widths, expert_layers(config) or range(config.num_hidden_layers)

    def of(self, values: Sequence[Any]) -> list[Any]:
        return [values[index] for index in self.indices]

    def filled(self, widths: Sequence[int]) -> list[int]:
        """A width for every layer, given those of the scheduled ones."""
        given = dict(zip(self.indices, widths, strict=True))
        return [given.get(index, width) for index, width in enumerate(self.source)]
