"""What the loop asks of either form of weighing."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch

from ...aliases import Model
from ...configuration.model_shape import Kind, ModelShape

Harms = list[dict[Kind, torch.Tensor]]  # for each block of each layer, the harm of each unit, in the order of removal


class Weighing(ABC):
    """Measures one model, when it is first asked to. Every harm is in nats for each scored token."""

    model: Model

    @abstractmethod
    def layer_harms(self) -> list[float]:
        """The harm of skipping each layer."""

    @abstractmethod
    def block_harms(self, kinds: Collection[Kind]) -> Harms:
        """The harms of the units of these kinds. Each is what it adds once the others in its block make up for it."""

    @abstractmethod
    def cut(self, shape: ModelShape) -> Model:
        """A model of `shape`, which has no more units anywhere than this one. Those that stay are refitted."""
